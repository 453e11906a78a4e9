"""Other libraries' DQN, given the same network, batch and updates per step as our `Settings`."""

import time
from functools import partial

import ale_py
import gymnasium as gym
import torch

from ddqn.envs.names import title
from ddqn.settings import Settings

gym.register_envs(ale_py)
SETTLING_SECONDS = 0.5  # of learning before the clock starts: compilers and caches warm up


class Stopwatch:
    """Steps a second, from a little after learning starts until `seconds` later."""

    def __init__(
        self, settings: Settings, seconds: float, settling: float = SETTLING_SECONDS
    ) -> None:
        self._learning_from = settings.warmup_steps + 2 * settings.update_period
        self._seconds, self._settling = seconds, settling
        self._learning_since: float | None = None
        self._start: tuple[float, int] | None = None
        self.rate = 0.0

    def running(self, step: int) -> bool:
        now = time.perf_counter()
        if step <= self._learning_from:
            return True
        self._learning_since = self._learning_since or now
        if self._start is None:
            if now >= self._learning_since + self._settling:
                self._start = now, step
            return True
        self.rate = (step - self._start[1]) / (now - self._start[0])
        return now < self._start[0] + self._seconds


def is_game(env_id: str) -> bool:
    return gym.spec(env_id).entry_point == "ale_py.env:AtariEnv"


def id_without_skip(game: str) -> str:
    """The id that the peers' Atari wrappers expect. Some of the 57 games have none."""
    env_id = f"{title(game)}NoFrameskip-v4"
    if env_id not in gym.registry:
        kwargs = {"game": game, "frameskip": 1, "repeat_action_probability": 0.0}
        gym.register(env_id, "ale_py.env:AtariEnv", kwargs=kwargs)
    return env_id


def sb3_env(env_id: str, num_envs: int, seed: int = 0):
    from stable_baselines3.common.env_util import make_atari_env, make_vec_env
    from stable_baselines3.common.vec_env import VecFrameStack

    if is_game(env_id):
        return VecFrameStack(make_atari_env(env_id, num_envs, seed), 4)
    return make_vec_env(env_id, num_envs, seed)


def sb3_dqn(env_id: str, settings: Settings, num_envs: int, device: str = "cpu", dqn=None):
    """Stable-Baselines3's DQN, or with `dqn` another class that has its interface."""
    from stable_baselines3 import DQN

    # It counts train_freq in steps of all envs together.
    rounds = max(settings.update_period // num_envs, 1)
    return (dqn or DQN)(
        "CnnPolicy" if is_game(env_id) else "MlpPolicy",
        sb3_env(env_id, num_envs, settings.seed),
        learning_rate=settings.learning_rate,
        buffer_size=settings.replay_capacity,
        learning_starts=settings.warmup_steps,
        batch_size=settings.batch_size,
        gamma=settings.gamma,
        n_steps=settings.n_step,
        train_freq=rounds,
        gradient_steps=settings.update_count * rounds * num_envs // settings.update_period,
        target_update_interval=settings.target_period,
        exploration_initial_eps=settings.epsilon_start,
        exploration_final_eps=settings.epsilon_end,
        exploration_fraction=max(settings.epsilon_steps, 1) / settings.steps,
        policy_kwargs={} if is_game(env_id) else {"net_arch": list(settings.hidden)},
        seed=settings.seed,
        device=device,
    )


def sb3_steps_per_second(
    env_id: str, settings: Settings, num_envs: int, seconds: float, device: str = "cpu", dqn=None
) -> float:
    model, watch = sb3_dqn(env_id, settings, num_envs, device, dqn), Stopwatch(settings, seconds)
    period = max(settings.update_period, num_envs)  # read the clock between bursts only
    model.learn(
        settings.steps,
        callback=lambda *_: model.num_timesteps % period > 0 or watch.running(model.num_timesteps),
    )
    return watch.rate


def sbx_steps_per_second(env_id: str, settings: Settings, num_envs: int, seconds: float) -> float:
    from sbx import DQN

    return sb3_steps_per_second(env_id, settings, num_envs, seconds, dqn=DQN)


def tianshou_steps_per_second(
    env_id: str, settings: Settings, num_envs: int, seconds: float
) -> float:
    """Its collector and its Double DQN update, in turn, as its trainer calls them."""
    from tianshou.algorithm.modelfree.dqn import DQN, DiscreteQLearningPolicy
    from tianshou.algorithm.optim import AdamOptimizerFactory
    from tianshou.data import Collector, VectorReplayBuffer
    from tianshou.env import DummyVectorEnv
    from tianshou.env.atari.atari_network import DQNet
    from tianshou.env.atari.atari_wrapper import frame_stack_buffer_options, wrap_deepmind
    from tianshou.utils.net.common import Net
    from tianshou.utils.torch_utils import policy_within_training_step

    game = is_game(env_id)
    make = (lambda: wrap_deepmind(gym.make(env_id))) if game else partial(gym.make, env_id)
    probe = make()
    shape, actions = probe.observation_space.shape, int(probe.action_space.n)
    if game:
        network = DQNet(*shape, actions)
    else:
        network = Net(state_shape=shape, action_shape=actions, hidden_sizes=settings.hidden)
    policy = DiscreteQLearningPolicy(
        model=network, action_space=probe.action_space, eps_training=settings.epsilon_end
    )
    algorithm = DQN(
        policy=policy,
        optim=AdamOptimizerFactory(lr=settings.learning_rate),
        gamma=settings.gamma,
        target_update_freq=settings.target_period * settings.update_count // settings.update_period,
        huber_loss_delta=1.0,
    )
    options = frame_stack_buffer_options(4) if game else {}
    buffer = VectorReplayBuffer(settings.replay_capacity, num_envs, **options)
    collector = Collector(
        algorithm, DummyVectorEnv([make] * num_envs), buffer, exploration_noise=True
    )
    collector.reset()
    collector.collect(n_step=settings.warmup_steps, random=True)
    step, watch = settings.warmup_steps, Stopwatch(settings, seconds)
    with policy_within_training_step(policy):
        while watch.running(step):
            with torch.no_grad():
                collector.collect(n_step=settings.update_period)
            for _ in range(settings.update_count):
                algorithm.update(buffer, settings.batch_size)
            step += settings.update_period
    return watch.rate
