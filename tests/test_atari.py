"""Real emulators: what we rely on in ale-py, and what we build on it."""

import runpy
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv
from toy_envs import Fixed, train

import ddqn
from ddqn.engines.threads import ThreadPool
from ddqn.envs import atari, open_envs
from ddqn.envs.names import ATARI_57, resolve
from ddqn.inference import evaluate
from ddqn.settings import Settings
from ddqn.spaces import Spaces

NOOP, FIRE = 0, 1
CHECK_GAMES = runpy.run_path(str(Path(__file__).parents[1] / "scripts" / "check_games.py"))


def game(name, seeds=(1,), threads=1, **changes):
    return closing(open_envs(resolve(name), Settings(**changes), list(seeds), threads=threads))


def play(envs, steps, seed=0):
    """Random play, up to the first env's game over."""
    rng, taken = np.random.default_rng(seed), []
    while len(taken) < steps and not (taken and taken[-1].last[0]):
        taken.append(envs.step(rng.integers(envs.spaces.action_count, size=len(envs.observations))))
    return taken


def stack(row):
    return row.reshape(4, 84, 84)


@pytest.mark.parametrize(
    ("name", "sticky"),
    [("pong", 0), ("PongNoFrameskip-v4", 0), ("Pong-v4", 0), ("ALE/Pong-v5", 0.25)],
)
def test_a_step_is_four_frames_under_every_spelling(name, sticky):
    assert resolve(name).sticky == sticky
    with game(name, noop_max=0) as envs:
        play(envs, 100)
        assert envs._frames_played[0] == 400


def test_every_game_has_a_name_in_any_case():
    assert [resolve(name.upper()).game for name in ATARI_57] == ATARI_57
    assert len(set(ATARI_57)) == 57
    assert resolve("Ms. Pac-Man").name == resolve("ms_pacman").name == "MsPacman"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("ALE/PongNoFrameskip-v4", "Use Pong, or ALE/Pong-v5"),
        ("BreakoutDeterministic-v4", "Use Breakout"),
        ("Breakout-ram-v4", "Use Breakout"),
        ("Brekout", "Did you mean Breakout"),
        ("combat", "No env or game is called"),  # for two players: loading it ends the process
    ],
)
def test_a_name_that_does_not_work_is_refused_with_one_that_does(name, message):
    with pytest.raises(ddqn.UserError, match=message):
        resolve(name)


@pytest.fixture
def registered(monkeypatch):
    def register(max_episode_steps=None, **options):
        spec = gym.spec("ALE/Breakout-v5")
        own = replace(
            spec, id="Own-v0", kwargs=spec.kwargs | options, max_episode_steps=max_episode_steps
        )
        monkeypatch.setitem(gym.registry, own.id, own)
        return own.id

    return register


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("mode", 4),
        ("difficulty", 1),
        ("obs_type", "ram"),
        ("frameskip", 1),
        ("frameskip", 8),
        ("continuous", True),
        ("max_num_frames_per_episode", 400),
        ("max_episode_steps", 100),
        ("unheard_of", 0),
        ("game", "combat"),
    ],
)
def test_a_registered_option_that_cannot_be_used_is_refused_by_name(registered, name, value):
    with pytest.raises(ddqn.UserError, match=f"registered with {name}={value!r}"):
        game(registered(**{name: value}))


def test_the_full_action_space_trains_and_old_agents_keep_their_game(tmp_path, registered):
    run = train(registered(full_action_space=True), tmp_path, steps=12)
    assert run.policy.q_values(np.zeros((4, 84, 84), np.uint8)).shape == (18,)
    source, old = resolve(registered(full_action_space=True, mode=4)), Spaces((atari.SCREENS,), 4)
    with closing(open_envs(source, Settings(), [0], saved=old)) as envs:
        assert envs.action_names == ["NOOP", "FIRE", "RIGHT", "LEFT"]


def test_a_game_starts_with_fewer_idle_frames_than_noop_max():
    emulator = AtariVectorEnv("breakout", 1, noop_max=3, use_fire_reset=False)
    emulator.reset(seed=0)
    assert {emulator.reset()[1]["episode_frame_number"][0] for _ in range(15)} == {0, 1, 2}


def test_the_rom_goes_to_ale_py_as_a_path(monkeypatch):
    """On Windows it reads a str in the system's code page."""
    given, load = [], atari.ALEInterface.loadROM
    spy = {"loadROM": lambda emulator, rom: given.append(rom) or load(emulator, rom)}
    monkeypatch.setattr(atari, "ALEInterface", type("Spy", (atari.ALEInterface,), spy))
    with game("Breakout") as envs:
        next(envs.render_frames())
    assert [isinstance(rom, Path) for rom in given] == [True]


def test_steps_are_what_replay_takes_them_for():
    with game("Breakout") as envs:
        first = stack(envs.observations[0])
        assert not first[:3].any() and first[3].any()
        steps = play(envs, 2000)
        # Each step adds one frame, the game's last one too, and no array is used again.
        stacks = np.array([first, *(stack(step.reached[0]) for step in steps)])
        assert (stacks[1:, :3] == stacks[:-1, 1:]).all()
        assert sum(step.terminal[0] for step in steps) == 5
        assert steps[-1].last[0] and steps[-1].terminal[0]
        assert not stack(envs.observations[0])[:3].any()
        assert not envs.step(np.array([NOOP])).terminal[0]


