import os
import subprocess
import sys
import tracemalloc
from dataclasses import replace
from functools import partial
from pathlib import Path

import av
import gymnasium as gym
import numpy as np
import pytest
from ale_py import Action
from PIL import Image, ImageSequence
from untrained import untrained

import ddqn
from ddqn.envs import atari
from ddqn.recording import panel, video


class Counter(gym.Env):
    """Pays 1 a step, and paints the step's number into one buffer that it uses again."""

    observation_space = gym.spaces.Box(0, 1, (1,))

    def __init__(
        self, render_mode=None, length=6, fps=10, actions=2, mask=None, cut=False, draw=None
    ):
        self.render_mode, self.metadata = render_mode, {"render_fps": fps}
        self.action_space = gym.spaces.Discrete(actions, start=-1)
        self.length, self.cut, self.draw = length, cut, draw
        self.info = {} if mask is None else {"action_mask": mask}
        self.buffer = np.zeros((21, 33, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(1, np.float32), self.info

    def step(self, action):
        self.t += 1
        over = self.t == self.length
        return np.zeros(1, np.float32), 1.0, over and not self.cut, over and self.cut, self.info

    def render(self):
        self.buffer[:] = 40 * self.t % 256
        return self.draw(self.t) if self.draw else self.buffer


def record(out, env, values=False, **settings):
    return ddqn.record(untrained(env, **settings), out, env, values=values)


def read_gif(path):
    with Image.open(path) as image:
        shown = [
            (np.asarray(frame.convert("RGB")), frame.info["duration"])
            for frame in ImageSequence.Iterator(image)
        ]
    return np.array([frame for frame, _ in shown]), [duration for _, duration in shown]


def write_gif(path, frames, scale=1):
    with video.gif(path, scale, 10) as add:
        for frame in frames:
            add(frame)
    return read_gif(path)[0]


@pytest.fixture
def panels(monkeypatch):
    """The arguments of each panel that is made."""
    made, real = [], panel.Panel
    monkeypatch.setattr(panel, "Panel", lambda *given: made.append(given) or real(*given))
    return made


@pytest.mark.parametrize("colours", [1, 2, 128, 255])
def test_a_gif_keeps_colours_exactly_however_close(tmp_path, colours):
    rng = np.random.default_rng(0)
    frames = rng.integers(colours, size=(5, 40, 30, 1)).astype(np.uint8).repeat(3, 3)
    frames[2] = frames[1]
    frames[3, :20] = frames[2, :20]
    written = write_gif(tmp_path / "a.gif", frames, scale=3)
    assert np.array_equal(written, frames.repeat(3, 1).repeat(3, 2))


def test_a_gif_of_many_colours_is_close(tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(3, 40, 40, 3), dtype=np.uint8)
    assert np.abs(write_gif(tmp_path / "a.gif", frames).astype(int) - frames).mean() < 20


@pytest.mark.parametrize(("fps", "seconds"), [(4, 15), (30, 2), (50, 1.2), (120, 0.5), (None, 4)])
def test_a_gif_plays_at_the_envs_speed(tmp_path, fps, seconds):
    record(tmp_path / "a.gif", partial(Counter, length=59, fps=fps))
    frames, durations = read_gif(tmp_path / "a.gif")
    assert frames[-1, 0, 0, 0] == 40 * 59 % 256
    assert sum(durations) == pytest.approx(1000 * seconds, abs=10 if fps != 120 else 20)
    assert min(durations) >= 20


@pytest.mark.parametrize("values", [False, True])
def test_each_frame_is_its_own_step_though_the_buffer_is_used_again(tmp_path, values):
    episode = record(tmp_path / "a.gif", Counter, values)
    frames = read_gif(tmp_path / "a.gif")[0]
    assert (episode.score, episode.length) == (6, 6)
    assert frames[:, frames.shape[1] // 2, 5, 0].tolist() == [0, 40, 80, 120, 160, 200, 240]


@pytest.mark.parametrize("values", [False, True])
def test_the_last_frame_is_at_the_time_limit_or_the_cap(tmp_path, values):
    endless = partial(Counter, "rgb_array", length=None)
    for env, cap in ((lambda: gym.wrappers.TimeLimit(endless(), 3), 50), (endless, 3)):
        record(tmp_path / "a.gif", env, values, gamma=0.5, eval_max_steps=cap)
        frames = read_gif(tmp_path / "a.gif")[0]
        assert frames[:, frames.shape[1] // 2, 5, 0].tolist() == [0, 40, 80, 120]


def test_an_env_that_cannot_draw_its_ending_is_still_recorded(tmp_path):
    pictures = np.zeros((6, 4, 4, 3), np.uint8)
    record(tmp_path / "a.gif", partial(Counter, draw=pictures.__getitem__))
    assert len(read_gif(tmp_path / "a.gif")[0]) == 6


def test_frames_that_change_size_or_channels_are_fitted_to_the_first(tmp_path):
    shapes = [(20, 30, 3), (40, 60, 4), (10, 15, 1), (50, 9, 3)]
    env = partial(Counter, length=3, draw=lambda t: np.full(shapes[t], 50 + t, np.uint8))
    record(tmp_path / "a.gif", env)
    frames = read_gif(tmp_path / "a.gif")[0]
    assert frames.shape == (4, 20, 30, 3)
    assert frames[:, 10, 15, 2].tolist() == [50, 51, 52, 53]


@pytest.mark.parametrize(("scale", "size"), [(1, (22, 34)), (2, (42, 66))])
def test_an_mp4_has_every_frame_at_an_odd_size_too(tmp_path, scale, size):
    env = partial(
        Counter, length=5, draw=lambda t: np.full((21, 33, 3), (200, 40 * t, 72), np.uint8)
    )
    record(tmp_path / "a.MP4", env, record_scale=scale)
    with av.open(tmp_path / "a.MP4") as file:
        assert file.streams.video[0].average_rate == 10
        frames = np.array([frame.to_ndarray(format="rgb24") for frame in file.decode()])
    assert frames.shape == (6, *size, 3)
    assert np.allclose(frames.mean((1, 2)), [(200, 40 * t, 72) for t in range(6)], atol=5)


def test_a_missing_extra_or_a_wrong_suffix_is_refused_before_the_model_is_read(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ddqn.UserError, match=r"\[video\]"):
        ddqn.record("no-such-run", "a.mp4")
    with pytest.raises(ddqn.UserError, match=r"\.gif or \.mp4"):
        ddqn.record("no-such-run", "a.avi")


@pytest.mark.parametrize("name", ["a.gif", "a.mp4"])
@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda t: None, "draws no RGB frames"),
        (lambda t: np.zeros((4, 4, 2)), r"shape \(4, 4, 2\)"),
        (lambda t: np.full((4, 4, 3), 1 // (3 - t)), "render raised ZeroDivisionError"),
    ],
)
def test_an_env_that_cannot_render_leaves_nothing(tmp_path, name, draw, message):
    with pytest.raises(ddqn.UserError, match=message):
        record(tmp_path / "new" / "recordings" / name, partial(Counter, draw=draw))
    assert not any(tmp_path.iterdir())


def test_atari_plays_at_15_steps_a_second_in_its_own_colours_with_named_actions(tmp_path, panels):
    record(tmp_path / "a.gif", "Breakout", True, eval_max_steps=14, gamma=0.5, record_scale=3)
    frames, durations = read_gif(tmp_path / "a.gif")
    assert frames.shape == (15, 630, 480 + panel.WIDTH, 3)
    assert sum(durations) == 1000
    assert frames[:, 59 * 3, 240].tolist() == [[200, 72, 72]] * 15  # the top row of bricks
    assert panels[0][0] == ["NOOP", "FIRE", "RIGHT", "LEFT"]


@pytest.mark.slow
def test_a_game_is_recorded_to_its_end_with_all_18_actions(tmp_path, panels, monkeypatch):
    monkeypatch.setattr(atari, "RESEED_AFTER", 1)
    spec = gym.spec("ALE/Breakout-v5")
    full = replace(spec, id="Full-v0", kwargs=spec.kwargs | {"full_action_space": True})
    monkeypatch.setitem(gym.registry, full.id, full)
    changes = {"record_epsilon": 1, "record_scale": 1, "eval_max_steps": 9999}
    episode = record(tmp_path / "a.gif", full.id, True, **changes)
    frames = read_gif(tmp_path / "a.gif")[0]
    assert len(frames) == episode.length + 1 and not episode.capped
    assert panels[0][0] == [action.name for action in Action][:18]


def test_the_realised_return_plays_on_past_a_time_limit(tmp_path, panels):
    def limited(render_mode=None):
        return gym.wrappers.TimeLimit(Counter(render_mode, length=None), 5)

    episode = record(tmp_path / "a.gif", limited, True, gamma=0.9)
    assert (episode.score, len(read_gif(tmp_path / "a.gif")[0])) == (5, 6)
    assert panels[0][2] == pytest.approx([10] * 5, rel=2e-3)


@pytest.mark.parametrize(("length", "whole"), [(14, 5), (4, 0), (1, 0)])
def test_a_state_without_a_whole_return_is_given_none(tmp_path, panels, length, whole):
    record(tmp_path / "a.gif", partial(Counter, length=length, cut=True), True, gamma=0.5)
    assert panels[0][2] == pytest.approx([2] * whole, rel=2e-3)  # a return needs 10 rewards
    assert len(read_gif(tmp_path / "a.gif")[0]) == length + 1


def where(image, colour):
    return np.nonzero((np.asarray(image) == colour).all(2))


def test_the_realised_line_stops_where_the_returns_do():
    side = panel.Panel(["a"], np.full(101, 2), np.ones(51), 0, 300)
    chart = np.asarray(side.draw(0, np.zeros(1), np.ones(1, bool)))[7 * panel.LINE - 6 :]
    assert where(chart, panel.REALISED)[1].max() == pytest.approx(np.mean(panel.CHART), abs=1)


@pytest.mark.parametrize(
    ("values", "legal", "row"),
    [([1, 3, 2], [1, 1, 1], 1), ([1, 3, 2], [1, 0, 1], 2), (range(500), [1] * 500, 0)],
)
def test_the_best_legal_action_is_marked_and_heads_a_long_list(values, legal, row):
    values = np.array(values, float)
    side = panel.Panel([str(v) for v in values], np.full(2, values.max()), np.ones(2), 0, 0)
    image = np.asarray(side.draw(0, values, np.array(legal, bool)))
    first_marked = where(image[:, panel.BARS[0] + 5 :][:, :1], panel.ESTIMATE)[0][0]
    assert (first_marked - panel.MARGIN) // panel.LINE - 1 == row
    assert len(image) < 650


def test_masks_reach_the_panel(tmp_path, monkeypatch):
    seen, draw = [], panel.Panel.draw
    monkeypatch.setattr(panel.Panel, "draw", lambda *given: seen.append(given) or draw(*given))
    record(tmp_path / "a.gif", partial(Counter, length=2, actions=3, mask=[1, 0, 1]), True)
    assert [given[3].tolist() for given in seen] == [[True, False, True]] * 2


@pytest.mark.slow
@pytest.mark.parametrize("values", [False, True])
def test_memory_does_not_hold_the_frames(tmp_path, values):
    def peak(length):
        env = partial(Counter, length=length, draw=lambda t: np.full((200, 200, 3), t // 50))
        tracemalloc.start()
        record(tmp_path / "a.gif", env, values)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    short = peak(60)  # long enough for a whole frame to change
    assert peak(300) - short < 10 * 200 * 200 * 3


@pytest.mark.slow
def test_built_in_envs_record_without_a_display_or_noise(tmp_path):
    script = """
import os, ddqn, gymnasium as gym
from untrained import untrained
for name in "CartPole", "Acrobot", "MountainCar", "FrozenLake", "Taxi", "CliffWalking", "Blackjack":
    env = max(key for key, spec in gym.registry.items() if spec.name == name and not spec.namespace)
    policy = untrained(env, env_kwargs={"max_episode_steps": 8})
    ddqn.record(policy, f"{name}.gif", epsilon=1)
assert not [name for name in os.environ if name.endswith("DRIVER") and name.startswith("SDL")]
"""
    bare = {k: v for k, v in os.environ.items() if not k.startswith(("SDL", "XDG", "DISP", "WAYL"))}
    bare["PYTHONPATH"] = str(Path(__file__).parent)
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=bare, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert len(list(tmp_path.glob("*.gif"))) == 7
    assert len(np.unique(read_gif(tmp_path / "CartPole.gif")[0], axis=0)) > 3


def test_without_a_display_an_env_that_skips_drawing_for_sdls_dummy_is_drawn(tmp_path, monkeypatch):
    def as_highway_env_draws(_):
        return np.full((8, 8, 3), 200 * (os.getenv("SDL_VIDEODRIVER") != "dummy"), np.uint8)

    for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"):
        monkeypatch.delenv(name, raising=False)
    record(tmp_path / "a.gif", partial(Counter, draw=as_highway_env_draws))
    assert (read_gif(tmp_path / "a.gif")[0] == 200).all() and "SDL_VIDEODRIVER" not in os.environ
