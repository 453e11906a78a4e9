"""Replay against a naive list, on seeded random play."""

from collections import Counter
from dataclasses import dataclass
from itertools import product

import numpy as np
import pytest

from ddqn.agent import priorities
from ddqn.agent.replay import CHUNK, Replay, bytes_needed, capacity_for, least_capacity
from ddqn.envs.atari import SCREENS
from ddqn.settings import Settings
from ddqn.spaces import Part, Spaces

ACTIONS, GAMMA, BATCH = 3, 0.5, 16


@dataclass
class Move:
    before: list[int]  # the episode's frames so far; each is a number of its own, from 1
    reached: int
    action: int
    reward: float
    terminal: bool
    last: bool
    action_mask: list[bool]
    next: Move | None = None


class Play:
    """Feeds a replay, and keeps every move in a plain list too."""

    def __init__(self, seed, stack=1, masked=False, longest=7, capacity=None, **changes):
        self.rng, self.stack, self.longest = np.random.default_rng(seed), stack, longest
        spaces = Spaces((Part((), "numbers", (stack,), "float32"),), ACTIONS, 0, stack, masked)
        base = {"seed": seed, "gamma": GAMMA, "batch_size": BATCH, "num_envs": 1, "n_step": 1}
        settings = Settings().changed(base | {"prioritized": False, "cut_returns": False} | changes)
        capacity = capacity or least_capacity(spaces, settings)
        self.settings = settings.changed({"replay_capacity": capacity})
        self.replay, self.masked = Replay(spaces, self.settings), masked
        self.envs = np.arange(settings.num_envs)
        self.frame_count, self.updates, self.moves = 0, 0, {}
        self.episodes, self.latest, self.lengths = {}, {}, np.zeros(len(self.envs), int)
        self._begin(self.envs)

    def step(self):
        rng, count = self.rng, len(self.envs)
        action, reward = rng.integers(ACTIONS, size=count), rng.integers(1, 99, count)
        last = self.lengths == [len(self.episodes[env]) for env in self.envs]
        terminal = rng.random(count) < np.where(last, 0.5, 0.1)  # or a time limit; a lost life
        action_mask = rng.random((count, ACTIONS)) < 0.5
        deviated = (action == 0) & self.settings.cut_returns
        for env in self.envs:
            before, frame = self.episodes[env], self._new_frame()
            fields = action[env], reward[env], terminal[env], last[env], action_mask[env].tolist()
            self.moves[before[-1]] = move = Move(before, frame, *fields)
            if self.latest[env]:
                self.latest[env].next = move
            self.episodes[env], self.latest[env] = [*before, frame], move
        action_mask = action_mask if self.masked else None
        self.replay.add(
            action, reward.astype(np.float32), terminal, last, self._rows(), action_mask, deviated
        )
        if last.any():
            self._begin(last.nonzero()[0])

    def samples(self, updates=1):
        """Each transition: its owner, stack, next stack, action, reward, discount and mask."""
        chunk = self.replay.sample(self.updates, updates, 0.5)
        self.updates += updates
        numbers = self.replay.frames.numpy().view(np.float32)[:, 0]
        for u, i in product(range(updates), range(BATCH)):
            stacks = numbers[chunk.frames[u, :, i]].astype(int).tolist()
            fields = chunk.action, chunk.reward, chunk.discount, chunk.next_action_mask
            owner = i * self.settings.network_count // BATCH
            yield owner, *stacks, *(field[u, i].tolist() for field in fields)

    def stacked(self, frames):
        return ([0] * self.stack + frames)[-self.stack :]

    def _begin(self, envs):
        for env in envs:
            self.episodes[env], self.latest[env] = [self._new_frame()], None
            self.lengths[env] = self.rng.integers(1, self.longest + 1)
        action_mask = np.ones((len(self.envs), ACTIONS), bool) if self.masked else None
        self.replay.begin(envs, self._rows(), action_mask)

    def _new_frame(self):
        self.frame_count += 1
        return self.frame_count

    def _rows(self):
        stacks = [self.stacked(self.episodes[env]) for env in self.envs]
        return np.array(stacks, np.float32).view(np.uint8)


