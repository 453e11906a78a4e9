"""A trained Atari agent in a Gymnasium loop of your own: python play_atari.py RUN_OR_MODEL"""

import sys

import numpy as np
from ale_py.vector_env import AtariVectorEnv

import ddqn

FIRE = 1  # its number in each of the games that wait for it
WAITS_FOR_FIRE = {"breakout", "tennis", "yars_revenge"}


def play(policy, seed=0, sticky=0.0, max_steps=27_000):
    """Yield the observation, the action and the reward of each step of one game."""
    game, settings = policy.blueprint.game, policy.settings
    # Its defaults are training's: 4 frames a step, grey, 84x84, the last 4 stacked.
    env = AtariVectorEnv(
        game,
        num_envs=1,
        repeat_action_probability=sticky,  # 0.25 if the agent trained on ALE/...-v5
        full_action_space=policy.spaces.action_count == 18,
        noop_max=settings.noop_max,
        reward_clipping=False,  # the true score
        use_fire_reset=False,  # it would press FIRE for the first life only
    )
    press_fire = settings.press_fire and game in WAITS_FOR_FIRE
    observations, info = env.reset(seed=seed)
    new_life = True
    for _ in range(max_steps):
        observation, lives = observations[0], info["lives"][0]
        action = FIRE if press_fire and new_life else policy.act(observation)
        observations, rewards, ended, cut, info = env.step(np.array([action]))
        yield observation, action, rewards[0]
        if ended[0] or cut[0]:
            break
        new_life = info["lives"][0] < lives


if __name__ == "__main__":
    print("Score:", sum(reward for _, _, reward in play(ddqn.load(sys.argv[1]))))
