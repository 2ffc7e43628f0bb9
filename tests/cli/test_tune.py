"""`symmem tune`, and what the library makes of its file."""

import os
import re
import tempfile
import unittest
from pathlib import Path

from command import FAKE_DRIVER, FAKE_GPU, FAKE_NCCL, FAULTY_SYMMEM, SOURCE, SYMMEM, CommandTest

VERSION_1 = (SOURCE / "tests/api/tuning-v1.txt").read_text()
MANUAL = (SOURCE / "docs/how-to/tuning.md").read_text()
needs_fake_gpu = unittest.skipUnless(FAKE_DRIVER, "built without nvcc")


def rows_of(text):
    rows = [line.split() for line in text.splitlines()]
    return {(row[0], int(row[1])): row[2:] for row in rows if len(row) == 8 and row[1].isdigit()}


class Tune(CommandTest):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        self.table = self.folder / "tuning.txt"

    def assert_saved_as_printed(self, result, row):
        printed = result.stdout.partition("built in")[2].splitlines()[1:7]
        saved = rows_of(self.table.read_text())[row]
        self.assertEqual(saved, [line.split()[-1] for line in printed])

    def test_the_manuals_example_replaces_its_own_row_and_nothing_else(self):
        kept = self.folder / "kept.txt"
        kept.write_text(
            VERSION_1.replace("512              16K", "  1                1") + "# Mine\n"
        )
        kept.chmod(0o640)
        before = kept.read_text().splitlines()
        self.table.symlink_to(kept.name)
        [example] = re.findall(r"^```sh\n(.*?)^```", MANUAL, re.MULTILINE | re.DOTALL)
        env = {"PATH": f"{Path(SYMMEM).parent}{os.pathsep}{os.environ['PATH']}"}
        result = self.call("bash", "-euc", example, env=env, cwd=self.folder)

        self.assert_saved_as_printed(result, ("host", 2))
        after = kept.read_text().splitlines()
        changed = [old for old, new in zip(before, after, strict=True) if old != new]
        self.assertEqual([line.split()[:2] for line in changed], [["host", "2"]])
        self.assertEqual(kept.stat().st_mode & 0o777, 0o640)
        self.assertTrue(self.table.is_symlink())
        self.assertEqual(sorted(self.folder.iterdir()), [kept, self.table])
        self.assertIn("host with 2 ranks, from tuning.txt: packet_symmetric", result.stderr)

    @needs_fake_gpu
    def test_gpus_under_a_launcher_create_the_file_that_the_variable_names(self):
        env = FAKE_GPU | {"SYMMEM_FAKE_DEVICES": "2", "SYMMEM_TUNING": str(self.table)}
        result = self.symmem("run", "-n", "2", "--", SYMMEM, "tune", env=env)
        self.assertEqual(list(rows_of(self.table.read_text())), [("separate_gpus", 2)])
        self.assert_saved_as_printed(result, ("separate_gpus", 2))

    def test_a_wrong_result_saves_nothing(self):
        result = self.call(FAULTY_SYMMEM, "tune", cwd=self.folder, status=1)
        self.assertIn("packet gave a wrong result for 64 B", result.stderr)
        self.assertEqual(list(self.folder.iterdir()), [])

    def test_a_file_that_it_cannot_read_is_left_alone(self):
        for text, cause in [
            (VERSION_1.replace("tuning 1", "tuning 2"), "upgrade symmem"),
            (VERSION_1 + "host 3 1K\n", "line 7"),
            ("my notes\n", "starts with 'symmem-tuning 1'"),
        ]:
            with self.subTest(cause):
                self.table.write_text(text)
                result = self.symmem("tune", "-o", str(self.table), status=2)
                self.assertIn(cause, result.stderr)
                self.assertEqual((result.stdout, self.table.read_text()), ("", text))

    def test_a_place_that_cannot_take_a_table_is_refused_at_once(self):
        os.mkfifo(self.folder / "pipe")
        for name, cause in [
            ("missing/tuning.txt", "No such file"),
            (".", "not a regular file"),
            ("pipe", "not a regular file"),
            ("", "name a file"),
        ]:
            with self.subTest(name):
                result = self.symmem("tune", "-o", name, cwd=self.folder, status=2)
                self.assertIn(cause, result.stderr)
                self.assertEqual(result.stdout, "")

    @needs_fake_gpu
    def test_a_group_takes_the_row_of_its_kind(self):
        heading = VERSION_1[: VERSION_1.index("separate_gpus")]
        rows = "shared_gpu 2 0 0 0 0 0 0\nseparate_gpus 2 0 0 always 0 0 0\n"
        self.table.write_text(heading + rows)
        for gpus, algorithm in [("1", "two_shot"), ("2", "one_shot")]:
            with self.subTest(gpus):
                env = FAKE_GPU | {"SYMMEM_FAKE_DEVICES": gpus, "SYMMEM_TUNING": str(self.table)}
                [line] = self.bench("--sizes", "64", env=env)
                self.assert_has(line, algorithm=algorithm, wrong=0)

    @needs_fake_gpu
    def test_several_hosts_are_not_tuned(self):
        env = FAKE_NCCL | {"SYMMEM_TEAMS": "0,1"}
        result = self.symmem("tune", env=env, cwd=self.folder, status=2)
        self.assertIn("tune the ranks of one host", result.stderr)
