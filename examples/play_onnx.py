"""An exported agent, without ddqn or PyTorch: python play_onnx.py FILE.onnx CartPole-v1"""

import sys

import gymnasium as gym
import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession(sys.argv[1])
env = gym.make(sys.argv[2])
observation, _ = env.reset(seed=0)
score, over = 0.0, False
while not over:
    q_values, action = session.run(None, {"observation": np.array([observation])})
    observation, reward, ended, cut, _ = env.step(int(action[0]))
    score, over = score + reward, ended or cut
print("Score:", score)
