"""Runs programs of this folder in an engine's own environment, with the plugins installed.

They come from the wheel that WHEEL names, or else from the build on PYTHONPATH.
"""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import tomllib

HERE = Path(__file__).parent
SOURCE = HERE.parents[1]
WATCHDOG_SECONDS = int(os.environ.get("SYMMEM_TEST_WATCHDOG", "900"))

SETTINGS = {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "CUDA_VISIBLE_DEVICES": "-1",  # vLLM takes an empty one for Ray's, and keeps Triton.
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CPU_CI_ENV": "1",  # Dynamo without Inductor.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_CPU_OMP_THREADS_BIND": "0|1",
}


def install(site, name, version, entry_points):
    """Leaves what pip would of a package whose modules are on the path already."""
    folder = site / f"{name}-{version}.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    with (folder / "entry_points.txt").open("w") as file:
        for group, entries in entry_points.items():
            print(f"[{group}]", *(f"{k} = {v}" for k, v in entries.items()), sep="\n", file=file)


@pytest.fixture
def run(tmp_path):
    """`run(engine, *arguments, **variables)` gives the output of the engine's Python."""
    paths = [tmp_path, HERE / "programs"]
    if wheel := os.environ.get("WHEEL"):
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        subprocess.run([*pip, "--no-index", "--no-deps", "--target", tmp_path, wheel], check=True)
    else:
        project = tomllib.loads((SOURCE / "pyproject.toml").read_text())["project"]
        install(tmp_path, "symmem", "0", project["entry-points"])
        paths.append(os.environ["PYTHONPATH"])
    stand_ins = {"vllm.general_plugins": {"stand_ins": "vllm_stand_ins:install"}}
    install(tmp_path, "stand_ins", "0", stand_ins)

    def run(engine, *arguments, is_killed=False, **variables):
        variables |= {
            f"SYMMEM_{engine.upper()}": "1",
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "VLLM_CACHE_ROOT": str(tmp_path / "cache"),
        }
        log = tmp_path / "log"
        with log.open("w") as file:
            process = subprocess.Popen(
                [SOURCE / ".tools" / engine / "bin" / "python", "-u", *arguments],
                env=os.environ | SETTINGS | variables,
                cwd=tmp_path,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(WATCHDOG_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        output = log.read_text(errors="replace")
        assert process.wait() == (-signal.SIGKILL if is_killed else 0), output[-20_000:]
        return output

    return run
