"""All of the GPU path that can be shown without a GPU. benchmarks/gpu.py does the rest."""

import csv
import importlib
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import create_autospec

import gymnasium as gym
import numpy as np
import pytest
import torch
from recorded_cuda import RecordedCuda, check_capturable, tensors_in
from rigs import Rig, learn, relative_error, vector
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from untrained import untrained

import ddqn
from ddqn.agent.engine import Weights
from ddqn.agent.learner import Learner
from ddqn.agent.networks import Ensemble
from ddqn.agent.objectives import TemporalDifference
from ddqn.engines import cuda as cuda_engine
from ddqn.engines import machine
from ddqn.engines.eager import TorchEngine
from ddqn.envs.names import resolve
from ddqn.settings import Settings
from ddqn.storage.checkpoint import Checkpoint
from ddqn.training.planning import make_blueprint

SMALL = {"hidden": (16,), "channels": (4, 4, 4), "batch_size": 8}
QUIET = {"eval_episodes": 0, "save_every": 0, "plot_every": 0, "record_every": 0, "progress": False}


class Mixed(gym.Env):
    """An image, numbers and a category, with action masks."""

    observation_space = gym.spaces.Dict(
        image=gym.spaces.Box(0, 255, (9, 9, 3), np.uint8),
        numbers=gym.spaces.Box(-1, 1, (3,)),
        place=gym.spaces.Discrete(4),
    )
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        observation, *_, info = self.step(0)
        return observation, info

    def step(self, action):
        rng = self.np_random
        image, numbers = rng.integers(256, size=(9, 9, 3), dtype=np.uint8), rng.random(3, "f")
        observation = {"image": image, "numbers": numbers, "place": rng.integers(4)}
        info = {"action_mask": rng.permutation([1, 1, 0])}
        return observation, rng.normal(), rng.random() < 0.1, False, info


VARIANTS = {
    "atari": ("Breakout", {}),
    "atari-quick": (
        "Pong",
        {"convolutions": "compact", "dueling": True, "prioritized": True, "n_step": 3}
        | {"layer_norm": True, "normalize_values": True},
    ),
    "dqn": ("CartPole-v1", {"algorithm": "dqn", "loss": "squared", "gradient_clip": 0}),
    "independent": (Mixed, {"algorithm": "independent", "dueling": True, "n_step": 2}),
    "prioritized": (Mixed, {"prioritized": True, "optimizer": "rmsprop", "clip_by": "norm"}),
    "shared bias": ("FrozenLake-v1", {"shared_bias": True}),
}


@pytest.fixture(scope="module", params=VARIANTS)
def rig(request):
    env, changes = VARIANTS[request.param]
    return Rig(env, rounds=40, **SMALL, **changes, target_period=7)


@pytest.fixture(autouse=True)
def one_thread():
    with machine.borrowed_torch():
        yield


@pytest.fixture
def recorded(monkeypatch):
    monkeypatch.setattr(cuda_engine, "Cuda", RecordedCuda)


@pytest.fixture
def gpu(monkeypatch):
    """What PyTorch reports on a machine with one card."""
    card = SimpleNamespace(free=80e9, capability=(9, 0))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: card.capability)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (card.free, 80e9))
    return card


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


class Staged(cuda_engine.GraphEngine):
    def replay_is_elsewhere(self):
        return True


class Operations(TorchDispatchMode):
    """Lists each operation with its numbers and its tensors' layouts."""

    def __init__(self):
        super().__init__()
        self.listed = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        check_capturable(operation, args)
        result = operation(*args, **(kwargs or {}))
        call = args, kwargs, result
        assert all(tensor.is_meta for tensor in tensors_in(call)), f"{operation} uses the host"
        layouts = tree_map_only(Tensor, lambda t: (t.shape, t.stride(), t.storage_offset()), call)
        self.listed.append((operation, layouts))
        return result


def same(got, want):
    pairs = [(vector(got.online), vector(want.online)), (vector(got.target), vector(want.target))]
    return all(torch.equal(*pair) for pair in [*pairs, (got.moments, want.moments)])


def test_captured_work_is_the_same_each_time_and_needs_no_data(rig):
    """A meta tensor has no values, so any read by the host would raise."""
    launches = {"act": [], 2: []}

    class OnMeta(TorchEngine):
        def launch(self, key, work):
            with Operations() as operations:
                result = work()
            launches[key].append(operations.listed)
            return torch.zeros(result.shape)

        def results(self, count):
            return np.ones((count, 3, rig.settings.batch_size), np.float32)

    learner = rig.learner(OnMeta, "meta")
    for step in (2, 4):
        learner.engine.q_values(rig.observations)
        learner.update_until(step)
    for first, second in launches.values():
        assert len(first) > 3
        assert first == second


