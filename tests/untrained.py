"""A policy with its first weights, for tests that need one but no training."""

from rigs import PLAIN

from ddqn.envs.names import resolve
from ddqn.inference.policy import Policy
from ddqn.training.planning import make_blueprint


def untrained(env, network=None, **changes):
    base = {"hidden": (16,), "channels": (8, 8, 8), "fast": False, "device": "cpu", "gamma": 0.99}
    blueprint, ensemble = make_blueprint(resolve(env), PLAIN.changed(base | changes), network)
    return Policy(blueprint, ensemble, step=0)
