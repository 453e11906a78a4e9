"""The Atari presets hold the published recipes."""

import json
from pathlib import Path

import pytest
from torch import nn

from ddqn import presets
from ddqn.agent import schedules
from ddqn.agent.convolutions import for_image
from ddqn.agent.networks import Ensemble
from ddqn.envs.atari import SCREENS
from ddqn.settings import Settings
from ddqn.spaces import Spaces

COMMON = {
    "algorithm": "double",
    "batch_size": 32,
    "update_period": 4,
    "update_count": 1,
    "gamma": 0.99,
    "n_step": 1,
    "loss": "huber",
    "clip_rewards": True,
    "prioritized": False,
    "dueling": False,
    "initial_weights": "torch",
    "epsilon_start": 1,
    "epsilon_steps": 1_000_000,
    "noop_max": 30,
    "life_loss_terminal": True,
    "sticky_actions": None,
    "shared_bias": False,
}
ATARI = COMMON | {
    "steps": 5_000_000,
    "replay_capacity": 100_000,
    "warmup_steps": 10_000,
    "optimizer": "adam",
    "learning_rate": 1e-4,
    "optimizer_epsilon": 1e-8,
    "gradient_clip": 1,
    "clip_by": "value",
    "target_period": 1000,
    "epsilon_end": 0.01,
    "epsilon_delay": 0,
    "press_fire": True,
    "save_every": 100,
    "plot_every": 100,
    "record_every": 50,
    "record_scale": 3,
    "record_epsilon": 0.01,
}
PAPER = COMMON | {
    "steps": 50_000_000,
    "replay_capacity": 1_000_000,
    "warmup_steps": 50_000,
    "optimizer": "rmsprop",
    "learning_rate": 2.5e-4,
    "optimizer_epsilon": 0.01 / 32**2,
    "gradient_clip": 0,
    "target_period": 10_000,
    "epsilon_end": 0.1,
    "epsilon_delay": 50_000,
    "press_fire": False,
    "eval_period": 1_000_000,
    "eval_episodes": 100,
    "eval_epsilon": 0.05,
    "eval_max_steps": 18_000 // 4,
}
PAPER_TUNED = PAPER | {
    "target_period": 30_000,
    "epsilon_end": 0.01,
    "shared_bias": True,
    "eval_epsilon": 0.001,
    "eval_max_steps": 108_000 // 4,
}
RECIPES = {"atari": ATARI, "paper": PAPER, "paper-tuned": PAPER_TUNED}


@pytest.mark.parametrize("name", RECIPES)
def test_the_preset_is_the_recipe(name):
    assert presets.named(name).model_dump(include=set(RECIPES[name])) == RECIPES[name]


# The whole of atari, and where each of the others differs from it.
PINNED = json.loads((Path(__file__).parent / "fixtures" / "pinned_presets.json").read_bytes())


@pytest.mark.parametrize("name", PINNED)
def test_a_pinned_preset_has_not_moved(name):
    pinned = PINNED["atari"] | PINNED[name]
    assert presets.named(name).model_dump(mode="json", include=set(pinned)) == pinned


def test_the_pinned_presets_take_nothing_from_the_defaults():
    assert presets._PINNED.model_fields_set == set(Settings.model_fields)


@pytest.mark.parametrize(("name", "biases"), [("atari", 6), ("paper", 6), ("paper-tuned", 1)])
def test_the_network_is_the_nature_one(name, biases):
    network = Ensemble(Spaces((SCREENS,), 6, stack=4), presets.named(name))
    convolutions = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d)]
    shapes = [(c.out_channels, c.kernel_size[0], c.stride[0]) for c in convolutions]
    assert shapes == [(32, 8, 4), (64, 4, 2), (64, 3, 1)]
    dense = [layer.weight.shape for layer in network.modules() if isinstance(layer, nn.Linear)]
    assert dense == [(512, 3136), (6, 512)]
    assert sum(p.numel() for p in network.parameters()) == 1_687_200 + biases


def test_compact_convolutions_take_under_a_third_of_the_nature_ones_arithmetic():
    def multiplications(preset):
        layers = for_image(SCREENS, presets.named(preset))
        return sum(layer.weights * layer.places for layer in layers)

    assert multiplications("atari-quick") < multiplications("atari") / 3


def test_the_study_of_overestimation_takes_one_step_returns_on_the_nature_convolutions():
    file = Path(__file__).parents[1] / "benchmarks" / "overestimation.toml"
    settings = presets.layered("atari", file, {})
    assert (settings.n_step, settings.convolutions, settings.steps) == (1, "nature", 10**6)


@pytest.mark.parametrize("name", presets.PRESETS)
def test_epsilon_falls_within_the_run(name):
    settings = presets.named(name).with_counts()
    settings.check()
    start, end, delay = settings.epsilon_start, settings.epsilon_end, settings.epsilon_delay
    steps = 0, delay, delay + settings.epsilon_steps // 2, delay + settings.epsilon_steps
    used = [schedules.epsilon(settings, step) for step in (*steps, settings.steps - 1)]
    assert used == pytest.approx([start, start, (start + end) / 2, end, end], abs=1e-3)


def test_games_and_unknown_envs_have_their_defaults():
    assert presets.default_for("Pong", is_game=True) == "atari"
    assert presets.default_for("mine:Maze-v0", is_game=False) == "control"


def test_the_defaults_schedules_follow_its_length_down_to_a_floor():
    for steps in (5000, 5_000_000):
        run = Settings(steps=steps).with_counts()
        updates = [schedules.updates_by(run, steps * share) for share in (0.5, 1, 4)]
        rates = [schedules.learning_rate(run, update) for update in updates]
        assert rates == pytest.approx([5.5e-4, 1e-4, 1e-4])
        assert run.epsilon_steps == steps // 5
    assert schedules.learning_rate(presets.named("atari"), 10**6) == 1e-4