@pytest.mark.parametrize("engine", [cuda_engine.GraphEngine, Staged])
def test_graphs_equal_eager_over_updates_target_copies_and_acting(rig, recorded, engine):
    eager, graph = rig.learner(), rig.learner(engine)
    for step in range(2, 26, 2):  # every other target copy splits a pair of updates
        assert same(learn(graph, step), learn(eager, step))
        observations = np.roll(rig.observations, step // 2, 0)
        assert np.array_equal(*(one.engine.q_values(observations) for one in (graph, eager)))
    assert graph.totals == eager.totals
    assert np.array_equal(graph.replay.tree, eager.replay.tree)
    assert (graph.target_copies, set(graph.engine.graphs._captured)) == (3, {"act", 1, 2})


def test_the_stand_in_freezes_what_a_graph_would():
    state = SimpleNamespace(rate=1.0, total=torch.zeros(1))
    original = state.total
    replay, _ = RecordedCuda("cpu").capture(lambda: state.total.add_(state.rate))
    assert original.item() == 0
    state.rate, state.total = 5.0, torch.zeros(1)
    replay()
    assert (original.item(), state.total.item()) == (1, 0)
    with pytest.raises(AssertionError, match="reads back"):
        RecordedCuda("cpu").capture(lambda: original.item())


def test_the_real_capture_is_called_as_pytorch_declares_it(monkeypatch):
    for name in ("Stream", "stream", "device", "synchronize", "CUDAGraph", "graph"):
        real = getattr(torch.cuda, name)
        stub = create_autospec(real)
        if name in ("stream", "device", "graph"):
            stub.return_value = nullcontext()
        monkeypatch.setattr(torch.cuda, name, stub)
    launcher, runs = cuda_engine.Graphs(cuda_engine.Cuda(torch.device("cuda:1"))), []
    for _ in range(cuda_engine.EAGER_CALLS + 2):
        launcher.launch("key", lambda: runs.append(1))
    assert len(runs) == cuda_engine.EAGER_CALLS + 1
    assert torch.cuda.CUDAGraph.return_value.replay.call_count == 2
    assert torch.cuda.graph.call_args.kwargs["stream"] is torch.cuda.Stream.return_value


@pytest.mark.skipif(not machine.has_device("cuda"), reason="needs a GPU")
def test_on_a_real_gpu_graphs_learn_what_plain_pytorch_does(rig):
    got = learn(rig.learner(cuda_engine.GraphEngine, "cuda:0"), 40)
    want, start = learn(rig.learner(TorchEngine, "cuda:0"), 40), vector(rig.weights().online)
    assert relative_error(vector(got.online) - start, vector(want.online) - start) < 0.02


def test_a_users_dropout_follows_the_seed_and_spares_the_callers_generator():
    rig = Rig("CartPole-v1", rounds=20, batch_size=8)

    def learned(callers_seed):
        own = Ensemble(
            rig.spaces, rig.settings, lambda: nn.Sequential(nn.Dropout(), nn.Linear(4, 2))
        )
        replay = rig.replay()
        engine = TorchEngine(rig.spaces, rig.settings, Weights.starting_from(own), replay, "cpu")
        before = torch.manual_seed(callers_seed).get_state()
        weights = learn(Learner(rig.settings, TemporalDifference(rig.settings), engine, replay), 5)
        assert torch.equal(torch.get_rng_state(), before)
        return weights

    assert same(learned(1), learned(2))


def pretend_cpu_is_cuda(monkeypatch, engine=cuda_engine.GraphEngine):
    """Runs say cuda and use recorded graphs, while their tensors stay here."""
    monkeypatch.setattr(cuda_engine, "Cuda", RecordedCuda)
    monkeypatch.setattr(machine, "has_device", lambda name: True)
    monkeypatch.setattr(machine, "_room_on", lambda device: 0)
    monkeypatch.setattr(machine, "GraphEngine", lambda *given: engine(*given[:-1], "cpu"))


def train(out, **changes):
    schedule = {"warmup_steps": 64, "update_period": 4, "update_count": 1, "target_period": 100}
    schedule |= {"num_envs": 32, "replay_capacity": 300, "epsilon_steps": 64, "threads": 1}
    schedule["learning_rate_steps"] = 640
    return ddqn.train(
        "CartPole-v1", out=out, preset="control", **SMALL | QUIET | schedule | changes
    )


@pytest.mark.slow
@pytest.mark.parametrize("engine", [cuda_engine.GraphEngine, Staged])
def test_32_envs_keep_the_schedule_and_a_resumed_graph_run_equals_an_eager_one(
    tmp_path, monkeypatch, engine
):
    train(tmp_path / "eager", steps=640, device="cpu", fast=False)
    pretend_cpu_is_cuda(monkeypatch, engine)
    ddqn.resume(train(tmp_path / "graph", steps=320, device="cuda"), steps=640, progress=False)
    eager, graph = (Checkpoint.read(tmp_path / name).weights(None) for name in ("eager", "graph"))
    assert same(graph, eager)
    last = list(csv.DictReader((tmp_path / "graph" / "progress.csv").read_text().splitlines()))[-1]
    assert (int(last["updates"]), int(last["target_copies"])) == ((640 - 64) // 4, 6)


@pytest.mark.slow
def test_a_cuda_run_resumes_and_evaluates_on_a_machine_without_one(tmp_path, no_gpu):
    with pytest.MonkeyPatch.context() as patch:
        pretend_cpu_is_cuda(patch)
        run = train(tmp_path / "run", steps=128, device="cuda")
    assert ddqn.load(run).settings.device == "cuda"
    assert ddqn.evaluate(run, episodes=2).score_mean >= 8
    with pytest.raises(ddqn.UserError, match="no such CUDA device"):
        ddqn.resume(run, steps=192, device="cuda", progress=False)
    assert ddqn.resume(run, steps=192, progress=False).step == 192


@pytest.mark.slow
def test_running_out_of_memory_keeps_the_checkpoint(tmp_path, monkeypatch):
    class Full(cuda_engine.GraphEngine):
        def run(self, update, count):
            if self.replay.rounds > 4:
                raise torch.OutOfMemoryError
            super().run(update, count)

    with monkeypatch.context() as patch, pytest.raises(ddqn.UserError, match="ran out of memory"):
        pretend_cpu_is_cuda(patch, Full)
        train(tmp_path / "run", steps=256, device="cuda", checkpoint_period=128)
    assert Checkpoint.read(tmp_path / "run").progress.step == 128
    assert ddqn.resume(tmp_path / "run", device="cpu", progress=False).step == 256


@pytest.mark.parametrize(
    ("message", "raised"),
    [
        ("CUDA error: out of memory", ddqn.UserError),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`", ddqn.UserError),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", ddqn.UserError),
        ("CUDA error: misaligned address", RuntimeError),
    ],
)
def test_only_a_lack_of_memory_is_called_one(message, raised):
    with pytest.raises(raised), machine.borrowed_torch():
        raise RuntimeError(message)


def test_cudnn_is_deterministic_in_a_run_and_the_callers_afterwards(monkeypatch):
    cudnn = torch.backends.cudnn
    monkeypatch.setattr(cudnn, "deterministic", False)
    monkeypatch.setattr(cudnn, "benchmark", True)
    with machine.borrowed_torch():
        assert (cudnn.deterministic, cudnn.benchmark) == (True, False)
    assert (cudnn.deterministic, cudnn.benchmark) == (False, True)


def test_asking_for_cuda_without_it_is_refused_before_a_folder_is_made(tmp_path, no_gpu):
    with pytest.raises(ddqn.UserError, match="Use device cpu or auto"):
        train(tmp_path / "run", steps=128, device="cuda")
    assert not any(tmp_path.iterdir())


def test_auto_takes_the_gpu_and_32_envs_for_a_large_network_only(gpu):
    blueprint, nature = make_blueprint(
        resolve("Breakout"), Settings(hidden=(512,), num_envs=0), None
    )
    small = untrained("CartPole-v1", hidden=(256, 256)).network
    assert (machine.device_for("auto", nature), blueprint.settings.num_envs) == ("cuda:0", 32)
    assert (machine.device_for("auto", small), machine.device_for("cpu", nature)) == ("cpu", "cpu")
    assert machine.device_for("cuda", small) == "cuda:0"
    with pytest.raises(ddqn.UserError, match="cuda:1"):
        machine.device_for("cuda:1", nature)


def test_a_card_too_old_for_pytorch_leaves_the_cpu_and_a_line_that_says_why(gpu, tmp_path, capsys):
    gpu.capability = (6, 1)
    train(tmp_path / "run", steps=128, hidden=(512, 512), progress=True)
    assert "capability 6.1; this PyTorch needs 7.5. On cpu" in capsys.readouterr().err
    with pytest.raises(ddqn.UserError, match=r"capability 6\.1"):
        train(tmp_path / "asked", steps=128, device="cuda")


@pytest.mark.parametrize("env", ["CartPole-v1", Mixed])
def test_graphs_follow_refreshed_statistics_and_a_soft_target(recorded, env):
    recipe = {"normalize_observations": True, "normalize_values": True, "target_period": 0}
    rig = Rig(env, rounds=40, **SMALL, **recipe, dueling=True)
    eager, graph = rig.learner(), rig.learner(cuda_engine.GraphEngine)
    for step in range(4, 44, 4):
        assert same(learn(graph, step), learn(eager, step))
    assert graph.normalizer.due_at == 64 and graph.normalizer.value_scale != 1


def test_replay_lives_on_the_gpu_only_if_it_leaves_room(gpu):
    spaces = untrained("CartPole-v1").spaces
    settings = Settings(replay_capacity=1000, num_envs=1)
    assert machine.replay_device(spaces, settings, "cuda:0") == "cuda:0"
    gpu.free = machine.GPU_RESERVE
    assert machine.replay_device(spaces, settings, "cuda:0") == "cpu"


@pytest.mark.slow
def test_the_gpu_benchmark_rehearses_on_the_cpu(monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    assert importlib.import_module("gpu").main(["--device", "cpu", "--no-peers"]) == 0
    table = capsys.readouterr().out
    assert (table.count("| pass |"), table.count("FAIL")) == (4, 0)
    assert "rehearsal" in table
