"""The command across hosts: real ones over MPI, and teams of one machine over MPI and a fake NCCL.

With TEST_LONG=1 the conformance suite runs on more layouts.
"""

import json
import os
import shutil
import signal
import sys
import tempfile
import time
import unittest
from pathlib import Path

from command import FAKE_DRIVER, FAKE_NCCL, SOURCE, SYMMEM, CommandTest, finish, needs, started

sys.path.append(str(SOURCE / "bench"))
from namespaces import network_of, why_unavailable

LAYOUTS = [[0, 1, 2, 0]]
if os.environ.get("TEST_LONG"):
    LAYOUTS += [[0, 0, 1, 1], [0, 1, 0, 1], [0, 1, 0, 0], [0, 1, 2, 0, 1, 2]]
NO_NAMESPACES = why_unavailable()
# Each size takes a tenth of a second or more.
ENDLESS_BENCH = [
    "bench",
    "all_reduce",
    "--json",
    "--timeout",
    "2s",
    "--sizes",
    ",".join(["1M"] * 999),
]


@needs("mpirun.openmpi")
@unittest.skipIf(NO_NAMESPACES, NO_NAMESPACES)
class RealHosts(CommandTest):
    def test_the_suite_passes(self):
        for layout in LAYOUTS:
            with self.subTest(layout), network_of(max(layout) + 1) as network:
                result = self.call(*network.mpirun(layout), SYMMEM, "check", "--json")
                self.assert_has(json.loads(result.stdout), ok=True, hosts=layout, engine="mpi")

    def test_a_long_send_arrives_though_its_socket_was_full(self):
        bench = [SYMMEM, "bench", "all_reduce", "--json", "--timeout", "5s", "--sizes", "2M,3M"]
        with network_of(3) as network:
            launch = [*network.mpirun([0, 1, 2, 0]), "--mca", "btl_tcp_sndbuf", "4096"]
            result = self.call(*launch, *bench)
        self.assertEqual([json.loads(line)["wrong"] for line in result.stdout.splitlines()], [0, 0])

    def test_info_shows_the_hosts(self):
        with network_of(2) as network:
            result = self.call(*network.mpirun([1, 0, 1]), SYMMEM, "info", "--json")
        first, second = (host.address for host in network.hosts)
        expected = [{"name": second, "ranks": [0, 2]}, {"name": first, "ranks": [1]}]
        self.assertEqual(json.loads(result.stdout)["hosts"], expected)

    def test_a_link_that_goes_down_gives_an_error_that_names_the_host(self):
        with (
            network_of(2) as network,
            started(*network.mpirun([0, 0, 1, 1]), SYMMEM, *ENDLESS_BENCH) as job,
        ):
            self.assert_has(json.loads(job.stdout.readline()), hosts=2, wrong=0)
            # Only between the hosts, so that both can still tell the launcher.
            network.hosts[1].run(f"ip route add blackhole {network.hosts[0].address}")
            result = finish(job)
        self.assertNotEqual(result.returncode, 0)
        self.assertRegex(result.stderr, r"host \d \(10\.77\.0\.\d: ranks \d, \d\) did not answer")


class Teams(CommandTest):
    @needs("mpirun.openmpi")
    def test_teams_that_disagree_are_told_how(self):
        size = "$((8 + OMPI_COMM_WORLD_RANK % 2 * 8))"
        program = f'exec "$0" bench all_reduce --buffers ordinary --sizes {size}'
        launch = ["mpirun.openmpi", "--mca", "btl", "self,vader", "-n", "4", "sh", "-c", program]
        result = self.call(*launch, SYMMEM, env={"SYMMEM_TEAMS": "0,1"}, status=1)
        self.assertIn("the count: rank 0 has 2, but rank 1 has 4", result.stderr)
        self.assertIn("Rank 1 is on host 1", result.stderr)

    @needs("mpirun.mpich")
    def test_mpich_is_an_engine_too(self):
        command = ["mpirun.mpich", "-n", "2", SYMMEM, "bench", "all_reduce", "--json", "--sizes=3M"]
        result = self.call(*command, env={"SYMMEM_TEAMS": "0,1", "UCX_TLS": "sm,self"})
        self.assert_has(json.loads(result.stdout), hosts=2, engine="mpi", wrong=0)

    @needs("mpirun.openmpi", "mpirun.mpich")
    def test_a_second_mpi_is_not_loaded(self):
        command = ["mpirun.openmpi", "-n", "2", "-x", "LD_PRELOAD=libmpich.so.12", SYMMEM, "check"]
        result = self.call(*command, env={"SYMMEM_TEAMS": "0,1"}, status=1)
        self.assertRegex(result.stderr, r"has loaded an MPI, \S*libmpich.*needs libmpi.so.40")

    def test_a_missing_engine_is_named(self):
        result = self.symmem("check", env={"SYMMEM_TEAMS": "0,1"}, status=1)
        self.assertIn("no engine to carry host memory", result.stderr)

    def test_a_malformed_list_is_refused(self):
        result = self.symmem("check", env={"SYMMEM_TEAMS": "0,x"}, status=2)
        self.assertIn("SYMMEM_TEAMS", result.stderr)


@unittest.skipUnless(FAKE_DRIVER, "built without nvcc, and so without the fake NCCL")
class FakeNccl(CommandTest):
    def test_the_suite_passes_though_the_tuning_table_vanishes_once_the_group_has_formed(self):
        for layout in LAYOUTS:
            with self.subTest(layout), tempfile.TemporaryDirectory() as folder:
                table = Path(shutil.copy(SOURCE / "tests/api/tuning-v1.txt", folder))
                teams = {"SYMMEM_TEAMS": ",".join(map(str, layout)), "SYMMEM_TUNING": str(table)}
                with started(SYMMEM, "check", "-n", str(len(layout)), env=FAKE_NCCL | teams) as job:
                    heading = job.stdout.readline()
                    table.unlink()
                    result = finish(job)
                sizes = "+".join(str(layout.count(host)) for host in range(max(layout) + 1))
                self.assertIn(f"hosts of {sizes}, joined by nccl", heading)
                self.assertEqual(result.returncode, 0, result)

    def test_a_failing_call_gives_an_error(self):
        for call in ("ncclGetUniqueId", "ncclCommInitRankConfig", "ncclRecv:3", "ncclGroupEnd:3"):
            with self.subTest(call):
                env = FAKE_NCCL | {"SYMMEM_TEAMS": "0,1", "SYMMEM_FAKE_FAIL": call}
                result = self.symmem("check", "--timeout", "2s", env=env, status=1)
                self.assertIn("internal error", result.stderr)

    def test_a_host_that_hangs_is_named_within_the_deadline(self):
        with started(SYMMEM, *ENDLESS_BENCH, env=FAKE_NCCL | {"SYMMEM_TEAMS": "0,1"}) as job:
            self.assert_has(json.loads(job.stdout.readline()), engine="nccl", wrong=0)
            time.sleep(0.02)
            rank = int(Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()[1])
            os.kill(rank, signal.SIGSTOP)
            complaint = next(line for line in job.stderr if "on rank" in line)
            os.kill(rank, signal.SIGKILL)
            self.assertNotEqual(finish(job).returncode, 0)
        # The command's own barriers, between batches, do not cross hosts.
        self.assertRegex(complaint, r"rank 1\)? did not (answer|arrive) within 2 s")
