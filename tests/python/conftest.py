"""Runs each test that takes `world` on several ranks."""

import json
import os
import subprocess
import sys
import tempfile

import pytest

os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
os.environ.setdefault("SYMMEM_TIMEOUT", "120")

pytest.register_assert_rewrite("ranks")

from ranks import World  # noqa: E402
from workers import Workers  # noqa: E402

KEPT = Workers()


def find_gpu():
    """In another process, since CUDA cannot be used after a fork."""
    info = subprocess.check_output([sys.executable, "-m", "symmem", "info", "--json"])
    return next(row for row in json.loads(info)["backends"] if row["name"] == "cuda")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA device")
    config.addinivalue_line("markers", "ranks(count, backend, devices): how to start `world`")
    config.addinivalue_line("markers", "fresh: changes its processes for good")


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


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if "world" not in pyfuncitem.funcargs:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    workers = Workers() if pyfuncitem.get_closest_marker("fresh") else KEPT
    try:
        workers.run(pyfuncitem.obj, arguments)
    finally:
        if workers is not KEPT:
            workers.stop()
    return True


def pytest_sessionfinish():
    KEPT.stop()