def test_fire_starts_each_life_and_is_stored_as_the_action():
    with game("Breakout") as envs:
        steps = [envs.step(np.array([NOOP])) for _ in range(200)]
    new_life = [True, *(step.terminal[0] for step in steps[:-1])]
    assert [step.action[0] == FIRE for step in steps] == new_life
    assert any(step.last[0] for step in steps)


@pytest.mark.parametrize(("name", "press_fire"), [("Breakout", False), ("Pong", True)])
def test_fire_is_pressed_only_where_it_is_wanted_and_needed(name, press_fire):
    with game(name, press_fire=press_fire) as envs:
        steps = [envs.step(np.array([NOOP])) for _ in range(60)]
    assert not any(step.action[0] or step.terminal[0] for step in steps)


def test_without_the_lost_life_rule_only_the_game_ends():
    with game("Breakout", life_loss_terminal=False) as envs:
        steps = play(envs, 2000)
    assert [t for t, step in enumerate(steps) if step.terminal[0]] == [len(steps) - 1]


def test_three_lives_that_pay_7_each_are_one_game_of_21(tmp_path, monkeypatch):
    class ThreeLives(AtariVectorEnv):
        """A life a step. As in ale-py, the last step reports the next game's lives."""

        lives = 3

        def reset(self, **arguments):
            screens, info = super().reset(**arguments)
            self.lives = 3
            return screens, info | {"lives": np.array([3])}

        def step(self, actions):
            screens, _, _, cut, info = super().step(actions)
            self.lives = self.lives - 1 or 3
            info |= {"lives": np.array([self.lives]), "final_obs": screens}
            return screens, np.array([7]), np.array([self.lives == 3]), cut, info

    monkeypatch.setattr(atari, "AtariVectorEnv", ThreeLives)
    changes = {"network": Fixed(1.0, 0, 0, 0), "clip_rewards": True, "eval_episodes": 1}
    run = train("Breakout", tmp_path, steps=12, **changes)
    assert (run.folder / "episodes.csv").read_text().count(",21") == 4
    assert (run.evaluation.scores, run.evaluation.lengths) == ([21], [3])
    assert run.evaluation.value_realised == 1  # clipped, and no return outlasts its life


def test_scores_are_true_and_rewards_are_clipped():
    with game("SpaceInvaders", clip_rewards=True) as envs:
        paid = {(step.score[0], step.reward[0]) for step in play(envs, 150) if step.score[0]}
    assert paid and all(score >= 5 and reward == 1 for score, reward in paid)


def test_the_frame_limit_is_no_ending_and_no_lives_is_no_game_over(monkeypatch):
    monkeypatch.setattr(atari, "FRAME_LIMIT", 80)
    with game("Pong", noop_max=0) as envs:  # always reports 0 lives
        steps = play(envs, 99)
    assert len(steps) == 20
    assert not any(step.terminal[0] for step in steps)


def test_an_action_out_of_range_raises_in_place_of_hanging():
    with game("Pong") as envs, pytest.raises(ValueError, match="no action 6"):
        envs.step(np.array([6]))


@pytest.mark.slow
def test_a_game_depends_on_its_own_seed_and_not_on_threads():
    films = []
    for seeds, threads in (((5, 9), 1), ((5, 6), 2)):
        with game("ALE/Breakout-v5", seeds, threads) as envs:
            films.append(np.array([step.reached for step in play(envs, 60)]))
    assert (films[0][:, 0] == films[1][:, 0]).all()
    assert (films[0][:, 1] != films[1][:, 1]).any()


@pytest.mark.slow
def test_a_seed_and_the_actions_since_restore_sticky_emulators(monkeypatch):
    monkeypatch.setattr(atari, "RESEED_AFTER", 50)
    with game("ALE/Breakout-v5", (1, 2)) as envs, game("ALE/Breakout-v5", (8, 9)) as restored:
        play(envs, 2000)
        for steps in (0, 37):
            play(envs, steps)
            history = envs.state_dict()
            assert history[0]["seed"] != 1
            assert restored.load_state_dict(history) == []
            for ours, theirs in zip(play(envs, 30), play(restored, 30), strict=True):
                assert (ours.reached == theirs.reached).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Breakout", "Surround", "NameThisGame"])
def test_the_film_shows_the_game_that_was_played(name):
    assert CHECK_GAMES["film_error"](name, sticky=0.25) <= CHECK_GAMES["ROUNDING"]


@pytest.mark.slow
def test_an_idle_agent_meets_the_cap_and_is_compared_with_the_paper(tmp_path):
    run = train("Breakout", tmp_path, network=Fixed(1.0, 0, 0, 0), press_fire=False, gamma=0.5)
    result = ddqn.evaluate(run.policy, episodes=1, max_steps=50)
    assert (result.scores, result.capped, result.value_realised) == ([0], 1, 0)
    assert "met the cap of 50 steps" in str(result)
    assert result.human_normalised == pytest.approx(100 * -1.7 / (31.8 - 1.7))


@pytest.mark.slow
def test_evaluation_does_not_depend_on_threads(tmp_path):
    run = train("Breakout", tmp_path, n_step=3, prioritized=True, num_envs=2, eval_max_steps=9999)
    settings, results = run.settings.changed({"eval_episodes": 2, "eval_epsilon": 1}), []
    for threads in (1, 2):
        with closing(ThreadPool(threads)) as workers:
            results.append(evaluate.score(run.policy, resolve("Breakout"), settings, 0, workers))
    assert results[0] == results[1]
    assert results[0].capped == 0 and len(set(results[0].lengths)) == 2
