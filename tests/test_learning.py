"""Known Q-values and schedules, through the real `train`."""

from itertools import product

import numpy as np
import pytest
from gymnasium import spaces
from toy_envs import Corridor, CutsItself, Endless, Fixed, Fork, limited, rows, train

import ddqn
from ddqn.agent.exploration import Explorer
from ddqn.agent.replay import Replay

ALGORITHMS = ["double", "dqn", "independent"]
CONVERGING = {
    "steps": 400,
    "update_period": 4,
    "update_count": 16,
    "target_period": 4,
    "batch_size": 16,
    "learning_rate": 5e-3,
    "loss": "squared",
}


@pytest.mark.parametrize("env", [limited(Endless, 5), CutsItself], ids=["wrapper", "own"])
@pytest.mark.parametrize(("algorithm", "n_step"), [("double", 1), ("dqn", 3), ("independent", 2)])
def test_a_time_limit_is_no_ending(tmp_path, env, algorithm, n_step):
    run = train(env, tmp_path, algorithm=algorithm, n_step=n_step, **CONVERGING)
    assert run.policy.q_values([1.0]) == pytest.approx([10, 10], abs=0.2)


@pytest.mark.parametrize(
    ("changes", "values"),
    [
        ({}, [4, 6, 8]),
        ({"n_step": 3, "loss": "huber"}, [4, 6, 8]),
        ({"optimizer": "rmsprop", "optimizer_epsilon": 1.0, "clip_by": "norm"}, [4, 6, 8]),
        ({"clip_rewards": True}, [1.75, 1.5, 1]),
        ({"gamma": 0}, [1, 2, 8]),
        ({"gamma": 1}, [11, 10, 8]),
        pytest.param({"fast": False}, [4, 6, 8], marks=pytest.mark.slow),
    ],
)
def test_an_ending_stops_the_return(tmp_path, changes, values):
    run = train(Corridor, tmp_path, **CONVERGING | {"gamma": 0.5} | changes)
    assert pytest.approx(np.array([values] * 2), abs=0.2) == run.policy.q_values([0, 1, 2]).T
    assert {float(row["score"]) for row in rows(run, "episodes")} == {11}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(("masked", "best"), [(False, 5), (True, 2)])
def test_the_target_takes_the_best_legal_action(tmp_path, algorithm, masked, best):
    run = train(lambda: Fork(masked, start=-1), tmp_path, algorithm=algorithm, **CONVERGING)
    assert run.policy.q_values(0) == pytest.approx([0.9 * best] * 3, abs=0.2)
    assert run.policy.act(1, mask=[1, not masked, 1]) == (1 if masked else 0)


class CostlyFork(Fork):
    """Every legal action costs, so the untried forbidden one would look the best."""

    def outcome(self, action):
        reward, ended, cut = super().outcome(action)
        return -reward, ended, cut


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "prioritized", "dueling"), list(product(ALGORITHMS, *[[False, True]] * 2))
)
def test_options_compose(tmp_path, algorithm, prioritized, dueling):
    options = {"algorithm": algorithm, "prioritized": prioritized, "dueling": dueling}
    run = train(lambda: CostlyFork(masked=True), tmp_path, num_envs=3, **options, **CONVERGING)
    assert run.policy.q_values(0) == pytest.approx([-0.9] * 3, abs=0.2)
    options |= {"n_step": 3, "gamma": 0.5, "num_envs": 3}
    run = train(Corridor, tmp_path / "n-step", **options, **CONVERGING)
    assert run.policy.q_values([0, 1, 2]).max(1) == pytest.approx([4, 6, 8], abs=0.2)


class Numbered(Endless):
    """Observes (episode, t), in one array that it changes in place."""

    observation_space = spaces.Box(0, 1000, (2,), np.float32)

    def __init__(self, length):
        self.length, self.array = length, np.zeros(2, np.float32)

    def observe(self):
        self.array[:] = self.array[0] + (self.t == 0), self.t
        return self.array

    def outcome(self, action):
        return 0.0, self.t == self.length == 3, self.t == self.length == 5


def test_stored_pairs_are_the_real_steps(tmp_path, monkeypatch):
    replays, begin, lengths = set(), Replay.begin, iter([3, 5] * 9)
    monkeypatch.setattr(Replay, "begin", lambda self, *a: (replays.add(self), begin(self, *a)))
    run = train(lambda: Numbered(next(lengths)), tmp_path, num_envs=2, steps=30)
    (replay,) = replays
    slots = np.concatenate([replay.sample(16 * i, 16, 1.0).frames.copy() for i in range(10)])
    pairs = np.unique(slots[..., 0].transpose(0, 2, 1).reshape(-1, 2), axis=0)
    states, next_states = replay.frames.numpy().view(np.float32)[pairs.T]
    assert len(pairs) == 30
    assert (next_states - states == [0, 1]).all()
    assert sorted(int(row["length"]) for row in rows(run, "episodes")) == [3] * 5 + [5] * 3


@pytest.mark.parametrize("num_envs", [1, 3, 8])
def test_schedules_do_not_depend_on_the_number_of_envs(tmp_path, num_envs):
    run = train(
        Endless, tmp_path, steps=5016, warmup_steps=4000, target_period=501, num_envs=num_envs
    )
    last = rows(run, "progress")[-1]
    assert (last["step"], last["updates"], last["target_copies"]) == ("5016", "254", "10")


def test_random_actions_are_as_frequent_as_scheduled(tmp_path):
    taken = []

    class Watched(Endless):
        def outcome(self, action):
            taken.append(action)
            return super().outcome(action)

    schedule = {"epsilon_delay": 1000, "epsilon_steps": 2000, "epsilon_end": 0.1}
    steps = {"steps": 4000, "num_envs": 8, "warmup_steps": 3990, "env_workers": 1}
    train(Watched, tmp_path, network=Fixed(1.0, 0.0), **schedule, **steps)
    chances = 2 * np.reshape(taken, (4, 1000)).mean(1)  # half of the random actions are 1
    assert chances == pytest.approx([1, 0.775, 0.325, 0.1], abs=0.08)


@pytest.mark.slow
def test_independent_networks_remove_nine_tenths_of_the_bias(tmp_path):
    states, bias = np.random.default_rng(0).standard_normal((1000, 8)), {}
    quiet = {"eval_episodes": 0, "plot_every": 0, "progress": False, "threads": 1}
    for algorithm in ALGORITHMS:
        runs = [
            ddqn.train("ddqn/Noise-v0", algorithm=algorithm, seed=seed, out=out, **quiet)
            for seed in range(3)
            for out in [tmp_path / f"{algorithm}-{seed}"]
        ]
        bias[algorithm] = np.mean([run.policy.q_values(states).max(1) for run in runs])
    assert abs(bias["independent"]) < bias["dqn"] / 10
    assert 10 < bias["double"] < bias["dqn"]


def test_a_random_action_is_held_for_epsilon_repeat_steps():
    explorer = Explorer(seed=0, env_count=3, action_count=1000, repeat=5)
    actions = np.array([explorer.act(None, None, 1.0, step) for step in range(0, 60, 3)])
    held = actions.reshape(4, 5, 3)
    assert (held == held[:, :1]).all()
    assert len(np.unique(held)) == 12
