"""What a run logs about itself, and what it says when it does no better than random play."""

import json
import math
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from run_tools import TINY, column, crashed_at, events, resume, rows, stopped_at, train
from torch import nn

import ddqn
from ddqn.agent.networks import unpack
from ddqn.engines.eager import TorchEngine
from ddqn.pages import plots
from ddqn.pages.diagnostic_plots import diagnostics_figure, info_figure
from ddqn.pages.report import write_report
from ddqn.storage.tables import read_table
from ddqn.training import writer

FORMAT_1_RUN = Path(__file__).parent / "fixtures" / "format_1" / "run"
EVALUATED = {"eval_episodes": 20, "eval_period": 0}


class Toy(gym.Env):
    """Shows a random sign. `pay` and `info` are functions of the env and the action."""

    observation_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, pay=None, actions=2, length=5, info=None, blind=False, taken=None):
        self.action_space, self.length, self.blind = gym.spaces.Discrete(actions), length, blind
        self.pay, self.info = pay or (lambda *_: 0.0), info or (lambda *_: {})
        self.taken = [] if taken is None else taken

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.last = 0, None
        return self.look(), self.info(self, None)

    def step(self, action):
        self.t += 1
        self.taken.append(action)
        reward, self.last = float(self.pay(self, action)), action
        return self.look(), reward, self.t == self.length, False, self.info(self, action)

    def look(self):
        self.sign = self.np_random.integers(2)
        return np.array([0 if self.blind else 2 * self.sign - 1], np.float32)


def toy(**options):
    return lambda: Toy(**options)


def matches_sign(env, action):
    return action == env.sign


def progress_of(env="CartPole-v1", steps=None, **changes):
    seen = []
    options = TINY | {"progress": False, "callback": seen.append} | changes
    with ddqn.Trainer(env, **options) as trainer:
        trainer.advance(steps)
    return [event.values for event in seen if event.kind == "progress"], trainer


@pytest.mark.parametrize("optimizer", ["adam", "rmsprop"])
def test_the_row_agrees_with_the_updates_themselves(monkeypatch, optimizer):
    results, squares = [], []
    apply = TorchEngine.apply_gradients

    def watched(engine, batch, gradient):
        parts = torch.autograd.grad(engine._q, engine._parameters, gradient, retain_graph=True)
        squares.append(sum(part.square().sum().item() for part in parts))
        results.append(batch.results.numpy().copy())
        apply(engine, batch, gradient)

    monkeypatch.setattr(TorchEngine, "apply_gradients", watched)
    (*_, before, last), _ = progress_of(fast=False, optimizer=optimizer, gradient_clip=0)
    values, errors, _ = np.stack(results[before["updates"] :], 1)
    assert last["q_value"] == pytest.approx(values.mean(), rel=1e-4)
    assert last["td_error"] == pytest.approx(np.abs(errors).mean(), rel=1e-4)
    weights = (0.999 if optimizer == "adam" else 0.95) ** np.arange(len(squares))[::-1]
    assert last["gradient_norm"] == pytest.approx(np.average(squares, weights=weights) ** 0.5, 1e-3)


def test_both_engines_give_the_same_row():
    fast, plain = (progress_of(steps=200, fast=fast)[0][-1] for fast in (True, False))
    for name in ("q_value", "td_error", "gradient_norm", "dead_units", "action_share_1"):
        assert fast[name] == pytest.approx(plain[name], rel=1e-2)


# RMSProp's running mean forgets half as fast, and units are still dying.
@pytest.mark.parametrize(
    ("optimizer", "lag", "layer_norm"),
    [("adam", 0.05, False), ("rmsprop", 0.1, False), ("adam", 0.05, True)],
)
def test_dead_units_are_those_that_nothing_in_replay_activates(optimizer, lag, layer_norm):
    changes = {"hidden": (64, 64), "update_period": 1, "batch_size": 32, "layer_norm": layer_norm}
    rate = 0.2 if layer_norm else 0.02
    logged, trainer = progress_of(steps=1000, optimizer=optimizer, learning_rate=rate, **changes)
    network, active = trainer.policy.network, []
    for layer in network.modules():
        if isinstance(layer, nn.ReLU):
            layer.register_forward_hook(lambda _, __, out: active.append((out > 0).any(0)))
    network(unpack(trainer.policy.spaces, trainer._loop.replay.frames[:-1]))
    dead = 1 - torch.cat(active).float().mean().item()
    assert dead > 0.1
    assert logged[-1]["dead_units"] == pytest.approx(dead, abs=lag)


def test_a_network_without_relu_has_no_figure_for_dead_units():
    (row,), _ = progress_of(steps=100, network=lambda: nn.Linear(4, 2))
    assert row["dead_units"] is None
    assert row["gradient_norm"] > 0


