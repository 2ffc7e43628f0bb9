"""`symmem bench`: what it reports, not how fast that is."""

import os
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from command import FAULTY_SYMMEM, SOURCE, SYMMEM, CommandTest, finish, json_lines, started

# By operation on three ranks: the bytes that a request for 1000 becomes, and the bus factor.
COLLECTIVES = {
    "all_gather": (996, 2 / 3),
    "reduce_scatter": (996, 2 / 3),
    "broadcast": (1000, 1),
    "reduce": (1000, 1),
    "gather": (996, 2 / 3),
    "scatter": (996, 2 / 3),
    "all_to_all": (996, 2 / 3),
    "send_receive": (1000, 1),
}
ENDLESS = [SYMMEM, "bench", "all_reduce", "--json", "--sizes", ",".join(["8"] * 1000)]


def children_of(pid):
    children = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            parent = int(stat.read_text().rpartition(")")[2].split()[1])
        except (FileNotFoundError, ProcessLookupError):
            continue
        if parent == pid:
            children.append(int(stat.parent.name))
    return children


class Bench(CommandTest):
    def benches(self, commands):
        """Several at a time, since a benchmark takes as long however little CPU it gets."""
        with ThreadPoolExecutor(4) as pool:
            results = pool.map(lambda words: self.bench(*words[1:], operation=words[0]), commands)
            return zip(commands, list(results), strict=True)

    def test_json_has_a_line_per_size_with_the_bandwidths_of_nccl_tests(self):
        lines = self.bench("-n", "3", "--sizes", "0,8,300K")
        self.assertEqual([line["bytes"] for line in lines], [0, 8, 307200])
        for line in lines:
            self.assert_has(
                line, op="all_reduce", backend="host", ranks=3, dtype="float32", wrong=0
            )
            self.assertIn(line["algorithm"], ["packet", "one_shot", "two_shot", "staged"])
            self.assertAlmostEqual(line["algbw_gbps"], line["bytes"] / line["time_us"] / 1e3)
            self.assertAlmostEqual(line["busbw_gbps"], line["algbw_gbps"] * 4 / 3)

    def test_every_collective_is_sized_and_rated_as_in_nccl_tests(self):
        commands = [
            [operation, "-n", "3", "--sizes", "1000,600K", *flags]
            for operation in COLLECTIVES
            for flags in [[], ["--in-place"]]
        ]
        for (operation, *flags), lines in self.benches(commands):
            size, factor = COLLECTIVES[operation]
            with self.subTest(operation=operation, flags=flags):
                self.assertEqual([line["bytes"] for line in lines], [size, 614400])
                for line in lines:
                    self.assert_has(line, op=operation, wrong=0)
                    self.assertAlmostEqual(line["busbw_gbps"], line["algbw_gbps"] * factor)

    def test_the_algorithm_that_ran_is_reported_where_the_host_lacks_the_one_asked_for(self):
        for asked in ["multicast", "copy_engine"]:
            with self.subTest(asked):
                [line] = self.bench("--sizes", "1M", "--algorithm", asked, operation="all_gather")
                self.assert_has(line, algorithm="one_shot", wrong=0)

    def test_an_algorithm_that_the_operation_lacks_is_misuse(self):
        result = self.symmem("bench", "gather", "--algorithm", "two_shot", status=2)
        self.assertIn("two_shot cannot do this operation", result.stderr)

    def test_the_table_has_a_row_per_size(self):
        table = self.symmem("bench", "all_reduce", "--threads", "--sizes", "8,16K").stdout
        self.assertIn("all_reduce, 2 ranks as threads on host: float32 sum", table)
        rows = re.findall(r"^ *(\d+ \w+) +\w+(?: +[\d.]+){3} +0$", table, re.MULTILINE)
        self.assertEqual(rows, ["8 B", "16 KiB"], table)

    def test_a_sweep_is_rounded_to_elements_and_stops_at_its_end(self):
        lines = self.bench("-n", "1", "-b", "1", "-e", "100", "-f", "3")
        self.assertEqual([line["bytes"] for line in lines], [4, 8, 24, 80])

    def test_each_algorithm_can_be_forced(self):
        for algorithm in ["packet", "one_shot", "two_shot", "staged"]:
            with self.subTest(algorithm):
                [line] = self.bench("--sizes", "1K", "--algorithm", algorithm)
                self.assert_has(line, algorithm=algorithm, wrong=0)

    def test_ordinary_buffers_in_place_with_another_type_and_operator(self):
        flags = "--sizes 300001 --buffers ordinary --in-place --dtype int8 --op max"
        [line] = self.bench(*flags.split())
        self.assert_has(line, algorithm="staged", in_place=True, reduce_op="max", wrong=0)

    def test_every_type_is_taken_and_checked(self):
        table = (SOURCE / "include/symmem/types.hpp").read_text()
        names = re.findall(r'kDL\w+,[\s\\]*"(\w+)', table)
        self.assertLessEqual({"bool", "complex128", "float8_e5m2"}, set(names))
        commands = [["all_reduce", "--sizes", "4K", "--dtype", name] for name in names]
        for (*_, name), [line] in self.benches(commands):
            self.assert_has(line, dtype=name, bytes=4096, wrong=0)

    def test_an_operator_that_the_type_lacks_is_misuse(self):
        result = self.symmem("bench", "all_reduce", "-d", "complex64", "-o", "max", status=2)
        self.assertIn("max is not defined for complex64", result.stderr)

    def test_an_operation_without_data_is_timed_once(self):
        [line] = self.bench(operation="barrier")
        self.assert_has(line, op="barrier", bytes=0, busbw_gbps=0)

    def test_the_norm_takes_whole_tokens_of_each_type(self):
        commands = [
            f"all_reduce_rms_norm -n 3 --hidden 1001 --sizes 8,64K {flags}".split()
            for flags in ["-d fp32", "-d fp16 --in-place", "-d bf16 --buffers ordinary"]
        ]
        for words, lines in self.benches(commands):
            token = 4004 if "fp32" in words else 2002
            self.assertEqual([line["tokens"] for line in lines], [1, 65536 // token])
            for line in lines:
                self.assert_has(line, hidden=1001, bytes=line["tokens"] * token, wrong=0)

    def test_a_wrong_element_in_the_norm_s_last_row_is_counted(self):
        command = [FAULTY_SYMMEM, "bench", "all_reduce_rms_norm", "--sizes", "1M", "--json"]
        [line] = json_lines(self.call(*command, status=1))
        self.assert_has(line, wrong=1)

    def test_a_rank_comes_late_and_that_is_not_counted(self):
        [line] = self.bench("--sizes", "1K", "--late", "100ms")
        self.assert_has(line, calls_per_batch=1, wrong=0)
        self.assertGreaterEqual(line["late_us"], 100_000)
        self.assertLess(line["time_us"], 100_000)

    def test_one_wrong_bit_on_one_rank_is_counted_and_fails_the_run(self):
        for kind in ["--processes", "--threads"]:
            with self.subTest(kind):
                command = [FAULTY_SYMMEM, "bench", "all_reduce", kind, "--sizes", "1M", "--json"]
                [line] = json_lines(self.call(*command, status=1))
                self.assert_has(line, wrong=1)

    def test_a_size_beyond_all_memory_is_an_error(self):
        for buffers in ["symmetric", "ordinary"]:
            with self.subTest(buffers):
                flags = ["--sizes", "1000000T", "--buffers", buffers]
                result = self.symmem("bench", "all_reduce", *flags, status=1)
                self.assertRegex(result.stderr, r"on rank \d: (cannot allocate|out of memory)")

    def test_a_long_sweep_shows_progress_and_ends_when_interrupted(self):
        with started(*ENDLESS) as process:
            self.assertRegex(process.stderr.readline(), r"measured \d+ of 1000 sizes")
            ranks = children_of(process.pid)
            self.assertEqual(len(ranks), 2)
            process.send_signal(signal.SIGINT)
            self.assertEqual(finish(process).returncode, 130)
            self.assert_ended(ranks)

    def test_the_survivors_name_a_killed_rank(self):
        with started(*ENDLESS, "-n", "3") as process:
            process.stdout.readline()
            os.kill(children_of(process.pid)[0], signal.SIGKILL)
            result = finish(process)
        self.assertNotEqual(result.returncode, 0)
        [killed] = re.findall(r"(rank \d) was killed by signal 9", result.stderr)
        self.assertEqual(len(re.findall(rf"on rank \d: .*{killed}", result.stderr)), 2, result)


class Programs(CommandTest):
    def test_the_rendezvous_is_timed_beside_a_barrier(self):
        report = self.call(Path(SYMMEM).with_name("bench_rendezvous")).stdout
        self.assertRegex(
            report, r"new segment +[\d.]+ us\n.*recycled +[\d.]+ us\nbarrier +[\d.]+ us"
        )

    def test_an_unknown_flag_is_misuse(self):
        result = self.call(Path(SYMMEM).with_name("bench_rendezvous"), "--fast", status=2)
        self.assertIn("--backend NAME", result.stderr)


class Reliability(CommandTest):
    def test_set_up_cost_counts_the_buffers_and_a_socket_for_each_peer(self):
        program = Path(SYMMEM).with_name("bench_setup_cost")
        report = self.call(program, "-n", "6", "--buffers", "8", "--size", "2M").stdout
        forming, buffers = (line.split()[-3:] for line in report.splitlines()[1:])
        self.assertIn(int(forming[1]), range(5, 10), report)
        self.assertAlmostEqual(float(buffers[0]), 17, delta=2, msg=report)

    def test_symmem_raises_on_every_rank_for_each_compared_fault(self):
        program = Path(SYMMEM).with_name("bench_faults")
        script = SOURCE / "bench/compare_faults.py"
        report = self.call(sys.executable, script, "--program", program, "--timeout", "2").stdout
        for pattern, ranks in [
            ("none .*: right", 3),
            ("dead .*: error .*rank 1 has died", 2),
            ("absent .*: error .*rank 1 did not arrive", 2),
            ("count .*: error .*has 500", 3),
            ("type .*: error .*has int32", 3),
        ]:
            self.assertEqual(len(re.findall(pattern, report)), ranks, report)
