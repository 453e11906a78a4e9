"""CartPole, made slow as simulators are. Workers import this file, so it imports little."""

import time

import gymnasium as gym


class Slow(gym.Wrapper):
    def __init__(self, env: gym.Env, waits: float, computes: float) -> None:
        super().__init__(env)
        self._waits, self._computes = waits, computes

    def step(self, action):
        done = time.thread_time() + self._computes
        while time.thread_time() < done:
            sum(range(200))
        if self._waits:
            time.sleep(self._waits)
        return self.env.step(action)


def waits(render_mode: str | None = None) -> gym.Env:
    return Slow(gym.make("CartPole-v1", render_mode=render_mode), waits=0.02, computes=0)


def computes(render_mode: str | None = None) -> gym.Env:
    return Slow(gym.make("CartPole-v1", render_mode=render_mode), waits=0, computes=0.002)
