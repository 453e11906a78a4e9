"""Envs as they come: named by a function, stacked, with dials or text, and beside other tools."""

import zipfile
from collections import deque
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from test_env_conventions import Favours, Picky, Walk, opened, weights
from toy_envs import BRIEF, QUIET, Corridor, Endless, Fixed, Sampled, rows, train
from untrained import untrained

import ddqn
from ddqn.cli import main
from ddqn.envs import open_envs
from ddqn.envs.names import resolve
from ddqn.settings import Settings

MIXED = Dict(
    picture=Box(0, 255, (9, 10, 3), np.uint8),
    place=Box(-1, 1, (3,)),
    gear=Discrete(3, start=1),
)


def test_the_numbers_in_an_episodes_last_info_reach_its_event(tmp_path):
    class Tells(Corridor):
        def info(self):
            odd = {"text": "a", "array": np.ones(2), "nan": np.nan, "kind": 2, "score": 5}
            return {"is_success": np.True_, "t": np.int8(self.t), **odd}

    events = []
    train(Tells, tmp_path, callback=events.append)
    columns = {"step": 3, "episode": 1, "score": 11, "length": 3}
    assert events[0].values == columns | {"is_success": 1, "t": 3, "kind": 2, "info_score": 5}


def test_a_function_in_a_module_is_named_again_and_never_imported_by_a_file(tmp_path, capsys):
    flags = ["--steps", "40", "--warmup-steps", "8", "--eval-episodes", "1", "--num-envs", "1"]
    flags += ["--record-every", "0", "--plot-every", "0", "--out", run := str(tmp_path)]
    assert main(["train", "toy_envs:Corridor", "--eval-env", "toy_envs:Corridor", *flags]) == 0
    assert "--env toy_envs:Corridor" in capsys.readouterr().out
    resume = ["resume", run, "--steps", "60"]
    for flag in ("--env", "--eval-env"):
        assert main(resume) == 2
        assert f"add {flag} toy_envs:Corridor" in capsys.readouterr().err
        resume += [flag, "toy_envs:Corridor"]
    assert main(resume) == main(["evaluate", run, "--env", "toy_envs:Corridor"]) == 0
    for name, words in (("Coridor", "Did you mean toy_envs:Corridor"), ("QUIET", "no function")):
        with pytest.raises(ddqn.UserError, match=words):
            resolve(f"toy_envs:{name}")


def test_eval_env_scores_and_changes_nothing_learned(tmp_path):
    richer = partial(Corridor, (5, 5, 5))
    train(Corridor, tmp_path / "a", eval_env=richer, eval_episodes=1, steps=20)
    run = ddqn.resume(tmp_path / "a", env=Corridor, eval_env=richer, steps=40, progress=False)
    assert run.evaluation.scores == [15] == [float(rows(run, "evaluations")[0]["score_mean"])]
    assert weights(run) == weights(train(Corridor, tmp_path / "b"))
    with pytest.raises(ddqn.UserError, match="picks its best model on Corridor"):
        ddqn.resume(tmp_path / "b", env=Corridor, eval_env=richer, steps=50)
    with pytest.raises(ddqn.UserError, match="Endless does not fit"):
        train(Corridor, tmp_path / "c", eval_env=Endless, eval_episodes=1)
    assert not (tmp_path / "c").exists()


@pytest.mark.parametrize("env", [partial(Sampled, MIXED), "Breakout"])
def test_the_agent_acts_on_the_stacks_that_replay_puts_together(env):
    with ddqn.Trainer(env, **QUIET | BRIEF | {"frame_stack": 3, "fast": False}) as trainer:
        loop, seen = trainer._loop, {}
        for _ in range(20):
            seen[loop.replay.newest[0]] = loop.envs.observations[0]
            trainer.advance(1)
        stacks = loop.replay.sample(0, 8, 1).frames[:8, 0].reshape(-1, 3)
        assert (stacks == loop.replay.capacity).any()  # some reach back before a start
        for slots in stacks:
            assert (loop.replay.frames[slots].numpy().ravel() == seen[slots[-1]]).all()


