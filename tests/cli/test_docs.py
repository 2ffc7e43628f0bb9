"""Runs each `sh` block of the command's manual, with a fake GPU for those that need one."""

import os
import re
import shutil
from pathlib import Path

from command import FAKE_DRIVER, FAKE_GPU, SOURCE, SYMMEM, CommandTest

MANUAL = (SOURCE / "docs/reference/command.md").read_text()


class Manual(CommandTest):
    def test_the_examples_run(self):
        examples = re.findall(r"^```sh\n(.*?)^```", MANUAL, re.MULTILINE | re.DOTALL)
        self.assertGreater(len(examples), 0)
        path = {"PATH": f"{Path(SYMMEM).parent}{os.pathsep}{os.environ['PATH']}"}
        for example in examples:
            with self.subTest(example):
                if "mpirun" in example and not shutil.which("mpirun"):
                    self.skipTest("not installed: mpirun")
                gpu = FAKE_GPU if "cuda" in example else {}
                if gpu and not FAKE_DRIVER:
                    self.skipTest("built without nvcc")
                self.call("bash", "-euo", "pipefail", "-c", example, env=path | gpu)

    def test_every_flag_is_described(self):
        for command in ["info", "run", "check", "bench", "tune", "report"]:
            usage = self.symmem(command, "--help").stdout.partition("Examples:")[0]
            for flag in re.findall(r"--[a-z][a-z-]+", usage):
                with self.subTest(flag):
                    self.assertIn(f"`{flag}", MANUAL)
