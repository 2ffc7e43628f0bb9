#!/usr/bin/env python3
"""Compares the public surface with the lists in recorded/, or records what has been added.

Neither accepts an entry that is gone or has changed, except by further optional parameters.
"""

import argparse
import re
import sys
from pathlib import Path

from command_listing import list_command, list_gpu_json, list_json, list_settings
from cpp_listing import list_cpp
from python_listing import list_python, list_torch
from unavailable import UnavailableError

LISTINGS = {
    "cpp": list_cpp,
    "python": list_python,
    "torch": list_torch,
    "command": list_command,
    "json": list_json,
    "gpu_json": list_gpu_json,
    "settings": list_settings,
}
RECORDED = Path(__file__).resolve().parent / "recorded"
SKIPPED = 77


def extends(new, old):
    """Whether `new` is `old` with optional parameters after its last, or its last positional."""
    for closing in re.finditer(r"\)|, \*,", old):
        before, after = old[: closing.start()], old[closing.start() :]
        if before.count("(") == before.count(")") + 1 and new.startswith(before):
            added = new.removeprefix(before).removesuffix(after)
            separator = "" if before.endswith("(") else ", "
            if new.endswith(after) and added.startswith(separator):
                flat = re.sub(r"<[^=]*>|\([^=]*\)|\[[^=]*\]", "", added.removeprefix(separator))
                if all("=" in it or it == "*" for it in flat.split(", ")):
                    return True
    return False


def review(path, entries, may_record):
    """Returns what is wrong, as text."""
    recorded = set(path.read_text(encoding="utf-8").splitlines()) if path.exists() else set()
    added = sorted(entries - recorded)
    lost = [old for old in sorted(recorded - entries) if not any(extends(it, old) for it in added)]
    changes = "".join([*(f"- {old}\n" for old in lost), *(f"+ {new}\n" for new in added)])
    if lost:
        return f"{changes}Programs rely on the entries of {path.name} marked '-'; restore them."
    if added and not may_record:
        return f"{changes}If these are meant to be public for good, run 'make surface'."
    if added:
        print(changes, end="")
        path.write_text("".join(f"{entry}\n" for entry in sorted(entries)), encoding="utf-8")
    return ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["check", "record"])
    parser.add_argument("build", type=Path, help="the build folder")
    parser.add_argument("--only", choices=LISTINGS)
    arguments = parser.parse_args()

    status = 0
    for name in [arguments.only] if arguments.only else LISTINGS:
        try:
            entries = LISTINGS[name](arguments.build.resolve())
        except UnavailableError as reason:
            print(f"{name}: skipped: {reason}")
            if arguments.only:
                return SKIPPED
            continue
        problem = review(RECORDED / f"{name}.txt", entries, arguments.action == "record")
        print(problem or f"{name}: {len(entries)} entries, as recorded")
        status |= bool(problem)
    return status


if __name__ == "__main__":
    sys.exit(main())