@pytest.mark.parametrize("length", [1, 7])
def test_action_shares_are_of_the_steps_since_the_last_row(length):
    taken = []
    logged, _ = progress_of(toy(actions=3, length=length, taken=taken), num_envs=2)
    for row, actions in zip(logged, np.reshape(taken[-600:], (6, 100)), strict=True):
        shares = np.bincount(actions, minlength=3) / 100
        assert [row[f"action_share_{action}"] for action in range(3)] == shares.tolist()
        assert (row["top_action"], row["top_action_share"]) == (shares.argmax(), shares.max())


def test_thousands_of_actions_take_three_columns(tmp_path):
    run = train(tmp_path, toy(actions=4096), steps=200)
    row = rows(run, "progress")[0]
    assert [*row][-3:] == ["actions_used", "top_action", "top_action_share"]
    assert 1 < int(row["actions_used"]) <= 100
    assert diagnostics_figure(read_table(tmp_path / "progress.csv")).axes[-1].has_data()


def test_a_resumed_run_logs_the_same_and_tensorboard_has_it(tmp_path):
    whole = train(tmp_path / "whole")
    with stopped_at(350):
        train(tmp_path / "broken")
    broken = resume(tmp_path / "broken")
    for name in ("q_value", "td_error", "gradient_norm", "dead_units", "action_share_0"):
        assert column(broken, "progress", name) == column(whole, "progress", name)
        shown = [value for _, value in events(broken)[f"progress/{name}"]]
        assert shown == pytest.approx(column(whole, "progress", name))


def test_an_old_run_reports_and_its_log_goes_on(tmp_path):
    run = shutil.copytree(FORMAT_1_RUN, tmp_path / "run")
    assert "Random play" not in write_report([run]).path.read_text()
    before = rows(run, "progress")
    after = rows(resume(run, steps=500), "progress")
    assert [*after[0]][: len(before[0])] == [*before[0]]
    assert all(old.items() <= new.items() for old, new in zip(before, after, strict=False))
    assert after[0]["q_value"] == ""
    assert float(after[-1]["td_error"]) > 0


def test_info_is_logged_from_when_it_first_appears(tmp_path):
    def info(env, action):
        rare = {"is_success": action == 1} if env.np_random.random() < 0.03 else {}
        return {"fuel": 0.5, "name": "text"} | rare

    whole = train(tmp_path / "whole", toy(info=info), checkpoint_period=200)
    logged = rows(whole, "episodes")
    assert [*logged[0]] == ["step", "episode", "score", "length", "fuel", "is_success"]
    assert logged[0]["is_success"] == ""
    assert {""} < {row["is_success"] for row in logged} <= {"", "0", "1"}
    with crashed_at(450):
        train(tmp_path / "broken", toy(info=info), checkpoint_period=200)
    assert rows(resume(tmp_path / "broken", env=toy(info=info)), "episodes") == logged