def check(play, sample):
    """Hold a sample to the list. Gives the moves whose rewards it sums."""
    _, state, next_state, action, reward, discount, action_mask = sample
    moves = [play.moves[state[-1]]]
    while moves[-1].reached != next_state[-1]:
        assert not moves[-1].terminal and not moves[-1].last
        moves.append(moves[-1].next)
    first, final = moves[0], moves[-1]
    assert len(moves) <= play.settings.n_step
    if play.settings.cut_returns:  # action 0 stands for one that was not greedy
        assert all(move.action for move in moves[1:])
        assert (
            len(moves) == play.settings.n_step
            or final.terminal
            or final.last
            or not final.next.action
        )
    elif play.settings.network_count == 1:
        assert len(moves) == play.settings.n_step or final.terminal or final.last
    assert state == play.stacked(first.before)
    assert next_state == play.stacked([*final.before, final.reached])
    assert action == first.action
    assert reward == sum(GAMMA**k * move.reward for k, move in enumerate(moves))
    assert discount == (0 if final.terminal else GAMMA ** len(moves))
    assert action_mask == (final.action_mask if play.masked else [])
    return moves


@pytest.mark.parametrize(
    ("stack", "n_step", "num_envs", "algorithm"),
    list(product([1, 4], [1, 3], [1, 3], ["double", "independent"])),
)
def test_samples_equal_a_naive_lists_at_the_least_capacity(stack, n_step, num_envs, algorithm):
    # Episodes of one step fill two entries a step, and so leave the least to sample from.
    for seed, (longest, prioritized, masked) in enumerate(
        product([1, 7, 60], *[[False, True]] * 2)
    ):
        changes = {"n_step": n_step, "num_envs": num_envs, "algorithm": algorithm}
        play = Play(seed, stack, masked, longest, prioritized=prioritized, **changes)
        owners = {}
        for _ in range(70):
            play.step()
            for sample in play.samples() if play.replay.ready else ():
                for move in check(play, sample):  # no reward reaches both networks
                    assert owners.setdefault(move.reached, sample[0]) == sample[0]
            if prioritized and play.replay.ready:
                play.replay.reprioritize(10 ** play.rng.uniform(-6, 3, (1, BATCH)))
        assert play.replay.count > play.replay.capacity
        assert len(set(owners.values())) == play.settings.network_count


@pytest.mark.parametrize("seed", range(5))
def test_every_whole_transition_is_drawn_about_as_often(seed):
    play = Play(seed, stack=4, capacity=16, num_envs=2)
    for _ in range(30 + seed):
        play.step()
    drawn = Counter(check(play, s)[0].reached for _ in range(10) for s in play.samples(CHUNK))
    oldest = play.frame_count - 15
    assert set(drawn) == {m.reached for m in play.moves.values() if m.before[-4:][0] >= oldest}
    assert max(drawn.values()) < 1.6 * min(drawn.values())


def test_independent_networks_share_evenly_and_most_returns_keep_their_length():
    play = Play(0, longest=10**6, capacity=1000, n_step=3, algorithm="independent")
    for _ in range(900):
        play.step()
    samples = [sample for _ in range(20) for sample in play.samples(CHUNK)]
    states = Counter(owner for owner, _ in {(sample[0], sample[1][0]) for sample in samples})
    assert states[0] == pytest.approx(states[1], rel=0.05)
    assert np.mean([sample[5] in (0, GAMMA**3) for sample in samples]) > 0.75
    assert play.replay.chunk.weight == pytest.approx(2 / BATCH)


@pytest.mark.parametrize(("ends", "discounts"), [(True, [0, 0, 0]), (False, [0.125, 0.25, 0.5])])
def test_n_step_returns_stop_at_the_episodes_end(ends, discounts):
    play = Play(0, capacity=50, n_step=3)
    for reward, last in ((1, False), (2, False), (8, True)):
        flags = np.array([last and ends]), np.array([last])
        play.replay.add(
            np.zeros(1, int), np.float32([reward]), *flags, play._rows(), None, flags[0] & False
        )
    play.replay.begin(play.envs, play._rows(), None)
    no = np.zeros(1, bool)
    play.replay.add(
        np.zeros(1, int), np.float32([100]), no, no, play._rows(), None, flags[0] & False
    )
    seen = {sample[4:6] for sample in play.samples(CHUNK)}
    assert seen == set(zip([4, 6, 8], discounts, strict=True))


