"""The command on the fake CUDA driver, whose kernels run the real protocols on the CPU."""

import unittest

from command import FAKE_DRIVER, FAKE_GPU, FAKE_NCCL, SYMMEM, CommandTest, json_lines

TWO_GPUS = FAKE_GPU | {"SYMMEM_FAKE_DEVICES": "2"}


@unittest.skipUnless(FAKE_DRIVER, "built without nvcc")
class Gpu(CommandTest):
    def test_info_lists_the_gpus_and_prefers_them(self):
        [info] = json_lines(self.symmem("info", "--json", env=TWO_GPUS))
        self.assert_has(info, default_backend="cuda")
        self.assertEqual([gpu["index"] for gpu in info["gpus"]], [0, 1])
        self.assertIn(info["gpus"][1]["name"], self.symmem("info", env=TWO_GPUS).stdout)

    def test_info_shows_the_links(self):
        env = FAKE_GPU | {
            "SYMMEM_FAKE_DEVICES": "4",
            "SYMMEM_FAKE_LINKS": "pcie",
            "SYMMEM_FAKE_BRIDGED": "1",
        }
        self.assertIn("NVLink to 1; PCIe to 2, 3\n", self.symmem("info", env=env).stdout)
        env["SYMMEM_FAKE_LINKS"] = "no_access"
        [info] = json_lines(self.symmem("info", "--json", env=env))
        self.assertEqual(info["gpus"][2]["links"], 2 * ["no peer access"] + ["same GPU", "NVLink"])

    def test_auto_goes_around_a_broken_link_and_a_named_backend_does_not(self):
        env = FAKE_NCCL | {"SYMMEM_FAKE_DEVICES": "2", "SYMMEM_FAKE_LINKS": "no_access"}
        env["SYMMEM_BACKEND"] = "auto"
        command = ["bench", "all_reduce", "--sizes", "64"]
        self.assertIn("hosts of 1+1, joined by nccl", self.symmem(*command, env=env).stdout)
        result = self.symmem(*command, "--backend", "cuda", env=env, status=1)
        self.assertIn("rank 0 cannot write to the memory of rank 1", result.stderr)

    def test_check_starts_processes_and_replays_graphs(self):
        [report] = json_lines(self.symmem("check", "--json", env=FAKE_GPU))
        self.assert_has(report, backend="cuda", ranks_as="processes", ok=True)
        self.assertIn("all-reduce", [section["name"] for section in report["sections"]])

    def test_ranks_that_share_a_gpu_are_threads_and_say_so(self):
        command = ["bench", "all_reduce", "--sizes", "64"]
        result = self.symmem(*command, "--json", env=FAKE_GPU)
        [line] = json_lines(result)
        self.assert_has(line, ranks_as="threads", shared_gpu=True, calls_per_batch=50, wrong=0)
        self.assertGreater(line["copy_us"], 0)
        self.assertIn("not NVLink", result.stderr)
        self.assertRegex(self.symmem(*command, env=FAKE_GPU).stdout, r"(?s)not NVLink.*copy us")

    def test_ranks_with_a_gpu_each_are_processes(self):
        flags = "--sizes 0,64K --algorithm two_shot --max-blocks 2 --in-place"
        for line in self.bench(*flags.split(), env=TWO_GPUS):
            self.assert_has(line, backend="cuda", ranks_as="processes", shared_gpu=False, wrong=0)
        self.assert_has(line, bytes=65536, algorithm="two_shot")

    def test_ranks_that_each_see_only_their_own_gpu_do_not_count_as_sharing_it(self):
        program = 'SYMMEM_FAKE_FIRST_DEVICE=$SYMMEM_RANK exec "$0" bench barrier --json'
        result = self.symmem("run", "-n", "2", "--", "sh", "-c", program, SYMMEM, env=FAKE_GPU)
        [line] = json_lines(result)
        self.assert_has(line, shared_gpu=False, calls_per_batch=50)

    def test_the_copy_engines_can_be_timed(self):
        for operation in ["all_gather", "reduce_scatter"]:
            with self.subTest(operation):
                flags = ["--sizes", "4K", "--algorithm", "copy_engine"]
                [line] = self.bench(*flags, operation=operation, env=FAKE_GPU)
                self.assert_has(line, algorithm="copy_engine", wrong=0)

    def test_a_late_rank_is_held_back_on_the_device(self):
        flags = ["--sizes", "16K", "--late", "100ms"]
        [line] = self.bench(*flags, operation="all_reduce_rms_norm", env=FAKE_GPU)
        self.assert_has(line, backend="cuda", calls_per_batch=1, wrong=0)
        self.assertGreaterEqual(line["late_us"], 100_000)
        self.assertLess(line["time_us"], 100_000)

    def test_a_failing_driver_call_is_named(self):
        env = FAKE_GPU | {"SYMMEM_FAKE_FAIL": "cuGraphInstantiate"}
        result = self.symmem("bench", "barrier", env=env, status=1)
        self.assertIn("cuGraphInstantiate", result.stderr)
