"""Every cluster here is started by `private_cluster`, with its own folder and token."""

import ipaddress
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import psutil
import pytest
import study_rig as rig
from private_cluster import PRIVATE

from ddqn import UserError, study
from ddqn.launch.mirror import bring_back
from ddqn.storage import layout

needs_ray = pytest.mark.skipif(not find_spec("ray"), reason="needs the ray extra")

# `ray start` adds no node to a cluster on loopback, so Ray's own test cluster does. Its head would
# send a usage report even with those off, so it is given ours.
TWO_NODES = (
    f"import sys; sys.path.append({str(Path(__file__).parent)!r})"
    + """
from private_cluster import private_cluster
answers, sys.stdout = sys.stdout, sys.stderr  # Ray prints there too, as when a node dies
quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
with private_cluster(num_cpus=1, _system_config=quick) as context:
    import ray.cluster_utils
    cluster = ray.cluster_utils.Cluster()
    cluster.head_node = ray._private.worker.global_worker.node
    second = cluster.add_node(num_cpus=1)
    print(context.address_info["gcs_address"], file=answers, flush=True)
    input()
    cluster.remove_node(second, allow_graceful=False)
    print("killed", file=answers, flush=True)
    sys.stdin.read()
"""
)


@pytest.fixture
def environment():
    # Not under tmp_path: the path of a Unix socket has to be short.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        inherited = {name: value for name, value in os.environ.items() if "RAY_" not in name}
        own = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
        yield inherited | own | {"RAY_TMPDIR": folder, "TMPDIR": folder}


def family(*processes):
    roots = [psutil.Process(process.pid) for process in processes]
    return [member for root in roots for member in (root, *root.children(recursive=True))]


def assert_private(members):
    pids = {member.pid for member in members}
    sockets = [each for each in psutil.net_connections() if each.pid in pids]
    assert any(each.status == psutil.CONN_LISTEN for each in sockets)
    for each in sockets:
        assert ipaddress.ip_address(each.laddr.ip.removeprefix("::ffff:")).is_loopback, each
    # It is the API server that reports usage and asks for cloud metadata.
    commands = [
        " ".join(m.as_dict(["cmdline"])["cmdline"] or []) for m in members if m.is_running()
    ]
    assert not [command for command in commands if "dashboard.py" in command]


def test_only_what_is_new_comes_back_whole_and_only_old_blocks_are_deleted(tmp_path, monkeypatch):
    state, kept, old, new = layout.STATE, *(layout.replay_block(n, n + 1) for n in range(3))
    here = {state: 1, kept: 1, old: 1}
    bring_back(tmp_path, here, {}, lambda name: b"first")
    (tmp_path / "notes.txt").write_text("mine")
    here["notes.txt"], there = 1, {"result.json": 1, state: 2, kept: 1, new: 1}
    with pytest.raises(ConnectionError):
        bring_back(tmp_path, there, here, mock.Mock(side_effect=[b"second", ConnectionError]))
    bring_back(tmp_path, {}, here, None)  # the node's folder was wiped
    assert {path.read_bytes() for path in tmp_path.rglob("*.*")} == {b"first", b"mine"}
    landed, replace = [], Path.replace

    def watched(partial, path):
        assert (tmp_path / old).exists()  # the state that is here still lists it
        landed.append(path.relative_to(tmp_path).as_posix())
        replace(partial, path)

    monkeypatch.setattr(Path, "replace", watched)
    bring_back(tmp_path, there, here, lambda name: b"second")
    assert landed == [new, state, "result.json"]
    assert not (tmp_path / old).exists()
    assert (tmp_path / "notes.txt").read_text() == "mine"
    with pytest.raises(UserError, match="outside"):
        bring_back(tmp_path / "run", {"../beside": 1}, {}, None)


@needs_ray
def test_an_address_without_a_cluster_is_refused_before_any_folder(tmp_path):
    with socket.socket() as reserved:  # ours, and not listening
        reserved.bind(("127.0.0.1", 0))
        for address in (f"127.0.0.1:{reserved.getsockname()[1]}", "locl"):
            with pytest.raises(UserError, match="No Ray cluster answers"):
                study("CartPole-v1", out=tmp_path / "s", ray=address)
    assert not (tmp_path / "s").exists()


@needs_ray
@pytest.mark.slow
def test_a_run_is_saved_at_sigterm_outlives_its_node_and_equals_a_local_one(
    tmp_path, environment, monkeypatch
):
    home, out = rig.furnish(tmp_path), tmp_path / "s"
    (home / "slow").write_text("600")
    elsewhere = {"cwd": environment["TMPDIR"], "stdin": subprocess.PIPE, "stderr": None}
    with rig.started("-c", TWO_NODES, env=environment, **elsewhere) as cluster:
        address = cluster.stdout.readline().strip()
        assert address.startswith("127.")
        words = ("--out", "s", "--seeds", "1", "--ray", address)
        rarely = ("--algorithm", "dqn", "--checkpoint-period", "1M")
        with rig.studying(home, *words, *rarely, env=environment | PRIVATE) as process:
            rig.wait_until((home / "users.txt").exists, cluster, process)
            process.terminate()
            assert rig.ended(process)[0] == 143
        (step,) = rig.saved_steps(out)
        assert 200 <= step < rig.SMALL["steps"]
        shutil.rmtree(out)
        (home / "users.txt").unlink()

        with rig.studying(home, *words, env=environment | PRIVATE) as process:
            rig.wait_until(lambda: rig.under_way(out, runs=2), cluster, process)
            assert_private(members := family(cluster, process))
            timed = {log: log.read_text().splitlines()[:5] for log in out.rglob("progress.csv")}
            print(file=cluster.stdin, flush=True)
            assert cluster.stdout.readline() == "killed\n"
            rig.wait_until(lambda: any(rig.is_gone(pid) for pid, _ in rig.users(home)))
            (home / "slow").unlink()
            status, _, err = rig.ended(process)
    rig.wait_until(lambda: all(rig.is_gone(member.pid) for member in members))
    assert status == 0, err
    assert "Its node was lost" in err
    assert not [file for _, file in rig.users(home) if Path(file).is_relative_to(home)]
    for algorithm in ("dqn", "double"):
        run = out / "runs" / "my_env-Paced-v0" / f"algorithm={algorithm}" / "seed_0"
        # A run that had started over would have other times in these rows.
        assert (run / "progress.csv").read_text().splitlines()[:5] == timed[run / "progress.csv"]
        assert rig.learned(run) == rig.trained_alone(home, algorithm, 0, monkeypatch)
