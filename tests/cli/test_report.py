"""`symmem report` on the CPU and on fakes that break as machines do."""

import os
import resource
import signal
import socket
import tempfile
import time
import unittest
from pathlib import Path

from command import (
    FAKE_DRIVER,
    FAKE_NCCL,
    FAULTY_SYMMEM,
    SYMMEM,
    CommandTest,
    finish,
    json_lines,
    started,
)

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


class ReportTest(CommandTest):
    def setUp(self):
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.folder = Path(scratch.name)
        self.file = self.folder / "report.md"

    def report(self, *flags, command=SYMMEM, status=0, env=NO_GPU):
        """The file, and its verdict, which must also be printed and agree with the status."""
        result = self.call(command, "report", "-o", self.file, *flags, status=status, env=env)
        text = self.file.read_text()
        self.assertEqual(text.partition("## Verdict\n\n")[2], result.stdout)
        self.assertRegex(text.splitlines()[-1], r"^\*\*FAILED" if status else r"^\*\*PASSED")
        return text, result.stdout


class OnTheCpu(ReportTest):
    def test_wrong_results_fail_their_parts(self):
        text, verdict = self.report("--quick", command=FAULTY_SYMMEM, status=1)
        self.assertRegex(verdict, r"- The self-test on host: wrong on rank \d")
        self.assertRegex(verdict, r"- The sweep: rank \d got 1 wrong")
        self.assertRegex(text, r"\| all-reduce \| \d+ \| [1-9]")

    def test_it_outlives_parts_that_crash_or_hang(self):
        for fault, words in [("crash", "killed by signal 9"), ("hang", "was stopped after")]:
            with self.subTest(fault):
                limit = "2s" if fault == "hang" else "100s"
                env = NO_GPU | {"TEST_FAULT": fault}
                _, verdict = self.report(
                    "--quick", "--time-limit", limit, command=FAULTY_SYMMEM, status=1, env=env
                )
                self.assertRegex(verdict, rf"- The self-test on host: .*{words}")
                self.assertRegex(verdict, rf"- The sweep: .*{words}")

    def test_error_texts_lose_their_names_and_paths(self):
        host = socket.gethostname()
        table = f"/home/Jo Doe/tables/t.txt {host}.example.org jdoe7 192.0.2.7:4000 kept"
        env = NO_GPU | {"SYMMEM_TUNING": table, "HOME": "/home/Jo Doe", "USER": "JDoe"}
        text, verdict = self.report("--quick", status=1, env=env)
        self.assertIn("PATH NAME NAME ADDRESS kept", verdict)
        self.assertNotRegex(text.lower(), r"doe|/home|example|192\.0")

    def test_the_old_file_stays_if_the_command_is_ended_or_cannot_write(self):
        self.file.write_text("old")
        command = ["report", "--quick", "-o", self.file]
        with started(FAULTY_SYMMEM, *command, env=NO_GPU | {"TEST_FAULT": "hang"}) as process:
            while "self-test" not in process.stderr.readline():
                self.assertIsNone(process.poll())
            children = Path(f"/proc/{process.pid}/task/{process.pid}/children")
            while not children.read_text():
                time.sleep(0.01)
            parts = children.read_text().split()
            process.terminate()
            self.assertEqual(finish(process).returncode, -signal.SIGTERM)
            self.assert_ended(parts)

        def allow_small_files():
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))

        result = self.symmem(*command, status=1, env=NO_GPU, preexec_fn=allow_small_files)
        self.assertIn("## Verdict", result.stdout)
        self.assertEqual([(p, p.read_text()) for p in self.folder.iterdir()], [(self.file, "old")])

    def test_misuse_is_refused_before_any_work(self):
        os.mkfifo(self.folder / "pipe")
        for name in ["missing/report.md", ".", "pipe"]:
            result = self.symmem("report", "-o", self.folder / name, status=2)
            self.assertRegex(result.stderr, r"^symmem: cannot write .* with -o\n$")
        result = self.symmem("run", "-n", "2", "--", SYMMEM, "report", "-o", self.file, status=2)
        self.assertIn("starts its own ranks", result.stderr)
        self.assertFalse(self.file.exists())