def test_a_stacked_run_resumes_bit_for_bit(tmp_path):
    changes = {"frame_stack": 4, "num_envs": 2, "epsilon_start": 0.3, "epsilon_end": 0.3}
    train(Walk, tmp_path / "split", steps=24, eval_episodes=1, record_every=2, **changes)
    split = ddqn.resume(tmp_path / "split", env=Walk, steps=40, progress=False)
    assert weights(split) == weights(train(Walk, tmp_path / "whole", **changes))


@pytest.mark.parametrize(
    "space", [MIXED, Tuple([Discrete(2), Box(0, 1, (2,))]), Discrete(4, start=2), MultiBinary(3)]
)
def test_a_policy_takes_its_last_frames_in_any_form(space):
    env = partial(Sampled, space)
    plain, fast = (untrained(env, frame_stack=3, fast=fast) for fast in (False, True))
    stacker = gym.wrappers.FrameStackObservation(env(), 3)
    stacker.reset()
    stack = [stacker.step(0)[0] for _ in range(3)][-1]
    frames, expected = stacker.obs_queue, plain.q_values(stack)
    assert fast.is_compiled and fast.q_values(stack) == pytest.approx(expected, abs=1e-5)
    for given in (list(frames), deque(frames)):
        assert (plain.q_values(given) == expected).all()
    assert plain.q_values([list(frames)] * 2).shape == (2, 2)
    with pytest.raises(ddqn.UserError, match="last 3 frames"):
        plain.act(frames[0])

    state = None
    for frame in frames:
        action, state = plain.predict(frame, state, deterministic=True)
    assert (plain.packed_values(state[0])[0] == expected).all() and action == expected.argmax()
    fresh = plain.predict(frames[0], state, episode_start=True)[1][0]
    assert not fresh[:, : 2 * plain.spaces.frame_bytes].any()


def test_audit_stacks():
    seen = []
    ddqn.audit(lambda x: seen.append(x.tolist()) or np.ones((1, 2)), Corridor, frame_stack=3)
    assert seen[:4] == [[[0, 0, 0]], [[0, 0, 1]], [[0, 1, 2]], [[0, 0, 0]]]


class Dialled(Endless):
    """The first dial may not be 2, nor the second -1."""

    action_space = MultiDiscrete([2, 3], start=[1, -1])

    def __init__(self, mask=None, key=None):
        self.mask, self.key = mask, key
        self.observation_space = Dict({key or "x": MultiBinary(len(mask) if key else 1)})

    def observe(self):
        return {self.key or "x": np.int8(self.mask if self.key else [1])}

    def info(self):
        return {} if self.key or self.mask is None else {"action_mask": self.mask}

    def outcome(self, action):
        assert self.action_space.contains(action) and action.dtype == self.action_space.dtype
        assert self.mask is None or (action[0] != 2 and action[1] != -1)
        return float(action.sum()), self.t == 3, False


BY_ACTION, BY_DIAL = [0, 1, 1, 0, 0, 0], [1, 0, 0, 1, 1]


class Likes(Fixed):
    def forward(self, observations):
        return self.values + 0 * self.idle * next(iter(observations.values()))[:, :1]


LIKES = Likes(8.0, 1, 2, 0, 9, 0)


@pytest.mark.parametrize(
    ("mask", "key"),
    [(BY_ACTION, None), (BY_DIAL, None), (([1, 0], [0, 1, 1]), None), (BY_DIAL, "action_mask")],
)
def test_dials_keep_to_masks_in_either_order(tmp_path, mask, key):
    env = partial(Dialled, mask, key)
    run = train(env, tmp_path, network=LIKES, eval_episodes=1)
    assert run.evaluation.scores == [3 * (1 + 1)]
    observation = env().observe()
    assert run.policy.act(observation, None if key else mask).tolist() == [1, 1]
    if not key:
        assert run.policy.act([observation] * 2).tolist() == [[2, 0]] * 2


