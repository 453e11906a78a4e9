"""A learner on real observations, without a run around it."""

import copy

import numpy as np
import torch
from torch.nn.utils import parameters_to_vector

from ddqn import presets
from ddqn.agent.convolutions import with_padding
from ddqn.agent.engine import Weights
from ddqn.agent.learner import Learner
from ddqn.agent.networks import Ensemble
from ddqn.agent.objectives import TemporalDifference
from ddqn.agent.replay import Replay
from ddqn.engines.eager import TorchEngine
from ddqn.envs import open_envs
from ddqn.envs.names import resolve

# No ingredient of any recipe, so that a test turns on only what it is about.
PLAIN = presets._PINNED


class Rig:
    """A replay filled by random play, and weights whose target network differs from the online."""

    def __init__(self, env, rounds=150, **changes):
        base = {"num_envs": 2, "replay_capacity": 1000, "batch_size": 32, "hidden": (128, 48)}
        base |= {"warmup_steps": 0, "update_period": 1, "target_period": 3, "learning_rate": 1e-4}
        self.settings = PLAIN.changed(base | changes)
        envs = open_envs(resolve(env), self.settings, [1, 2])
        self.spaces = with_padding(envs.spaces, self.settings)
        self._replay = Replay(self.spaces, self.settings)
        self._replay.begin(np.arange(2), envs.observations, envs.action_mask)
        rng = np.random.default_rng(0)
        for _ in range(rounds):
            step = envs.step(rng.integers(self.spaces.action_count, size=2))
            self._replay.add(*step[:6], rng.random(2) < 0.3)
            if step.last.any():
                self._replay.begin(step.last.nonzero()[0], envs.observations, envs.action_mask)
        self.observations = envs.observations
        envs.close()

    def weights(self):
        other = Ensemble(self.spaces, self.settings.changed({"seed": 99}))
        return Weights.starting_from(Ensemble(self.spaces, self.settings))._replace(target=other)

    def replay(self):
        replay = copy.deepcopy(self._replay)
        replay._host_frames = replay.frames.numpy()
        return replay

    def learner(self, engine=TorchEngine, where="cpu"):
        replay = self.replay()
        made = engine(self.spaces, self.settings, self.weights(), replay, where)
        return Learner(self.settings, TemporalDifference(self.settings), made, replay)


def vector(network):
    return parameters_to_vector(network.parameters()).detach()


def relative_error(got, want):
    got, want = torch.as_tensor(got), torch.as_tensor(want)
    return float((got - want).norm() / want.norm())


def learn(learner, step):
    learner.update_until(step)
    learner.synchronize()
    return learner.engine.weights()
