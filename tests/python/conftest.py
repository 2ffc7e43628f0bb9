"""Runs each test that takes `world` on several ranks, as forked processes under a watchdog."""

import faulthandler
import json
import multiprocessing.connection
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import warnings

import pytest

os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
os.environ.setdefault("SYMMEM_TIMEOUT", "120")

import torch
import torch.distributed as dist
from ranks import World

WATCHDOG_SECONDS = 240


def find_gpu():
    """In another process, since CUDA cannot be used after a fork."""
    info = subprocess.check_output([sys.executable, "-m", "symmem", "info", "--json"])
    return next(row for row in json.loads(info)["backends"] if row["name"] == "cuda")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA device")
    config.addinivalue_line("markers", "ranks(count, backend, devices): how to start `world`")


def pytest_generate_tests(metafunc):
    if "world" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("ranks")
        devices = marker.kwargs.get("devices", "cpu cuda") if marker else "cpu cuda"
        marks = {"cpu": [], "cuda": [pytest.mark.gpu]}
        cases = [pytest.param(device, marks=marks[device]) for device in devices.split()]
        metafunc.parametrize("world", cases, indirect=True)


def pytest_collection_modifyitems(items):
    gpu = find_gpu()
    for item in items:
        if item.get_closest_marker("gpu") and not gpu["available"]:
            item.add_marker(pytest.mark.skip(reason=f"no GPU: {gpu['reason']}"))


@pytest.fixture
def world(request):
    marker = request.node.get_closest_marker("ranks")
    size = marker.args[0] if marker and marker.args else 2
    backend = marker.kwargs.get("backend", "gloo") if marker else "gloo"
    with tempfile.TemporaryDirectory() as folder:
        yield World(size, request.param, backend, folder)


def run_rank(function, arguments, rank, report):
    """Never returns."""
    outcome = None
    try:
        faulthandler.dump_traceback_later(WATCHDOG_SECONDS - 5, file=sys.__stderr__)
        warnings.simplefilter("error", FutureWarning, append=True)
        arguments["world"].enter(rank)
        function(**arguments)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        arguments["world"].leave()
        if dist.is_initialized():
            dist.destroy_process_group()
    except pytest.skip.Exception as skip:
        outcome = ("skip", str(skip))
    except BaseException:
        outcome = ("fail", f"rank {rank}: {traceback.format_exc()}")
    report.send(outcome)
    sys.stdout.flush()
    os._exit(0)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if "world" not in pyfuncitem.funcargs:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    world = arguments["world"]
    ranks = {}
    for rank in range(world.size):
        reader, writer = multiprocessing.Pipe(duplex=False)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # The other threads are pytest's.
            pid = os.fork()
        if pid == 0:
            run_rank(pyfuncitem.obj, arguments, rank, writer)
        writer.close()
        ranks[reader] = rank, pid

    outcomes = []
    waiting = set(ranks)
    deadline = time.monotonic() + WATCHDOG_SECONDS
    while waiting and (left := deadline - time.monotonic()) > 0:
        for reader in multiprocessing.connection.wait(waiting, left):
            waiting.remove(reader)
            try:
                outcome = reader.recv()
            except EOFError:
                rank = ranks[reader][0]
                outcome = None if world.was_killed(rank) else ("fail", f"rank {rank} crashed")
            if outcome is not None:
                outcomes.append(outcome)
                deadline = min(deadline, time.monotonic() + 3)
    for _, pid in ranks.values():
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)

    failures = [text for kind, text in outcomes if kind == "fail"]
    if failures or (waiting and not outcomes):
        pytest.fail("\n".join(failures) or "the ranks hang", pytrace=False)
    if outcomes:
        pytest.skip(outcomes[0][1])
    return True
