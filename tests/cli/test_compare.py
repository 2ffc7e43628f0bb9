"""bench/compare and its peers' programs: what they report, not how fast anything is."""

import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

from command import FAKE_DRIVER, FAKE_GPU, FAULTY_SYMMEM, SOURCE, SYMMEM, CommandTest, needs

sys.path.insert(0, str(SOURCE))

from bench.compare import cpu_peers, nccl, report
from bench.compare.children import Command, ComparisonError
from bench.compare.contender import Contender
from bench.compare.machine import Machine, nvlink_gbps, physical_cores
from bench.compare.measuring import run_race
from bench.compare.results import Comparison, Race, Results, Series, load
from bench.compare.roster import Roster
from bench.compare.suites import SUITES, Plan

PROGRAMS = Path(SYMMEM).parent
FAKE_NCCL = FAKE_GPU | {
    "LD_LIBRARY_PATH": f"{FAKE_DRIVER}:{os.environ.get('TEST_FAKE_NCCL_FOLDER')}",
    "SYMMEM_FAKE_NCCL_LOG": "1",
}
H100 = {"name": "H100", "multiprocessors": 132}
MACHINE = Machine("A CPU", [0, 1], gpus=[H100])
PAIR = Race("cpu", "all_reduce", 2)


def by_hand(race=PAIR, machine=MACHINE):
    """The medians give the ratios 8/2 and 10/10, each from another rival."""
    series = [
        Series(race, "symmem", times={8: [2, 1, 50], 1024: [10]}),
        Series(race, "Open MPI", times={8: [8, 1, 9], 1024: [30]}),
        Series(race, "MPICH", times={8: [9], 1024: [9, 11]}),
        Series(race, "memcpy", times={8: [0.1], 1024: [0.2]}),
    ]
    comparison = Comparison("a-suite", race, "symmem", "MPI", ["Open MPI", "MPICH"], [8, 1024])
    return Results("today", machine, 3, comparisons=[comparison], series=series, is_complete=True)


class Arithmetic(unittest.TestCase):
    def test_a_ratio_is_of_medians_and_to_the_fastest_rival(self):
        results = by_hand()
        self.assertEqual(results.ratios(results.comparisons[0]), {8: 4, 1024: 1})
        table = report.render(results)
        self.assertIn("| symmem | MPI | 2.00x | 1.00x | - |", table)
        self.assertIn("| MPICH | 9 | 10 | 1.22x |", table)

    def test_a_gap_in_the_times_is_named(self):
        results = by_hand()
        [comparison] = results.comparisons
        del results.series[2].times[8]
        self.assertEqual(report.gaps(results, comparison), "without MPICH")
        del results.series[0].times[1024]
        self.assertEqual(report.gaps(results, comparison), "without MPICH and 1 KiB")
        results.series[0].times.clear()
        self.assertEqual(report.gaps(results, comparison), "not measured")

    def test_the_blocks_of_all_ranks_fit_on_a_shared_gpu(self):
        self.assertEqual([nccl.most_blocks(ranks, MACHINE) for ranks in (2, 4, 8)], [64, 32, 16])
        self.assertEqual(nccl.most_blocks(8, dataclasses.replace(MACHINE, gpus=[H100] * 8)), 64)

    def test_nvlink_is_the_sum_of_the_active_links(self):
        status = "GPU 0: H100\n\t Link 0: 26.5 GB/s\n\t Link 1: <inactive>\n\t Link 2: 26.5 GB/s\n"
        self.assertEqual((nvlink_gbps(status), nvlink_gbps("")), (53, None))


