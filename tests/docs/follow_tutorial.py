"""Types the tutorial's commands, and compares what they print with the page.

Usage: follow_tutorial.py BUILD_DIR cpu|gpu|python
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[2]
PAGE = SOURCE / "docs/learning/tutorial.md"
TEXT = PAGE.read_text(encoding="utf-8")
SKIPPED = 77


def check_excerpts() -> None:
    """The lines of a code block are, in order, those of the example that was last linked."""
    for block in re.finditer(r"^```(cpp|python)\n(.*?)^```", TEXT, re.M | re.S):
        suffix = "py" if block[1] == "python" else "[ch]pp"
        example = re.findall(rf"\]\((\S+\.{suffix})\)", TEXT[: block.start()])[-1]
        rest = map(str.strip, (PAGE.parent / example).read_text(encoding="utf-8").splitlines())
        for line in filter(None, map(str.strip, block[2].splitlines())):
            if line not in rest:
                sys.exit(f"the tutorial quotes a line that {example} lacks at that point: {line}")


def steps_of(kind: str) -> list[tuple[str, str]]:
    """Each command with its output."""
    steps = []
    for block in re.findall(r"^```console\n(.*?)^```", TEXT, re.M | re.S):
        for step in re.split(r"^\$ ", block.replace("\\\n", ""), flags=re.M)[1:]:
            command, _, output = step.partition("\n")
            if kind == ("python" if "python" in command else "gpu" if "cuda" in command else "cpu"):
                steps.append((command, output))
    if not steps:
        sys.exit(f"the tutorial has no steps of the kind {kind}")
    return steps


def follow(build: Path, kind: str, root: Path) -> int:
    """`root` stands for the checkout, so that the steps write nothing there."""
    (root / "build").mkdir()
    for link in (SOURCE / "examples", SOURCE / "include"):
        (root / link.name).symlink_to(link)
    (root / "build/lib").symlink_to(build / "lib")
    path = os.pathsep.join(
        [str(build / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]
    )

    status = 0
    for command, expected in steps_of(kind):
        needs_gpu = kind == "gpu" and command.startswith("symmem")
        guard = f"'{SOURCE}/tests/docs/with_gpu.sh' " if needs_gpu else ""
        result = subprocess.run(
            guard + command,
            shell=True,
            cwd=root,
            # Unbuffered, print() writes its newline apart, and the ranks' lines would mingle.
            env=os.environ | {"PATH": path, "PYTHONUNBUFFERED": ""},
            stdout=subprocess.PIPE,
            text=True,
            timeout=240,
        )
        print(f"$ {command}\n{result.stdout}", end="", flush=True)
        if needs_gpu and result.returncode == SKIPPED:
            status = SKIPPED
        elif result.returncode != 0:
            sys.exit(f"it ended with status {result.returncode}")
        elif sorted(result.stdout.splitlines()) != sorted(expected.splitlines()):
            sys.exit(f"but the tutorial shows:\n{expected}")
    return status


if __name__ == "__main__":
    check_excerpts()
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(follow(Path(sys.argv[1]).resolve(), sys.argv[2], Path(folder)))
