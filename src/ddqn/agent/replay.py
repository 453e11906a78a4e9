"""Replay: one ring of frames, each stored once, with the step that led to it.

Entries are numbered as they arrive, from all envs, and never change. Entry n lives in slot
n % capacity and links to the entry before it in its episode. Stacks of frames and n-step
returns are put together from those links when a batch is sampled.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import njit

from ddqn import seeds
from ddqn.agent import priorities, schedules
from ddqn.agent.optimizers import COEFFICIENT_COUNT
from ddqn.agent.rng import uniform
from ddqn.jit import kernel_with
from ddqn.settings import Settings
from ddqn.spaces import Spaces

# Columns of `links`. OWNER is the network that may learn from the step.
PREVIOUS, ACTION, TERMINAL, LAST, OWNER = range(5)
NONE = -1
PRIORITIZED_TRIES = 100  # then draw uniformly: unfinished steps may hold nearly all the priority
AUTO_LEAST, AUTO_MOST, AUTO_BYTES = 100_000, 1_000_000, 10**9  # for replay_capacity=0

CHUNK = 16  # the most updates that are sampled, and sent to a device, at once
VALUE, ERROR, LOSS = range(3)  # rows of a batch's `results`


class Batch(NamedTuple):
    """One update's fixed buffers, as arrays or tensors. A chunk has a further axis in front.

    With two networks, the first half of the transitions is the first network's.
    """

    frames: Any  # (2, batch, stack): where in replay the state's and next state's frames are
    action: Any
    reward: Any  # discounted sum over up to n steps
    discount: Any  # gamma to the power of those steps; 0 where bootstrapping stops
    weight: Any  # the transition's share of the loss
    next_action_mask: Any  # (batch, actions); no columns if the env has no masks
    value_scale: Any  # (1,): the unit in which the loss measures errors
    coefficients: Any  # the optimizer's
    results: Any  # (3, batch), written by the objective: the action's Q-value, TD error and loss

    def at(self, index: int | slice) -> Batch:
        return Batch(*(field[index] for field in self))


def empty_chunk(spaces: Spaces, batch_size: int) -> Batch:
    shape = (CHUNK, batch_size)
    return Batch(
        frames=np.zeros((CHUNK, 2, batch_size, spaces.stack), np.int64),
        action=np.zeros(shape, np.int64),
        reward=np.zeros(shape, np.float32),
        discount=np.zeros(shape, np.float32),
        weight=np.zeros(shape, np.float32),
        next_action_mask=np.ones((*shape, spaces.action_count * spaces.masked), bool),
        value_scale=np.ones((CHUNK, 1), np.float32),
        coefficients=np.zeros((CHUNK, COEFFICIENT_COUNT), np.float32),
        results=np.zeros((CHUNK, 3, batch_size), np.float32),
    )


def capacity_for(spaces: Spaces, settings: Settings) -> int:
    """Unless it is given, the whole run: a long run overfits the last part of its data."""
    affordable = AUTO_BYTES // _entry_bytes(spaces, settings)
    return settings.replay_capacity or max(AUTO_LEAST, min(settings.steps, AUTO_MOST, affordable))


def bytes_needed(spaces: Spaces, settings: Settings) -> int:
    return capacity_for(spaces, settings) * _entry_bytes(spaces, settings)


def _entry_bytes(spaces: Spaces, settings: Settings) -> int:
    bookkeeping = 52 + 32 * settings.prioritized + spaces.action_count * spaces.masked
    return spaces.frame_bytes + bookkeeping


def rounds_until_ready(settings: Settings) -> int:
    """After so many steps of each env, every network has a finished n-step return."""
    return settings.n_step + (settings.network_count - 1) * 2 * _owner_run(settings)


def least_capacity(spaces: Spaces, settings: Settings) -> int:
    return 2 * settings.num_envs * (rounds_until_ready(settings) + spaces.stack)


def _owner_run(settings: Settings) -> int:
    """Steps in a row that go to one network. A return stops where the owner changes, so that no
    reward reaches both; runs of n² leave most returns their full n steps."""
    return settings.n_step**2


class Replay:
    def __init__(self, spaces: Spaces, settings: Settings, device: str = "cpu") -> None:
        self.spaces = spaces
        self.capacity = capacity = capacity_for(spaces, settings)
        self.count = 0  # entries ever added
        self.rounds = 0  # steps that each env has taken
        # The extra frame stays black: it fills the stack at the start of an episode.
        self.frames = torch.empty(
            (capacity + 1, spaces.frame_bytes), dtype=torch.uint8, device=device
        )
        self.frames[capacity] = 0
        self.links = np.zeros((capacity, 5), np.int64)
        self.rewards = np.zeros(capacity, np.float32)
        self.action_mask = np.zeros((capacity, spaces.action_count * spaces.masked), bool)
        # Whether the action was other than the greedy one. No column unless returns are cut there.
        self.deviated = np.zeros((capacity, int(settings.cut_returns)), bool)
        self.following = np.zeros(capacity, np.int64)  # the inverse of PREVIOUS
        self.newest = np.full(settings.num_envs, NONE)  # each env's latest entry
        self.tree = priorities.empty_tree(capacity) if settings.prioritized else np.zeros(0)
        self.chunk = empty_chunk(spaces, settings.batch_size)
        self._sampled = np.zeros((CHUNK, settings.batch_size), np.int64)  # the chunk's slots
        # Empty if the frames are on another device, where `_link` cannot write them.
        self._host_frames = (self.frames if device == "cpu" else self.frames[:0].cpu()).numpy()
        self._settings, self._frame_bytes = settings, spaces.frame_bytes
        self._all_envs = np.arange(settings.num_envs)
        self._rounds_until_ready = rounds_until_ready(settings)
        self._owners = settings.network_count, seeds.derive(settings.seed, "owners")
        self._owner_run = _owner_run(settings)
        self._sampling_seed = seeds.derive(settings.seed, "sampling")

    @property
    def oldest(self) -> int:
        """The number of the first entry that is still held."""
        return max(self.count - self.capacity, 0)

    @property
    def ready(self) -> bool:
        return self.rounds >= self._rounds_until_ready

    def begin(
        self, envs: np.ndarray, observations: np.ndarray, action_mask: np.ndarray | None
    ) -> None:
        """Start an episode in each of `envs`. The other arguments have a row for every env."""
        self.links[self.newest[envs][self.newest[envs] != NONE] % self.capacity, LAST] = True
        self.newest[envs] = NONE
        no = np.zeros(len(envs), bool)
        self._append(
            envs,
            no.astype(np.int64),
            no.astype(np.float32),
            no,
            no,
            observations[envs],
            None if action_mask is None else action_mask[envs],
            no,
        )

    def add(
        self,
        action: np.ndarray,
        reward: np.ndarray,
        terminal: np.ndarray,
        last: np.ndarray,
        reached: np.ndarray,
        action_mask: np.ndarray | None,
        deviated: np.ndarray,
    ) -> None:
        """Store one step of every env. `terminal` stops bootstrapping; `last` ends the episode."""
        self._append(self._all_envs, action, reward, terminal, last, reached, action_mask, deviated)
        self.rounds += 1

    def sample(self, first_update: int, count: int, correction: float) -> Batch:
        """Fill the first `count` batches of the chunk."""
        settings, chunk = self._settings, self.chunk
        n_step = schedules.n_step(settings, self.rounds * settings.num_envs)
        _sample(
            (self.links, self.following, self.rewards, self.deviated, self.action_mask, self.tree),
            self.count,
            (n_step, settings.network_count, self._sampling_seed, first_update, count),
            (settings.gamma, correction),
            (
                chunk.frames,
                chunk.action,
                chunk.reward,
                chunk.discount,
                chunk.weight,
                chunk.next_action_mask,
            ),
            self._sampled,
        )
        return chunk

    def reprioritize(self, errors: np.ndarray) -> None:
        """Give the batches last sampled priorities from their (count, batch) errors."""
        slots = self._sampled[: len(errors)].ravel()
        priorities.assign_errors(self.tree, slots, errors.ravel(), self._settings.priority_exponent)

    def state_dict(self) -> dict[str, Any]:
        """All but the entries, which never change, and so are saved apart and once."""
        counts = {"count": self.count, "rounds": self.rounds}
        return {**counts, "newest": self.newest.copy(), "priorities": self.tree.copy()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.count, self.rounds = state["count"], state["rounds"]
        np.copyto(self.newest, state["newest"], casting="no")
        np.copyto(self.tree, state["priorities"], casting="no")

    def entries(self, start: int, stop: int) -> list[np.ndarray]:
        """The frames and all else of held entries, within one lap of the ring."""
        slots = slice(start % self.capacity, start % self.capacity + stop - start)
        frames = self.frames[slots].cpu().numpy()
        return [frames, *(array[slots] for array in self._beside_frames)]

    def restore(self, start: int, entries: list[np.ndarray]) -> None:
        """Put saved entries back, oldest first. `load_state_dict` comes before."""
        stop, skip = start + len(entries[0]), max(self.oldest - start, 0)
        numbers = np.arange(start + skip, stop)
        slots = numbers % self.capacity
        frames, *others = (array[skip:] for array in entries)
        for array, saved in zip(self._beside_frames, others, strict=True):
            array[slots] = saved
        self._write_frames(start + skip, frames)
        self.following[slots] = NONE
        previous = self.links[slots, PREVIOUS]
        held = previous >= self.oldest
        self.following[previous[held] % self.capacity] = numbers[held]
        if stop == self.count:
            # `begin` can end an episode after its last entry was saved.
            self.links[self.following == NONE, LAST] = True
            self.links[self.newest % self.capacity, LAST] = False

    @property
    def _beside_frames(self) -> tuple[np.ndarray, ...]:
        return self.links, self.rewards, self.action_mask, self.deviated

    def _append(
        self,
        envs: np.ndarray,
        action: np.ndarray,
        reward: np.ndarray,
        terminal: np.ndarray,
        last: np.ndarray,
        observations: np.ndarray,
        action_mask: np.ndarray | None,
        deviated: np.ndarray,
    ) -> None:
        if not len(self._host_frames):
            self._write_frames(self.count, observations[:, -self._frame_bytes :])
        if action_mask is not None:
            self.action_mask[np.arange(self.count, self.count + len(envs)) % self.capacity] = (
                action_mask
            )
        _link(
            (self._host_frames, self.links, self.following, self.rewards, self.newest, self.tree),
            self.deviated,
            self.count,
            (envs, action, reward, terminal, last, observations, deviated),
            (*self._owners, self.rounds // self._owner_run),
        )
        self.count += len(envs)

    def _write_frames(self, number: int, frames: np.ndarray) -> None:
        slot = number % self.capacity
        if slot + len(frames) > self.capacity:
            self._write_frames(0, frames[self.capacity - slot :])
            frames = frames[: self.capacity - slot]
        self.frames[slot : slot + len(frames)] = torch.from_numpy(frames.copy())


@kernel_with(_nrt=False)
def _link(store: tuple, deviations: np.ndarray, count: int, steps: tuple, ownership: tuple) -> None:
    frames, links, following, rewards, newest, tree = store
    envs, action, reward, terminal, last, observations, deviated = steps
    owners, seed, run = ownership
    capacity = len(links)
    for i in range(len(envs)):
        env, slot = envs[i], (count + i) % capacity
        if len(frames):
            frame, into = observations[i, -frames.shape[1] :], frames[slot]
            for k in range(len(frame)):
                into[k] = frame[k]
        previous = newest[env]
        links[slot, PREVIOUS], links[slot, ACTION] = previous, action[i]
        links[slot, TERMINAL], links[slot, LAST] = terminal[i], last[i]
        # Each pair of runs goes to both networks, in random order: strict turns would give each
        # network the same half of a deterministic env's states.
        links[slot, OWNER] = (run + int(uniform(seed, run // 2, env) * 2)) % owners
        if deviations.shape[1]:
            deviations[slot, 0] = deviated[i]
        rewards[slot], following[slot], newest[env] = reward[i], NONE, count + i
        if previous != NONE:
            following[previous % capacity] = count + i
        if len(tree):
            priorities.assign(tree, slot, 0.0)
            if previous != NONE:
                priorities.assign(tree, previous % capacity, tree[0])


@njit(inline="always")
def _stack(links: np.ndarray, oldest: int, slot: int, frames: np.ndarray) -> bool:
    """Write the slots of the frames that end at `slot`. False if one has been overwritten."""
    capacity = len(links)
    for depth in range(len(frames) - 1, 0, -1):
        frames[depth] = slot
        previous = NONE if slot == capacity else links[slot, PREVIOUS]
        if previous != NONE and previous < oldest:
            return False
        slot = capacity if previous == NONE else previous % capacity
    frames[0] = slot
    return True


@njit(inline="always")
def _return(
    store: tuple, slot: int, owner: int, n_step: int, gamma: float
) -> tuple[int, float, float]:
    """The slot reached, the reward and the discount. NONE if unfinished or another network's."""
    links, following, rewards, deviated = store[:4]
    reward, discount = 0.0, 1.0
    for taken in range(n_step):
        if following[slot] == NONE:
            return NONE, reward, discount
        after = following[slot] % len(links)
        if links[after, OWNER] != owner:
            return slot if taken else NONE, reward, discount
        if taken and deviated.shape[1] and deviated[after, 0]:
            break  # the rest is not the greedy policy's return (Watkins, 1989)
        slot = after
        reward += discount * rewards[slot]
        discount = 0.0 if links[slot, TERMINAL] else discount * gamma
        if links[slot, TERMINAL] or links[slot, LAST]:
            break
    return slot, reward, discount