class Turns(unittest.TestCase):
    def race(self, device, scripts, seconds=60):
        """Each script has `say SIZE`, and its sizes as arguments."""
        say = """say() { echo '{"ranks":2,"bytes":'$1',"time_us":1,"wrong":0}'; }; """
        launches = []

        def contender(name):
            def command(_race, sizes):
                launches.append(f"{name}{'+'.join(map(str, sizes))}")
                return Command(["sh", "-c", say + scripts[name], name, *map(str, sizes)])

            return Contender(name, "", command)

        results = Results("today", MACHINE, rounds=2)
        field = {name: (contender(name), {8, 16}) for name in scripts}
        run_race(Race(device, "all_reduce", 2), field, results, seconds, lambda: None)
        return " ".join(launches), results.series

    def test_the_order_rotates(self):
        launches, _ = self.race("cpu", {"a": "say $1", "b": "say $1"})
        self.assertEqual(launches, "a8 b8 b16 a16 b8 a8 a16 b16")

    def test_a_hang_loses_only_its_own_larger_sizes(self):
        scripts = {"a": "say $1; [ $# = 1 ] || sleep 600", "b": "say $1; say $2"}
        launches, (hung, sound) = self.race("gpu", scripts, seconds=2)
        self.assertEqual(launches, "a8+16 b8+16 b8+16 a8")
        self.assertEqual((hung.times, sound.times), ({8: [1, 1]}, {8: [1, 1], 16: [1, 1]}))
        self.assertEqual(hung.failure, "no result at 16 B; stopped after 2 s")

    def test_a_companion_has_its_fastest_setting_unless_one_is_wrong(self):
        keys = ["library", "setting", "time_us", "wrong"]
        rows = [["a", "slow", 9, 0], ["a", "fast", 4, 0], ["b", "good", 3, 0], ["b", "bad", 5, 7]]
        peers = [dict(zip(keys, row, strict=True)) for row in rows]
        line = json.dumps({"ranks": 2, "bytes": 8, "time_us": 2, "wrong": 0, "peers": peers})
        ours = Contender(
            "symmem", "", lambda *_: Command(["echo", line]), companions=["a", "b", "c"]
        )
        results = Results("today", MACHINE, rounds=1)
        run_race(Race("gpu", "all_reduce", 2), {"symmem": (ours, {8})}, results, 60, lambda: None)
        self.assertEqual([each.times for each in results.series], [{8: [2]}, {8: [4]}, {}, {}])
        self.assertEqual(results.series[1].notes, {8: "fast"})
        self.assertEqual(results.series[2].failure, "7 wrong elements at 8 B with bad")


