"""Workers on a Ray cluster. Each is an actor that holds a `Node`; no file system is shared."""

import pickle
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from importlib.metadata import version
from typing import Any

from ddqn.display import ProgressReporter
from ddqn.engines.machine import MOST_THREADS
from ddqn.errors import UserError
from ddqn.launch import connection, local, mirror
from ddqn.launch.child import News
from ddqn.launch.dispatch import Pool
from ddqn.launch.jobs import Job
from ddqn.launch.node import Node, Stamp
from ddqn.launch.worker import POLL_SECONDS, WorkerLost
from ddqn.storage import layout

# Beyond the cluster's present room. They wait, which makes an autoscaler add nodes.
SPARE_WORKERS = 16
NODE_LOSSES = 20  # that one run may outlive; nodes come and go through no fault of the run
START_TRIES = 3
SECONDS_TO_TIDY = 10


@contextmanager
def pool(
    jobs: Sequence[Job], workers: int | None, address: str, reporter: ProgressReporter
) -> Iterator[Pool]:
    modules = mirror.own_modules(_module_names(jobs))
    with connection.joined(address):
        import ray  # only now: it reads its settings as it is imported

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        needs: dict[str, float] = {"memory": max(job.needs.memory for job in jobs)}
        cores_a_gpu = [node.get("CPU", 0) / node["GPU"] for node in nodes if node.get("GPU")]
        must_have_gpu, spare_cores = jobs[0].settings.device.startswith("cuda"), 1
        if must_have_gpu or (cores_a_gpu and any(job.needs.prefers_gpu for job in jobs)):
            needs["GPU"] = 1 / local.RUNS_A_GPU
            if all(job.needs.prefers_gpu for job in jobs):  # the cores beside it step their envs
                share = int(min(cores_a_gpu, default=0)) // local.RUNS_A_GPU
                spare_cores = min(max(share, 1), MOST_THREADS)
        needs["CPU"] = threads = max(job.settings.threads or spare_cores for job in jobs)
        room = sum(int(min(node.get(k, 0) // need for k, need in needs.items())) for node in nodes)
        if not room:
            wanted = ", ".join(f"{name} {need:,}" for name, need in needs.items())
            reporter.say(f"No node has what a run needs ({wanted}). Waiting for one that does.")
        actor = ray.remote(Node).options(
            num_cpus=threads, num_gpus=needs.get("GPU", 0), memory=needs.get("memory")
        )
        environment = {} if "GPU" in needs else {"CUDA_VISIBLE_DEVICES": ""}
        create = partial(actor.remote, uuid.uuid4().hex, environment)
        shared = ray.put(modules)
        size = workers or room + SPARE_WORKERS
        yield Pool(size, lambda _: RayWorker(create, shared), " on Ray", spare_cores)


def _module_names(jobs: Sequence[Job]) -> Iterator[str]:
    """The modules that define the envs, the network and the objective."""
    for env, registration, *others in map(pickle.loads, {job.code for job in jobs}):
        for maker in (env, getattr(registration, "entry_point", None), *others):
            if isinstance(maker, str):
                yield maker.rpartition(":")[0]
            else:
                yield getattr(getattr(maker, "func", maker), "__module__", None) or ""


class RayWorker:
    def __init__(self, create: Any, modules: Any) -> None:
        import ray

        self._ray, self._create, self._modules = ray, create, modules
        self._failed_starts, self._is_placed = 0, False
        self._ask_for_place()

    def is_ready(self) -> bool:
        if self._is_placed:
            return True
        try:
            theirs = self._ray.get(self._preparing, timeout=POLL_SECONDS)
        except self._ray.exceptions.GetTimeoutError:
            return False
        except self._ray.exceptions.RayError as error:
            self._failed_starts += 1
            if self._failed_starts == START_TRIES:
                raise UserError(
                    f"No worker starts on the cluster. Is ddqn installed on every node? {error}"
                ) from error
            self._ask_for_place()
            return False
        self._is_placed = True
        if theirs != (ours := version("ddqn")):
            raise UserError(f"A node has ddqn {theirs}, and this is {ours}. Install the same.")
        return True

    def start(self, job: Job) -> None:
        self._folder = job.folder
        self._call("clear")
        names = (
            path.relative_to(job.folder).as_posix() for path in layout.files_of_run(job.folder)
        )
        self._mirrored: Mapping[str, Stamp] = {
            name: self._call("receive", name, (job.folder / name).read_bytes()) for name in names
        }
        self._call("start", job)

    def poll(self) -> News:
        news, files = self._call("poll")
        if files is not None:
            mirror.bring_back(self._folder, files, self._mirrored, partial(self._call, "send"))
            self._mirrored = files
        return news

    def stop(self) -> None:
        self._call("stop")

    def close(self) -> None:
        if self._is_placed:
            with suppress(self._ray.exceptions.RayError):
                self._ray.get(self._node.close.remote(), timeout=SECONDS_TO_TIDY)
        self._ray.kill(self._node)

    def _ask_for_place(self) -> None:
        self._node = self._create()
        self._preparing = self._node.prepare.remote(self._modules)

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            return self._ray.get(getattr(self._node, method).remote(*arguments))
        except self._ray.exceptions.RayTaskError as error:  # raised there: the node is alive
            cause = error.cause
            raise (cause if isinstance(cause, WorkerLost) else WorkerLost(repr(cause))) from None
        except self._ray.exceptions.RayError as error:
            raise WorkerLost(f"Its node was lost ({type(error).__name__})", NODE_LOSSES) from error