@unittest.skipUnless(FAKE_DRIVER, "built without nvcc")
class OnFakeGpus(ReportTest):
    def report_on(self, gpus=2, status=0, libraries="", **fake):
        env = FAKE_NCCL | {"SYMMEM_BACKEND": "host", "SYMMEM_FAKE_DEVICES": str(gpus)}
        env |= {f"SYMMEM_FAKE_{name.upper()}": str(value) for name, value in fake.items()}
        env["LD_LIBRARY_PATH"] += libraries
        return self.report("--quick", status=status, env=env)

    def test_a_machine_on_a_fabric_has_no_limits(self):
        nvshmem = ":" + os.environ["TEST_FAKE_NVSHMEM_FOLDER"]
        text, verdict = self.report_on(libraries=nvshmem, multicast=1, fabric=1)
        self.assertRegex(verdict, r"^Limits:\n\n- This is the quick form[^\n]*\n\n\*\*PASSED")
        for words in ["| 0 | same GPU | NVLink |", "span machines: yes", "Multicast: yes"]:
            self.assertIn(words, text)
        for backend in ["host", "cuda", "nccl", "nvshmem"]:
            self.assertRegex(text, rf"self-test on {backend}: all \d+ cases are right")
        self.assertRegex(text, r"\| all_reduce \| 16 KiB .* \d+% \| [\d.]+ \| [\d.]+ \| 0 \|")

    def test_a_driver_that_does_not_start_is_a_fault_and_an_old_one_a_limit(self):
        _, verdict = self.report_on(status=1, fail="cuInit")
        self.assertIn("Faults:\n\n- The GPUs' driver: the CUDA driver does not start", verdict)
        _, verdict = self.report_on(driver_version=11000)
        self.assertIn("- No GPU was tested: the CUDA driver is 11.0, too old", verdict)

    def test_each_operation_of_nccl_is_called_rightly(self):
        operations = "all_gather,reduce_scatter,broadcast,reduce,all_to_all,send_receive"
        command = [
            Path(SYMMEM).with_name("bench_nccl"),
            "--sizes",
            "64",
            "--operations",
            operations,
        ]
        lines = json_lines(self.call(*command, env=FAKE_NCCL))
        self.assertEqual(
            {x["op"]: x["wrong"] for x in lines}, dict.fromkeys(operations.split(","), 0)
        )

    def test_bridged_pairs_without_atomics_or_free_slots_pass_with_limits(self):
        fake = {"links": "pcie", "bridged": 1, "multicast": 1, "multicast_slots": 0}
        text, verdict = self.report_on(3, nccl_version=2708, **fake)
        self.assertIn("NCCL's own sweep: not run, as the nccl backend is unavailable", text)
        self.assertIn("| 1 | NVLink | same GPU | PCIe |", text)
        self.assertIn("span machines: no", text)
        self.assertRegex(verdict, r"- 4 of 6 links are PCIe.*\n- There is no multicast")

    def test_no_peer_access_is_a_limit_and_the_way_around_is_tested(self):
        text, verdict = self.report_on(links="no_access")
        self.assertRegex(verdict, r"- The backend auto must go through NCCL.*no peer access")
        self.assertRegex(text, r"(?s)self-test on auto: all \d+ cases.*joined by nccl")

    def test_lost_writes_and_wrong_sums_of_nccl_are_faults(self):
        text, verdict = self.report_on(status=1, links="lost_writes", bad_gpu=1, nccl_wrong=1)
        self.assertIn("| 0 | same GPU | LOSES WRITES |", text)
        self.assertIn("- The write test: rank 0 cannot write to the memory of rank 1", verdict)
        self.assertRegex(verdict, r"- NCCL's own sweep: .*wrong.*\n\n\*\*FAILED\*\*: 2 parts")
