"""Runs the command as a user would. CTest says in the environment where it was built."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import time
import unittest
from pathlib import Path

SYMMEM = os.environ["TEST_COMMAND"]
FAULTY_SYMMEM = os.environ["TEST_FAULTY_COMMAND"]
# Empty in a build without nvcc.
FAKE_DRIVER = os.environ.get("TEST_FAKE_DRIVER_FOLDER", "")
FAKE_GPU = {
    "LD_LIBRARY_PATH": FAKE_DRIVER,
    "SYMMEM_FAKE_DEVICES": "1",
    "SYMMEM_BACKEND": "",
}
FAKE_NCCL = FAKE_GPU | {
    "LD_LIBRARY_PATH": f"{FAKE_DRIVER}:{os.environ.get('TEST_FAKE_NCCL_FOLDER')}",
    "SYMMEM_BACKEND": "cuda",
    "NCCL_MULTI_RANK_GPU_ENABLE": "1",
}
SOURCE = Path(__file__).resolve().parents[2]
WATCHDOG_SECONDS = 120

SETTINGS = ("SYMMEM_", "TORCH_SYMMMEM", "RANK", "WORLD_SIZE", "OMPI_", "PMI_", "SLURM_")
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith(SETTINGS)}
ENVIRONMENT |= {
    "SYMMEM_BACKEND": "host",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "HYDRA_IFACE": "lo",
}


def needs(*programs):
    missing = [program for program in programs if shutil.which(program) is None]
    return unittest.skipIf(missing, f"not installed: {', '.join(missing)}")


@contextlib.contextmanager
def started(*command, env=None, **options):
    """The process, in a session of its own, which is killed afterwards."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        command, env=ENVIRONMENT | (env or {}), text=True, start_new_session=True, **pipes | options
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def finish(process, typed=None):
    stdout, stderr = process.communicate(typed, timeout=WATCHDOG_SECONDS)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def json_lines(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


class CommandTest(unittest.TestCase):
    def call(self, *command, status=0, typed=None, **options):
        with started(*command, **options) as process:
            result = finish(process, typed)
        self.assertEqual(result.returncode, status, result)
        return result

    def symmem(self, *arguments, **options):
        return self.call(SYMMEM, *arguments, **options)

    def bench(self, *flags, operation="all_reduce", **options):
        return json_lines(self.symmem("bench", operation, "--json", *flags, **options))

    def assert_ended(self, pids):
        deadline = time.monotonic() + 10
        while any(map(is_running, pids)) and time.monotonic() < deadline:
            time.sleep(0.01)
        self.assertEqual([pid for pid in pids if is_running(pid)], [])

    def assert_has(self, record, **expected):
        self.assertEqual({key: record[key] for key in expected}, expected)