class Driver(CommandTest):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def compare(self, flags, programs=PROGRAMS, python=sys.executable, **options):
        places = ["--programs", programs, "--output", self.folder, "--openmpi5", self.folder]
        command = [python, "-m", "bench.compare", "--rounds", "1", *places, *flags.split()]
        return self.call(*command, cwd=SOURCE, **options)

    def results(self):
        return load(self.folder / "results.json")

    @needs("mpirun.openmpi", "mpicxx.openmpi", "mpirun.mpich", "mpicxx.mpich")
    @unittest.skipIf(len(os.sched_getaffinity(0)) < 2, "needs two CPUs")
    def test_the_table_follows_from_the_times(self):
        suites = "cpu-mpi,cpu-openmpi5,cpu-crowded,cpu-collectives"
        table = self.compare(f"--suites {suites} --sizes 256K").stdout
        self.assertEqual(table, (self.folder / "report.md").read_text())
        self.assertIn("- cpu-openmpi5: Open MPI 5 is not in", table)
        saved = json.loads((self.folder / "results.json").read_text())
        self.assert_has(saved, version=2, rounds=1, is_complete=True)
        self.assertEqual(set(saved["versions"]), {"symmem", "Open MPI", "MPICH"})
        self.assertEqual([series["failure"] for series in saved["series"]], [""] * 27)

        self.assertEqual(len(saved["comparisons"]), 9)
        for comparison in saved["comparisons"]:
            series = (each for each in saved["series"] if each["race"] == comparison["race"])
            times = {each["library"]: each["times"]["262144"][0] for each in series}
            ratio = min(times["Open MPI"], times.get("MPICH", 1e9)) / times["symmem"]
            section = table.partition(f"## {Race(**comparison['race']).title}\n")[2]
            self.assertIn(f"** | {ratio:.2f}x |", section.partition("##")[0])

    @unittest.skipIf(len(os.sched_getaffinity(0)) < 2, "needs two CPUs")
    def test_a_wrong_result_fails_the_run_and_gives_no_figure(self):
        (self.folder / "symmem").symlink_to(FAULTY_SYMMEM)
        result = self.compare("--suites cpu-bfloat16 --sizes 1K", programs=self.folder, status=1)
        self.assertIn("symmem failed in CPU all_reduce, 2 ranks: 1 wrong elements", result.stderr)
        self.assertIn("| - | not measured |", result.stdout)

    @unittest.skipIf(len(physical_cores(os.sched_getaffinity(0))) < 2, "needs two cores")
    def test_the_operations_from_python_are_timed_and_checked(self):
        # Without the peers' sources, which would take long to compile.
        (self.folder / "venv").symlink_to(SOURCE / ".tools/venv")
        machine = Machine("A CPU", physical_cores(os.sched_getaffinity(0))[:2])
        results, package = Results("today", machine, 1), PROGRAMS.parent / "python"
        try:
            [launch] = cpu_peers.plan_launches(self.folder, package, self.folder, [2**14], results)
        except ComparisonError as error:
            self.skipTest(str(error))
        launch.run(results, 120)
        self.assertEqual(list(results.skipped), ["vLLM", "DeepSpeed"])
        self.assertEqual([each.failure for each in results.series], [""] * 8)
        self.assertEqual(
            [list(results.ratios(each)) for each in results.comparisons], [[2**14]] * 2
        )

        record = {"operation": "gather", "library": "symmem", "setting": "", "bytes": 8, "wrong": 3}
        dataclasses.replace(launch, command=Command(["echo", json.dumps(record)])).run(results, 60)
        [wrong] = [each for each in results.series if each.is_wrong]
        self.assertEqual((wrong.failure, wrong.times), ("3 wrong elements at 8 B", {}))

    def test_misuse_is_explained(self):
        (self.folder / "old.json").write_text('{"version": 0}')
        for flags, status, message in [
            ("--suites cpu,scan", 2, "'scan' is not one of cpu, gpu, cpu-mpi"),
            ("--sizes 1K,6", 2, "'6' is not a multiple of 8 bytes"),
            ("--suites cpu-openmpi5", 1, "none of these suites can run here"),
            (f"--redraw {self.folder}/old.json", 1, "has format 0, not 1"),
        ]:
            with self.subTest(flags):
                self.assertIn(message, self.compare(flags, status=status).stderr)

    def test_plots_are_drawn_from_saved_results(self):
        find = "import importlib.util as u, sys; sys.exit(not u.find_spec('matplotlib'))"
        for python in [sys.executable, SOURCE / ".tools/venv/bin/python"]:
            if Path(python).exists() and subprocess.call([python, "-c", find]) == 0:
                break
        else:
            self.skipTest("not installed: matplotlib")
        node = dataclasses.replace(MACHINE, gpus=[H100] * 2, nvlink_gbps=450)
        results = by_hand(machine=node)
        results.series += by_hand(Race("gpu", "all_reduce", 2)).series
        results.save(self.folder / "results.json")
        table = self.compare(f"--redraw {self.folder}/results.json", python=python).stdout
        self.assertEqual(table, report.render(results))
        for device, limit in [("cpu", "memcpy on every rank"), ("gpu", "NVLink, 450 GB/s")]:
            plot = ElementTree.parse(self.folder / f"{device}-all_reduce-2.svg").getroot()
            labels = {"symmem", "Open MPI", "MPICH", "1 KiB", "Bus bandwidth, GB/s", limit}
            self.assertLessEqual(labels, set(plot.itertext()))

    def on_fakes(self, status=0, **variables):
        if not FAKE_DRIVER:
            self.skipTest("built without nvcc")
        flags = "--suites gpu-small --sizes 8,64 --ranks 2"
        return self.compare(flags, env=FAKE_NCCL | variables, status=status)

    def test_nccl_runs_on_a_shared_gpu_and_on_one_each(self):
        for devices in ["1", "2"]:
            with self.subTest(devices):
                table = self.on_fakes(SYMMEM_FAKE_DEVICES=devices).stdout
                self.assertEqual("not NVLink" in table, devices == "1")
                series = self.results().series
                self.assertEqual([list(each.times) for each in series], [[8, 64]] * 5)
                self.assertEqual([each.failure for each in series], [""] * 5)
                self.assertIn("| NCCL (no mixing) | Fake on 8 | Fake on 8 |", table)
                self.assertRegex(table, r"NCCL \(no mixing, (\d+) blocks\) \| Fake on \1 ")

    def test_a_wrong_result_of_nccl_fails_the_run(self):
        self.assertIn("2 wrong elements", self.on_fakes(1, SYMMEM_FAKE_NCCL_WRONG="1").stderr)

    def test_a_failing_peer_is_reported_and_our_times_are_kept(self):
        for variables, failure in [
            ({"SYMMEM_FAKE_FAIL": "ncclCommWindowRegister"}, "ncclCommWindowRegister failed"),
            ({"SYMMEM_FAKE_NCCL_LOG": "0"}, "names no symmetric kernel"),
        ]:
            with self.subTest(failure):
                self.assertIn(failure, self.on_fakes(**variables).stdout)
                self.assertEqual(list(self.results().series[0].times), [8, 64])

    @unittest.skipUnless(FAKE_DRIVER, "built without nvcc")
    def test_the_suites_of_one_all_reduce_share_their_launches(self):
        with mock.patch.dict(os.environ, FAKE_NCCL):
            roster = Roster(PROGRAMS, self.folder, [], self.folder)
        plan = Plan(roster, Results("today", roster.machine, 1), sizes=[], ranks=[])
        for suite in SUITES:
            if suite in ["gpu-small", "gpu-medium", "gpu-large", "gpu-copy", "gpu-few-blocks"]:
                plan.add_suite(suite)
        self.assertEqual([race.ranks for race in plan.fields], [2, 4, 8])
        for field in plan.fields.values():
            self.assertEqual([len(sizes) for _, sizes in field.values()], [6, 6, 6, 6, 1])
            self.assertEqual(field["symmem (8 blocks)"][1], {64 << 20})

    @unittest.skipUnless(FAKE_DRIVER, "built without nvcc")
    def test_prefill_and_late_ranks_are_set_beside_our_own_calls(self):
        with mock.patch.dict(os.environ, FAKE_GPU):
            roster = Roster(PROGRAMS, self.folder, [], self.folder)
        results = Results("today", roster.machine, 1)
        plan = Plan(roster, results, sizes=[4096, 2 << 20, 64 << 20], ranks=[2])
        plan.add_suite("gpu-prefill")
        plan.add_suite("gpu-late")
        expected = [
            ([2 << 20], "bench all_reduce_rms_norm ", "bench all_reduce "),
            ([4096, 2 << 20], "--late 300us", "--late 30us"),
            ([4096, 2 << 20], "--late 10ms", "--late 30us"),
        ]
        for each, (sizes, *words) in zip(results.comparisons, expected, strict=True):
            self.assertEqual(each.sizes, sizes)
            for name, word in zip([each.subject, *each.rivals], words, strict=True):
                contender, _ = plan.fields[each.race][name]
                self.assertIn(word, str(contender.command(each.race, sizes)))

    def test_results_of_format_1_still_open(self):
        path = self.folder / "results.json"
        by_hand().save(path)
        saved = json.loads(path.read_text()) | {"version": 1}
        saved["comparisons"][0]["targets"] = [{"kind": "mean", "bound": 2}]
        for each in saved["comparisons"] + saved["series"]:
            del each["race"]["operands"]
        path.write_text(json.dumps(saved))
        self.assertEqual(load(path), by_hand())

    def test_the_manual_has_every_flag_and_suite(self):
        manual = (SOURCE / "docs/how-to/benchmarks.md").read_text()
        words = self.compare("--help").stdout.split()
        for name in {*SUITES, *(word for word in words if word.startswith("--"))} - {"--help"}:
            self.assertIn(f"`{name}`", manual)
