"""A policy with its first weights, for tests that need one but no training."""

from ddqn.envs.names import resolve
from ddqn.runs.policy import Policy
from ddqn.runs.train import plan
from ddqn.settings import Settings


def untrained(env, network=None, **changes):
    base = {"hidden": (16,), "channels": (8, 8, 8), "fast": False, "device": "cpu", "gamma": 0.99}
    blueprint, committee = plan(resolve(env), Settings().changed(base | changes), network)
    return Policy(blueprint, committee, step=0)
