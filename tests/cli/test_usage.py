"""Help, `info`, and what the command makes of what people type."""

import os
import shlex
import sys
from pathlib import Path

from command import SYMMEM, CommandTest, json_lines

NO_GPU = {"CUDA_VISIBLE_DEVICES": "-1"}

# A command line, and what its error must say.
MISUSE = {
    "": "name a command",
    "frobnicate": "frobnicate",
    "info --verbose": "see 'symmem info --help'",
    "run -- true": "number of ranks",
    "run -n 2": "needs a program",
    "run -n 0 -- true": "from 1 to 72",
    "run -n two -- true": "'two' is not a number",
    "check -n 73": "from 1 to 72",
    "check -n -1": "from 1 to 72",
    "check -n 2.5": "not a whole number",
    "check --backend mpi": "host, cuda, nccl, nvshmem",
    "check --threads --processes": "excludes",
    "check --timeout 0": "not positive",
    "check --timeout 3days": "unknown unit",
    "bench": "choose from barrier, all_reduce",
    "bench all_sum": "'all_sum' is not an operation",
    "bench all_reduce --sizes": "--sizes",
    "bench all_reduce --sizes ''": "--sizes: ''",
    "bench all_reduce --sizes 8,,16": "--sizes: ''",
    "bench all_reduce --sizes 16Q": "unknown unit",
    "bench all_reduce --sizes=-8": "negative",
    "bench all_reduce --sizes 1e30": "too large",
    "bench all_reduce --sizes 6": "multiple of 4 bytes",
    "bench all_reduce --sizes 4,096": "comma",
    "bench all_reduce --sizes 8 -b 8": "excludes",
    "bench all_reduce -b 1M -e 1K": "no larger than -e",
    "bench all_reduce -b 0": "cannot grow from 0",
    "bench all_reduce -f 1": "-f: '1'",
    "bench all_reduce --dtype int4": "choose from float32",
    "bench all_reduce --op bit_or": "needs integers",
    "bench all_reduce --buffers pinned": "symmetric or ordinary",
    "bench all_reduce --algorithm ring": "packet, one_shot, two_shot, staged",
    "bench all_reduce --algorithm two_shot --buffers ordinary": "needs symmetric buffers",
    "bench all_reduce --max-blocks -1": "--max-blocks: '-1'",
    "bench all_reduce --late soon": "--late: 'soon'",
    "bench all_reduce --late 300": "give a unit",
    "bench all_reduce_rms_norm --hidden 0": "--hidden: '0'",
    "bench all_reduce_rms_norm --dtype int32": "float32, float16 or bfloat16",
    "bench all_reduce_rms_norm --op max": "drop --op",
    "tune -n 1": "use 2 or more",
}

BAD_VARIABLES = {
    "SYMMEM_BACKEND": "gloo",
    "TORCH_SYMMMEM": "gloo",
    "SYMMEM_TIMEOUT": "soon",
    "SYMMEM_SIMD": "mmx",
}


class Usage(CommandTest):
    def test_help_names_each_commands_flags(self):
        for command, flag in [
            ([], "--version"),
            (["info"], "--json"),
            (["run"], "--ranks"),
            (["check"], "--backend"),
            (["bench"], "--sizes"),
            (["tune"], "--output"),
        ]:
            with self.subTest(command):
                self.assertIn(flag, self.symmem(*command, "--help").stdout)

    def test_misuse_has_status_2_and_one_line_that_names_the_cause(self):
        for line, cause in MISUSE.items():
            with self.subTest(line):
                result = self.symmem(*shlex.split(line), status=2)
                self.assertEqual(result.stdout, "")
                self.assertRegex(result.stderr, r"\Asymmem: .*\n\Z")
                self.assertIn(cause, result.stderr)

    def test_every_command_names_a_bad_variable_once(self):
        for name, value in BAD_VARIABLES.items():
            for line in ["info", "run -n 2 true", "check", "bench barrier"]:
                with self.subTest(name=name, line=line):
                    env = {"SYMMEM_BACKEND": "", name: value}
                    result = self.symmem(*line.split(), env=env, status=2)
                    self.assertEqual(result.stderr.count(f"{name}: '{value}'"), 1, result)

    def test_a_half_set_launcher_names_the_missing_variable(self):
        result = self.symmem("check", env={"SYMMEM_RANK": "0", "SYMMEM_WORLD_SIZE": "2"}, status=2)
        self.assertIn("SYMMEM_JOB", result.stderr)

    def test_values_are_read_as_people_type_them(self):
        lines = self.bench(
            *["-n", "1", "--sizes", "16K,16k, 16KiB,16 KB ,1.5M", "--dtype", "torch.bfloat16"],
            *["--backend", "HOST", "--timeout", "30000ms", "--buffers", "Ordinary"],
            operation="AllReduce",
        )
        self.assertEqual([line["bytes"] for line in lines], [16384] * 4 + [1572864])
        self.assert_has(
            lines[0], op="all_reduce", dtype="bfloat16", backend="host", buffers="ordinary"
        )

    def test_output_that_cannot_be_written_is_a_failure(self):
        for line in ["info", "check -n 1 --json", "bench barrier -n 1 --threads"]:
            with self.subTest(line), Path("/dev/full").open("w") as full:
                result = self.symmem(*line.split(), stdout=full, status=1)
                self.assertIn("standard output", result.stderr)


