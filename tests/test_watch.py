"""`watch`, on a display of its own."""

import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from PIL import ImageGrab
from untrained import untrained

import ddqn
from ddqn.recording import panel

# Each frame of an env that it watches can post an event, as the window manager would.
SESSION = """
import signal, sys, pygame, ddqn
from test_record import Counter
from untrained import untrained

def watch(event=None, **options):
    drawn = []
    def draw(t):
        drawn.append(t)
        if event and len(drawn) == 10:
            pygame.event.post(event)
        return env.buffer
    env = Counter("rgb_array", fps=200, draw=draw, actions=100)
    make = lambda render_mode=None: env
    return [each.score for each in ddqn.watch(untrained(make), make, **options)]

assert watch(episodes=2, max_steps=4) == [4, 4]
assert watch(pygame.Event(pygame.KEYDOWN, key=pygame.K_ESCAPE)) == [6]
assert watch(pygame.Event(pygame.WINDOWCLOSE)) == [6]
from ddqn.cli import main
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
untrained("CartPole-v1").save(sys.argv[1])
print("ready", flush=True)
sys.exit(main(["watch", sys.argv[1]]))
"""


@pytest.fixture
def display():
    if not shutil.which("Xvfb"):
        pytest.skip("Xvfb is not installed")
    command = ["Xvfb", "-displayfd", "1", "-screen", "0", "1200x600x24", "-noreset"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        yield f":{int(server.stdout.readline())}"
        server.terminate()


def shows(display, colour):
    return (np.asarray(ImageGrab.grab(xdisplay=display)) == colour).all(-1).any()


@pytest.mark.slow
def test_it_plays_until_its_episodes_are_over_or_it_is_told_to_stop(tmp_path, display):
    variables = {k: v for k, v in os.environ.items() if not k.startswith(("SDL_", "WAYLAND_"))}
    variables |= {"DISPLAY": display, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", SESSION, tmp_path / "model.safetensors"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=variables, **pipes) as session:
        try:
            assert "ready\n" in session.stdout, session.stderr.read()
            pole, deadline = (202, 152, 101), time.monotonic() + 60
            while not (shows(display, pole) and shows(display, panel.ESTIMATE)):
                assert session.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.1)
            session.send_signal(signal.SIGINT)
            assert session.wait(60) == 130
            assert "Traceback" not in session.stderr.read()
        finally:
            session.kill()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a display")
@pytest.mark.parametrize("variables", [{}, {"DISPLAY": ":0", "SDL_VIDEODRIVER": "dummy"}])
def test_without_a_display_it_says_so_before_the_slow_imports(variables):
    code = "import sys, ddqn.cli; print(ddqn.cli.main(['watch', 'run']), 'torch' in sys.modules)"
    rest = {k: v for k, v in os.environ.items() if not k.endswith("DISPLAY")}
    done = subprocess.run(
        [sys.executable, "-c", code], env=rest | variables, capture_output=True, text=True
    )
    assert done.stdout == "2 False\n"
    assert "needs a display" in done.stderr
    assert "ddqn record" in done.stderr


@pytest.mark.parametrize("episodes", [0, -1, "few"])
def test_a_bad_number_of_episodes_is_refused(episodes):
    with pytest.raises(ddqn.UserError, match="episodes should"):
        ddqn.watch(untrained("CartPole-v1"), episodes=episodes)
