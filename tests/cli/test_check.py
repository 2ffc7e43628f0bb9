"""`symmem check`, and joining the ranks of a launcher."""

from command import FAULTY_SYMMEM, SYMMEM, CommandTest, json_lines, needs


class Check(CommandTest):
    def test_it_passes_on_processes_and_on_threads(self):
        for kind in ["processes", "threads"]:
            with self.subTest(kind):
                [report] = json_lines(self.symmem("check", f"--{kind}", "--json"))
                self.assert_has(report, backend="host", ranks=2, ranks_as=kind, ok=True, wrong=0)
                cases = {section["name"]: section["cases"] for section in report["sections"]}
                self.assertGreater(cases["all-reduce"], 0)
                self.assertEqual(report["cases"], sum(cases.values()))

    def test_it_passes_with_more_cpu_threads_than_cores_and_unequal_numbers(self):
        [report] = json_lines(self.symmem("check", "--cpu-threads", "8,3", "--json"))
        self.assert_has(report, backend="host", cpu_threads=3, ok=True, wrong=0)

    def test_bad_cpu_threads_are_misuse(self):
        for flags in [["0"], ["2,"], ["65"], ["2", "--backend", "cuda"]]:
            with self.subTest(flags):
                result = self.symmem("check", "--cpu-threads", *flags, status=2)
                self.assertIn("--cpu-threads", result.stderr)

    def test_it_fails_if_one_bit_is_wrong_on_one_rank(self):
        result = self.call(FAULTY_SYMMEM, "check", status=1)
        self.assertRegex(result.stdout, r"WRONG .* all-reduce")
        self.assertIn("FAILED", result.stdout)
        self.assertIn("wrong on rank 1", result.stderr)
        self.assertNotIn("wrong on rank 0: all-reduce", result.stderr)


class Launchers(CommandTest):
    def assert_joins(self, *launcher):
        [line] = json_lines(
            self.call(
                *launcher, "-n", "3", SYMMEM, "bench", "all_reduce", "--sizes", "1K", "--json"
            )
        )
        self.assert_has(line, ranks=3, wrong=0)
        report = self.call(*launcher, "-n", "2", SYMMEM, "check").stdout
        self.assertEqual(report.count("cases are right"), 1, report)

    def test_symmem_run(self):
        self.assert_joins(SYMMEM, "run")

    @needs("mpirun.openmpi")
    def test_open_mpi(self):
        self.assert_joins("mpirun.openmpi")

    @needs("mpirun.mpich")
    def test_mpich(self):
        self.assert_joins("mpirun.mpich")

    def test_flags_that_contradict_the_launcher_are_misuse(self):
        for flag in ["-n3", "--threads"]:
            with self.subTest(flag):
                result = self.symmem("run", "-n", "2", SYMMEM, "check", flag, status=2)
                self.assertIn("contradicts symmem run", result.stderr)

    def test_a_rank_that_never_comes_is_named_after_the_timeout(self):
        script = f'[ $SYMMEM_RANK = 1 ] && exec sleep 60; exec "{SYMMEM}" check "$@"'
        for flags, variable in [(["--timeout", "200ms"], "1h"), ([], "200ms")]:
            with self.subTest(flags):
                command = ["run", "-n", "2", "sh", "-c", script, "sh", *flags]
                result = self.symmem(*command, env={"SYMMEM_TIMEOUT": variable}, status=1)
                self.assertIn("rank 1", result.stderr)
                self.assertIn("200 ms", result.stderr)