class Info(CommandTest):
    def info(self, **env):
        [info] = json_lines(self.symmem("info", "--json", env=NO_GPU | env))
        return info

    def test_every_backend_is_listed_with_the_reason_for_its_absence(self):
        info = self.info(SYMMEM_BACKEND="")
        table = self.symmem("info", env=NO_GPU).stdout
        names = [backend["name"] for backend in info["backends"]]
        self.assertEqual(names[:2], ["host", "cuda"])
        self.assertEqual(info["default_backend"], "host")
        for backend in info["backends"]:
            self.assertEqual(list(backend), ["name", "available", "version", "reason", "limits"])
            self.assertIs(backend["available"], backend["name"] == "host")
            self.assertEqual(backend["reason"] == "", backend["available"])
            self.assertRegex(
                table, rf"{backend['name']} +{'yes' if backend['available'] else 'no'}"
            )
            self.assertIn(backend["reason"], table)

    def test_the_cores_and_the_node_follow_the_affinity(self):
        cpu = max(os.sched_getaffinity(0))
        folder = Path(f"/sys/devices/system/cpu/cpu{cpu}")
        nodes = [int(each.name.removeprefix("node")) for each in folder.glob("node[0-9]*")]
        pinned = ["taskset", "--cpu-list", str(cpu), SYMMEM, "info"]
        [info] = json_lines(self.call(*pinned, "--json", env=NO_GPU))
        self.assert_has(info, usable_cores=1, cpu_nodes=nodes)
        self.assertIn(info["memory_node"], [*nodes, None])
        self.assertRegex(self.call(*pinned, env=NO_GPU).stdout, r"usable cores: +1\n")

    def test_huge_pages_are_reported_only_if_they_are_given(self):
        # PR_SET_THP_DISABLE outlasts exec.
        deny = "import ctypes, os, sys; ctypes.CDLL(None).prctl(41, 1, 0, 0, 0); "
        launch = [sys.executable, "-c", deny + "os.execv(sys.argv[1], sys.argv[1:])"]
        [info] = json_lines(self.call(*launch, SYMMEM, "info", "--json", env=NO_GPU))
        self.assert_has(info, huge_pages=False)

    def test_the_version_is_the_one_of_the_flag(self):
        version = self.info()["version"]
        self.assertRegex(version, r"^\d+\.\d+\.\d+$")
        self.assertEqual(self.symmem("--version").stdout, f"symmem {version}\n")

    def test_the_flag_goes_before_our_variable_and_that_before_pytorchs(self):
        self.assert_has(self.info(SYMMEM_BACKEND="", TORCH_SYMMMEM="NCCL"), default_backend="nccl")
        self.assert_has(
            self.info(SYMMEM_BACKEND="Cuda", TORCH_SYMMMEM="NCCL"), default_backend="cuda"
        )
        flags = ["-n", "1", "--backend", "host"]
        [line] = self.bench(*flags, operation="barrier", env={"SYMMEM_BACKEND": "cuda"})
        self.assert_has(line, backend="host")

    def test_an_unavailable_backend_fails_with_the_reason_that_info_gives(self):
        for backend in self.info()["backends"][1:]:
            with self.subTest(backend["name"]):
                result = self.symmem("check", "--backend", backend["name"], env=NO_GPU, status=1)
                self.assertIn(backend["reason"], result.stderr)
