"""The folder of `make gpu-smoke`, moved elsewhere and run on the fake CUDA driver."""

import re
import subprocess
import tempfile
import unittest
from pathlib import Path

from command import FAKE_DRIVER, FAKE_GPU, FAKE_NCCL, SOURCE, SYMMEM, CommandTest

# The fake has no clusters, and letters carry narrow floats as float32.
EXEMPT = re.compile("norm_(shared|dealt)_packet|pass_letters_b?float16")


@unittest.skipUnless(FAKE_DRIVER, "built without nvcc")
class GpuSmoke(CommandTest):
    @classmethod
    def setUpClass(cls):
        scratch = tempfile.TemporaryDirectory()
        cls.addClassCleanup(scratch.cleanup)
        built = Path(scratch.name, "built")
        script = SOURCE / "scripts/build-gpu-smoke.sh"
        subprocess.run([script, Path(SYMMEM).parents[1], built], check=True)
        cls.folder = built.rename(built.with_name("moved away"))

    def run_steps(self, pattern, status=0, **variables):
        return self.call(self.folder / "run", pattern, env=FAKE_GPU | variables, status=status)

    def kernels_not_launched(self, **variables):
        log = self.folder / "kernels.log"
        log.unlink(missing_ok=True)
        variables = (
            FAKE_NCCL | {"SYMMEM_BACKEND": "", "SYMMEM_FAKE_KERNEL_LOG": str(log)} | variables
        )
        result = self.run_steps("^(kernels|hosts)$", **variables)
        self.assertRegex(result.stdout, r"^kernels +\d+ s  pass\nhosts +\d+ s  pass\n")
        kernels = {"loaded": set(), "launched": set()}
        for event, name in map(str.split, log.read_text().splitlines()):
            kernels[event].add(name)
        self.assertIn("symmem_reduce_packet_bfloat16", kernels["loaded"])
        return {name for name in kernels["loaded"] - kernels["launched"] if not EXEMPT.search(name)}

    def test_one_gpu_launches_every_kernel_but_those_of_the_switch(self):
        left = self.kernels_not_launched()
        self.assertTrue(left)
        self.assertEqual({name for name in left if "multicast" not in name}, set())

    def test_gpus_on_a_switch_launch_every_kernel(self):
        left = self.kernels_not_launched(SYMMEM_FAKE_DEVICES="3", SYMMEM_FAKE_MULTICAST="1")
        self.assertEqual(left, set())

    def test_the_command_loads_the_folders_library(self):
        libraries = self.call("ldd", self.folder / "symmem/bin/symmem").stdout
        self.assertRegex(libraries, r"libsymmem\.so\S* => .*/moved away/symmem/")

    def test_a_failure_fails_the_run_and_a_skip_says_why(self):
        result = self.run_steps("bench|multicast", status=1, SYMMEM_FAKE_FAIL="cuGraphInstantiate")
        self.assertRegex(result.stdout, r"multicast +\d+ s  skip: multicast needs 3 GPUs")
        self.assertRegex(result.stdout, r"(?s)cuGraphInstantiate.*bench +\d+ s  FAIL")

    def test_running_nothing_is_no_success(self):
        self.assertIn("check-threads", self.run_steps("nothing", status=2).stderr)
        self.assertIn("needs a GPU", self.run_steps(".", 1, SYMMEM_FAKE_DEVICES="0").stderr)
