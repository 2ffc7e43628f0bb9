"""Edits a copy of the headers, to show what the check and the recording make of each change."""

import contextlib
import io
import shutil
import tempfile
import unittest
from pathlib import Path

from cpp_listing import INCLUDE, list_cpp
from surface import extends, review

# (header, old text, new text, what the complaint names)
BREAKS = (
    ("backend.hpp", "SYMMEM_API int device_count() noexcept;", "", "device_count"),
    ("window.hpp", "void barrier(int channel = 0,", "void barrier(int channel = 1,", "barrier"),
    ("pool.hpp", "void trim() const;", "void trim(int most) const;", "trim"),
    ("pool.hpp", "  void trim() const;", " private:\n  void trim() const;", "trim"),
    ("types.hpp", "X(int8, ", "X(sint8, ", "int8 = 4"),
    ("types.hpp", "{ set, add }", "{ add, set }", "Update: set = 0"),
    ("types.hpp", "  int lane = 0;", "  int priority = 0;\n  int lane = 0;", "int lane"),
    ("symmem.hpp", "#include <symmem/norm.hpp>", "", "all_reduce_rms_norm"),
    ("allocator.h", "void* symmem_alloc(size_t", "void* symmem_alloc(int", "symmem_alloc"),
    ("device/config.hpp", "SYMMEM_INLINE", "SYMMEM_BOTH", "#define SYMMEM_INLINE"),
    ("device/multimem.hpp", "void fence_alias()", "void fence()", "fence_alias"),
)
ADDITIONS = (
    ("pool.hpp", "void trim() const;", "void trim(std::size_t keep = 0) const;", "keep"),
    ("types.hpp", "{ set, add }", "{ set, add, subtract }", "subtract = 2"),
    ("types.hpp", "int max_blocks = 0;", "int max_blocks = 0;\n  int priority = 0;", "priority"),
)
INVISIBLE = (
    ("device/watch.hpp", "bool is_queued;", "", ""),
    ("device/machine.hpp", "void pause()", "void relax()", ""),
    ("pool.hpp", "allocate_bytes", "take", ""),
    ("pool.hpp", "  void trim() const;", "  // Any {comment}.\n  void\n  trim() const {}", ""),
)


class Surface(unittest.TestCase):
    def edit(self, header, old, new):
        """Returns the record of the real headers, and the entries of the edited ones."""
        folder = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, folder)
        record = folder / "cpp.txt"
        record.write_text("\n".join(list_cpp()))
        path = shutil.copytree(INCLUDE / "symmem", folder / "symmem") / header
        self.assertIn(old, path.read_text())
        path.write_text(path.read_text().replace(old, new))
        return record, list_cpp(folder=folder)

    def test_a_break_fails_the_check_and_cannot_be_recorded(self):
        for *change, name in BREAKS:
            with self.subTest(change):
                record, entries = self.edit(*change)
                before = record.read_text()
                for may_record in (False, True):
                    self.assertRegex(review(record, entries, may_record), rf"(?m)^- .*{name}")
                self.assertEqual(record.read_text(), before)

    def test_an_addition_fails_the_check_until_it_is_recorded(self):
        for *change, name in ADDITIONS:
            with self.subTest(change), contextlib.redirect_stdout(io.StringIO()):
                record, entries = self.edit(*change)
                self.assertRegex(review(record, entries, False), rf"^\+ .*{name}.*\n.*make surface")
                self.assertEqual(review(record, entries, True), "")
                self.assertEqual(review(record, entries, False), "")

    def test_internals_and_layout_are_free(self):
        for *change, _ in INVISIBLE:
            with self.subTest(change):
                self.assertEqual(review(*self.edit(*change), False), "")

    def test_only_optional_parameters_at_the_end_extend_a_signature(self):
        schema = "op(Tensor(a!) x, int n=1{}) -> Tensor(a!)"
        self.assertTrue(extends(schema.format(", *, Tensor(b!)? out=None"), schema.format("")))
        self.assertTrue(extends("f(a, *, b=1, c=None)", "f(a, *, b=1)"))
        self.assertTrue(extends("f(a, c=0, *, b=1)", "f(a, *, b=1)"))
        for changed in ("f(a, *, b=1, c)", "f(a, *, b=10)", "f(a, c, *, b=1)", "f(a)"):
            self.assertFalse(extends(changed, "f(a, *, b=1)"), changed)