def test_priorities_set_the_chances_and_the_weights_undo_them():
    play = Play(0, longest=10**6, capacity=50, prioritized=True, priority_exponent=0.5)
    for _ in range(4):
        play.step()
    first_frames = np.array([sample[1] for sample in play.samples(CHUNK)]).reshape(CHUNK, BATCH)
    play.replay.reprioritize(-(first_frames**2.0))  # so that a priority is its frame's number
    frames = np.array([sample[1][0] for _ in range(30) for sample in play.samples(CHUNK)])
    assert np.bincount(frames)[1:] / len(frames) == pytest.approx([0.1, 0.2, 0.3, 0.4], abs=0.02)
    weights = frames[-BATCH:] ** -0.5
    assert play.replay.chunk.weight[-1] == pytest.approx(weights / weights.max() / BATCH, rel=1e-4)
    play.step()
    newest = np.mean([sample[1] == [5] for _ in range(30) for sample in play.samples(CHUNK)])
    assert newest == pytest.approx(4 / 14, abs=0.02)  # it starts at the highest priority yet


def test_priorities_do_not_drift():
    play = Play(0, capacity=1000, prioritized=True, priority_exponent=1)
    while play.replay.count < 500:
        play.step()
    for update in range(0, 10**6 // BATCH, CHUNK):
        weights = play.replay.sample(update, CHUNK, 1.0).weight
        assert np.isfinite(weights).all() and weights.min() > 0
        assert play.replay.chunk.frames.max() < play.replay.count
        play.replay.reprioritize(10 ** play.rng.uniform(-6, 3, (CHUNK, BATCH)))
    tree = play.replay.tree
    assert tree[1] == pytest.approx(tree[len(tree) // 2 :].sum(), rel=1e-12)
    assert priorities.find(tree, 1 - 1e-12) < play.replay.count


@pytest.mark.parametrize("prioritized", [False, True])
def test_an_atari_step_takes_about_one_frame(prioritized):
    spaces = Spaces((SCREENS,), 18, stack=4)
    settings = Settings(replay_capacity=20_000, num_envs=4, prioritized=prioritized)
    replay = Replay(spaces, settings)
    held = sum(getattr(value, "nbytes", 0) for value in vars(replay).values())
    held -= replay.frames.nbytes  # counted twice: as a tensor and as an array
    assert held == pytest.approx(bytes_needed(spaces, settings), rel=0.01)
    assert 84 * 84 < held / 20_000 < 7200


@pytest.mark.parametrize(("limit", "later"), [(0, 4), (2, 2), (9, 4)])
def test_returns_shorten_to_n_step_end_at_its_step(limit, later):
    changes = {"n_step": 4, "n_step_end": limit, "n_step_steps": 60, "num_envs": 2}
    play, longest = Play(0, longest=20, capacity=200, **changes), {}
    for step in range(2, 62, 2):
        play.step()
        if step >= 58:
            longest[step] = min(sample[5] for sample in play.samples(CHUNK) if sample[5])
    assert longest == {58: GAMMA**4, 60: GAMMA**later}


def test_a_return_is_cut_before_an_action_that_was_not_greedy():
    play = Play(0, 1, False, 60, n_step=4, cut_returns=True, num_envs=2, capacity=200)
    for _ in range(150):
        play.step()
    assert {len(check(play, sample)) for sample in play.samples(16)} == {1, 2, 3, 4}


def test_replay_holds_the_run_within_bounds_of_steps_and_memory():
    small, images = (
        Spaces((Part((), "numbers", (4,), "float32"),), 2),
        Spaces((SCREENS,), 2, stack=4),
    )
    held = [capacity_for(small, Settings(steps=steps)) for steps in (5000, 300_000, 10**8)]
    assert held == [100_000, 300_000, 1_000_000]
    assert bytes_needed(images, Settings(steps=10**8)) == pytest.approx(1e9, rel=1e-3)
    assert capacity_for(small, Settings(replay_capacity=500)) == 500