# It allocates nothing, and counting references to its arrays would take half of its time.
@kernel_with(_nrt=False)
def _sample(
    store: tuple, count: int, plan: tuple, rates: tuple, chunk: tuple, sampled: np.ndarray
) -> None:
    links, following, _, _, action_mask, tree = store
    n_step, owners, seed, first_update, updates = plan
    gamma, correction = rates
    frames, actions, rewards, discounts, weights, next_action_mask = chunk
    held, size = min(count, len(links)), sampled.shape[1]
    for u in range(updates):
        draw, max_weight = 0, 0.0
        for i in range(size):
            tries, slot, reached = 0, NONE, NONE
            while reached == NONE or not _stack(links, count - held, slot, frames[u, 0, i]):
                fraction = uniform(seed, first_update + u, draw)
                draw, tries, slot = draw + 1, tries + 1, int(fraction * held)
                if len(tree) and tries <= PRIORITIZED_TRIES:
                    slot = min(priorities.find(tree, fraction), held - 1)
                reached, rewards[u, i], discounts[u, i] = _return(
                    store, slot, i * owners // size, n_step, gamma
                )
            _stack(links, count - held, reached, frames[u, 1, i])
            sampled[u, i], actions[u, i] = slot, links[following[slot] % len(links), ACTION]
            for action in range(action_mask.shape[1]):
                next_action_mask[u, i, action] = action_mask[reached, action]
            weights[u, i] = tree[len(tree) // 2 + slot] ** -correction if len(tree) else 1.0
            max_weight = max(max_weight, weights[u, i])
        for i in range(size):
            weights[u, i] *= owners / (size * max_weight)  # each network takes its own mean