def test_switches_are_actions_up_to_the_limit():
    class Switches(Endless):
        def __init__(self, shape=(2, 3), mask=None):
            self.action_space, self.mask = MultiBinary(shape), mask

        def info(self):
            return {"action_mask": self.mask}

    action = untrained(Switches, Fixed(*np.eye(64, dtype=np.float32)[0b100110])).act([1])
    assert action.tolist() == [[1, 0, 0], [1, 1, 0]] and Switches().action_space.contains(action)
    with opened(partial(Switches, 2, [1, 0, 1, 1])) as envs:  # four flags either way
        assert envs.action_names == ["[0, 0]", "[0, 1]", "[1, 0]", "[1, 1]"]
        assert envs.action_mask.tolist() == [[True, True, False, False]]
    with pytest.raises(ddqn.UserError, match="leaves a dial with no value"):
        opened(partial(Switches, 2, [1, 1, 0, 0]))
    with pytest.raises(ddqn.UserError, match="8,192 actions, one for each combination"):
        opened(partial(Switches, 13))


@pytest.mark.slow
def test_onnx_takes_stacks_and_masks_and_gives_dials(tmp_path):
    def session(env, network=None, **changes):
        file = ddqn.export(untrained(env, network, **changes), tmp_path / "a.onnx")
        return partial(onnxruntime.InferenceSession(file.path).run, ["action"])

    run, inputs = session(partial(Dialled, BY_DIAL), LIKES), {"observation.x": np.int8([[1]])}
    assert run(inputs)[0].tolist() == [[2, 0]]
    for mask in (BY_ACTION, BY_DIAL):
        assert run(inputs | {"action_mask": np.bool([mask])})[0].tolist() == [[1, 1]]
    run = session(partial(Picky, "mask"), frame_stack=2)
    assert run({"observation.mask": np.int8([[[1, 0, 0], [0, 0, 1]]])})[0].tolist() == [3]


def test_text_is_left_out_and_the_first_line_says_so(tmp_path, capsys):
    train(partial(Sampled, Dict(order=Text(5), n=Discrete(2))), tmp_path, progress=True)
    assert "observation['order'] is left out" in capsys.readouterr().err.splitlines()[0]


def test_minigrid_needs_no_wrapper():
    pytest.importorskip("minigrid")
    source = resolve("minigrid:MiniGrid-DoorKey-5x5-v0")
    with closing(open_envs(source, Settings(), [0])) as envs:
        assert envs.spaces.left_out == ("observation['mission']",)
        assert envs.step(np.array([2])).reached.any()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Evaluation environment is not wrapped")
@pytest.mark.parametrize("frame_stack", [1, 4])
def test_stable_baselines_scores_a_policy_as_evaluate_does(frame_stack):
    evaluation = pytest.importorskip("stable_baselines3.common.evaluation")
    from stable_baselines3.common.vec_env import DummyVecEnv

    class Fixedly(gym.Wrapper):
        def reset(self, **_):
            return self.env.reset(seed=3)

    def env():
        return Fixedly(gym.make("CartPole-v1"))

    policy = untrained(env, frame_stack=frame_stack, seed=2)
    scores, _ = evaluation.evaluate_policy(
        policy, DummyVecEnv([env] * 4), 8, return_episode_rewards=True
    )
    assert scores == ddqn.evaluate(policy, env, episodes=8).scores


def test_predict_explores_only_legal_actions_and_only_if_asked():
    policy = untrained(Picky, Favours(0.0, 9, 1), epsilon_end=0.5)
    batch, mask = {"flags": np.ones((200, 3), np.int8)}, np.tile([1, 0, 1], (200, 1))
    assert set(policy.predict(batch, action_masks=mask)[0]) == {1, 3}
    assert set(policy.predict(batch, deterministic=True, action_masks=mask)[0]) == {3}


@pytest.mark.parametrize("name", ["dqn.zip", "dqn"])
def test_a_stable_baselines_model_is_named_as_such(tmp_path, name):
    with zipfile.ZipFile(tmp_path / "dqn.zip", "w") as file:
        for member in ("data", "policy.pth"):
            file.writestr(member, "")
    with pytest.raises(ddqn.UserError, match=r"dqn\.zip is a Stable-Baselines3 model"):
        ddqn.load(tmp_path / name)


def test_another_librarys_model_is_sent_to_audit():
    with pytest.raises(ddqn.UserError, match=r"not object.*ddqn\.audit"):
        ddqn.evaluate(object(), "CartPole-v1")