@pytest.mark.parametrize("every", [10, 15])
def test_the_slow_graphs_wait_for_the_end_of_a_short_run(tmp_path, monkeypatch, every):
    drawn = []
    monkeypatch.setattr(writer, "DIAGNOSTICS_SECONDS", math.inf)
    monkeypatch.setattr(plots, "png_bytes", lambda figure: drawn.append(len(figure.axes)) or b"")
    train(tmp_path, toy(info=lambda *_: {"a": 1, "b": 2, "c": 3}), steps=100, plot_every=every)
    assert drawn == [1] * (20 // every + 1) + [3, 6]
    assert {"info.png", "diagnostics.png"} < {each.name for each in tmp_path.glob("graphs/*")}


def test_keys_stay_text_and_are_bounded(tmp_path):
    odd = ["=1+1", "-x", "a;=b", "a,b\n@c", "Score", "score", "", "<b>$^$\ud800", "成功", "k" * 999]
    keys = odd + [f"key {number}" for number in range(100)]
    env = toy(info=lambda *_: dict.fromkeys(keys, 7))
    train(tmp_path, env, steps=50)
    row = rows(resume(tmp_path, env=env, steps=100), "episodes")[-1]
    names = [*row][4:]
    assert (row["score"], [row[name] for name in names]) == ("0", ["7"] * 32)
    assert names[:5] == ["info_=1+1", "info_-x", "a%3B=b", "a,b%0A@c", "info_Score"]
    assert max(map(len, names)) == 64
    table = read_table(tmp_path / "episodes.csv")
    figure = info_figure({name: table[name] for name in ("step", *names[5:9])})
    assert figure.axes[2].get_title("left") == "info_<b>$^$%D800"
    with pytest.warns(UserWarning, match="Glyph"):  # and no error from parsing it as mathematics
        figure.draw_without_rendering()


def alternates(env, action):
    return env.last is not None and action != env.last


class Doubling(Toy):
    """Each step is cut off at a state twice as large, whose value is never corrected."""

    observation_space = gym.spaces.Box(0, 2, (1,))

    def look(self):
        return np.ones(1, np.float32)

    def step(self, action):
        return 2 * self.look(), self.np_random.uniform(-1, 1), False, True, {}


DOUBLING = {"learning_rate": 0.1, "normalize_observations": False, "target_period": 4}
DOUBLING["layer_norm"] = False  # which would hold the values down


def ripens(taken):
    """Whatever is done, it pays more the longer it has been played, up to the run's end."""
    return toy(pay=lambda *_: min(len(taken), 600) / 600, taken=taken)


def pays_once(taken):
    return toy(pay=lambda *_: len(taken) == 100, taken=taken)


@pytest.mark.parametrize(
    ("env", "changes", "cause", "words"),
    [
        (toy(), {}, "no_reward", "no reward was ever seen"),
        (toy(pay=lambda *_: -1), {}, "no_reward", "no reward but -1 a step"),
        (toy(pay=alternates, blind=True), {}, "one_action", "at 100 of 100 steps"),
        (pays_once([]), {}, "rare_reward", "Only 1 of 120 training episodes scored above 0"),
        (ripens([]), {}, "still_improving", "such as 1,800"),
        (toy(pay=alternates), {"callback": ddqn.Event.stop}, "no_updates", "first update"),
        (
            toy(pay=lambda env, _: env.sign, actions=9),
            {"epsilon_steps": 10**6},
            "still_exploring",
            "until step 1,000,000",
        ),
        (Doubling, DOUBLING, "diverged", "lower learning_rate"),
    ],
)
def test_a_fault_is_named(tmp_path, env, changes, cause, words):
    run = train(tmp_path, env, **EVALUATED, **changes)
    assert run.diagnosis.cause == cause
    assert "did no better" in repr(run)
    assert words in repr(run)


def test_a_trainer_that_never_advanced_closes(tmp_path):
    with ddqn.Trainer(toy(), out=tmp_path, progress=False, **TINY | EVALUATED) as trainer:
        pass
    assert trainer.run.diagnosis.cause == "no_updates"


def test_random_play_is_on_the_env_that_evaluates(tmp_path):
    run = train(tmp_path, toy(), eval_env=toy(pay=lambda *_: 2), **EVALUATED)
    assert run.diagnosis.random_score == 10


def test_a_healthy_run_gets_no_cause(tmp_path):
    run = train(tmp_path, toy(pay=matches_sign), learning_rate=0.02, **EVALUATED)
    assert (run.evaluation.score_mean, run.diagnosis.cause) == (5, None)
    assert run.diagnosis.random_score == pytest.approx(2.5, abs=1)
    assert "Random play scores" in repr(run)
    assert "no better" not in repr(run)


def test_noise_gets_no_false_cause(tmp_path):
    run = ddqn.train("ddqn/Noise-v0", out=tmp_path, steps=2000, plot_every=0, progress=False)
    assert (run.diagnosis.is_better, run.diagnosis.cause) == (False, None)


def test_random_play_keeps_to_the_mask_and_a_forced_action_is_no_fault(tmp_path):
    masked = toy(
        pay=lambda env, action: env.sign - 100 * (action != 2),
        actions=3,
        info=lambda *_: {"action_mask": np.array([0, 0, 1], bool)},
    )
    diagnosis = train(tmp_path, masked, **EVALUATED).diagnosis
    assert 0 <= diagnosis.random_score <= 5
    assert diagnosis.cause is None


def test_a_short_run_on_an_env_that_never_ends_stays_short(tmp_path):
    taken = []
    env = toy(pay=alternates, blind=True, length=None, taken=taken)
    run = ddqn.train(env, out=tmp_path, steps=1500, hidden=8, plot_every=0, progress=False)
    assert run.diagnosis.random_episodes == 1
    assert len(taken) < 15_000


def test_the_result_and_the_report_say_what_the_closing_lines_do(tmp_path):
    run = train(tmp_path, toy(), **EVALUATED)
    assert json.loads((tmp_path / "result.json").read_text())["diagnosis"]["cause"] == "no_reward"
    assert repr(resume(tmp_path, env=toy())) == repr(run)
    report = write_report([tmp_path])
    assert all(line in report.verdicts and line in repr(run) for line in run.diagnosis.lines())
    assert run.diagnosis.evidence in report.path.read_text()
    assert "diagnostics.png" in [figure.name for figure in report.figures]
