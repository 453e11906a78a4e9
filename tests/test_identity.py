import os
import subprocess
import sys

import cloudpickle
import gymnasium as gym
import pytest
from run_tools import train
from torch import nn

from ddqn.envs.names import resolve
from ddqn.storage.identity import provenance

CODE = """
from dataclasses import dataclass
from functools import partial
import numpy as np
import torch

SCALE, calls, count = 2.0, [], 0
TABLE, WEIGHTS = np.arange(3), torch.ones(2)

def helper(x, y):
    return x * SCALE + y

@dataclass
class Penalty:
    size: float = 0.5
    made = 0

    def __call__(self, x):
        Penalty.made += 1
        self.last = [x]
        return self.size * (x in {"a", "b", "c"})

def make(tau):
    penalty = Penalty()
    def loss(x, alpha, clip=1):
        global count
        count += 1
        calls.append(x)
        class Local: pass
        if x > clip:
            return helper(x, alpha) + tau
        return penalty(x) + TABLE[0] + WEIGHTS[0]
    return loss

objective = partial(make(0.03), alpha=0.9)
"""


def defined(code):
    exec(compile(code, "script.py", "exec"), names := {"__name__": "__main__"})
    return names["objective"]


def entry(objective):
    return provenance(resolve("Pong"), None, objective, None)["objective"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("x * SCALE", "x / SCALE"),
        ("x > clip", "x >= clip"),
        ("clip=1", "clip=2"),
        ("0.03", "0.3"),
        ("alpha=0.9", "alpha=0.8"),
        ("2.0, []", "3.0, []"),
        ("= 0.5", "= 0.6"),
        ('"c"', '"d"'),
        ("arange(3)", "ones(3, int)"),
        ("torch.ones", "torch.zeros"),
    ],
)
def test_any_change_to_what_code_does_shows(old, new):
    assert old in CODE
    digests = {entry(defined(code)).rpartition("#")[2] for code in (CODE, CODE.replace(old, new))}
    assert len(digests) == 2


def test_layout_comments_use_and_the_way_to_a_worker_change_nothing():
    objective = defined(CODE)
    expected = entry(objective)
    assert expected.startswith("loss(tau=0.03, clip=1, alpha=0.9)#")
    moved = CODE.replace("helper(x, alpha)", "helper(  # why\nx,\nalpha,\n)").replace(
        "    return x *", '    """Scaled."""\n    return x *'
    )
    assert entry(defined(f"\n\ndef unrelated(): pass\n{moved}")) == expected
    objective(0)
    assert entry(objective) == expected
    assert entry(cloudpickle.loads(cloudpickle.dumps(objective))) == expected


@pytest.mark.slow
def test_another_process_finds_the_same_and_an_edited_module_shows(tmp_path):
    env = "import gymnasium as gym, sizes\nclass Maze(gym.Env):\n  def step(s, a): return sizes.N\n"
    (tmp_path / "maze.py").write_text(f"{env}gym.register('Maze-v0', 'maze:Maze')")
    code = CODE.replace("import torch", "").replace("torch.ones", "np.ones")
    script = f"""{code}
from ddqn.envs.names import resolve
from ddqn.storage.identity import provenance
print(*provenance(resolve("maze:Maze-v0"), None, objective, None).values(), sep="\\n")"""

    def found(sizes, hash_seed):
        (tmp_path / "sizes.py").write_text(sizes)
        options = {"cwd": tmp_path, "env": os.environ | {"PYTHONHASHSEED": hash_seed}, "text": True}
        return subprocess.check_output([sys.executable, "-Bc", script], **options).splitlines()

    first, second, edited = found("N = 5", "1"), found("OTHER = 1; N = 5", "2"), found("N = 7", "3")
    assert first == second
    assert first[0].startswith("maze:Maze-v0#") and first[0] != edited[0]
    assert first[1] == entry(defined(code))


def test_networks_count_by_their_layers_and_envs_by_how_they_were_made():
    def network(activation, width=8):
        layers = nn.Sequential(nn.Linear(4, width), activation, nn.Linear(width, 2))
        return provenance(resolve("Pong"), layers, None, None)["network"]

    assert network(nn.ReLU()) == network(nn.ReLU())
    assert len({network(nn.ReLU()), network(nn.Tanh()), network(nn.ReLU(), 9)}) == 3

    def named(make):
        return provenance(resolve(make), None, None, None)["env"]

    assert named(lambda: gym.make("Acrobot-v1")).startswith("lambda(Acrobot-v1)#")
    env = gym.make("CartPole-v1")
    fresh = named(lambda: env)
    env.reset(seed=1)
    env.step(0)
    assert named(lambda: env) == fresh
    env = gym.make("CartPole-v1", max_episode_steps=9)
    assert named(lambda: env) != fresh


def test_starting_weights_count_by_their_content(tmp_path):
    first, second = (train(tmp_path / str(n) / "old", steps=60, seed=n).folder for n in range(2))
    starts = first, first / "models" / "best.safetensors", second
    names, digests = zip(
        *(provenance(resolve("Pong"), None, None, at)["init_from"].split("#") for at in starts),
        strict=True,
    )
    assert names == ("old", "old/best", "old")
    assert digests[0] == digests[1] != digests[2]
