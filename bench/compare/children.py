"""Running other programs, each under a deadline."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

TOOL_SECONDS = 300
GRACE_SECONDS = 5


class ComparisonError(Exception):
    """A fault that the user can mend."""


@dataclass(frozen=True)
class Command:
    words: Sequence[str]
    # Added to this process's.
    environment: Mapping[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        variables = (f"{name}={shlex.quote(value)}" for name, value in self.environment.items())
        return " ".join([*variables, shlex.join(self.words)])


@dataclass(frozen=True)
class Output:
    stdout: str = ""
    stderr: str = ""
    # How the program failed; empty if it did not.
    fault: str = ""

    def records(self) -> list[tuple[dict[str, Any], str]]:
        """Each line of JSON, with whatever else was printed since the one before."""
        found, log = [], ""
        for line in self.stdout.splitlines(keepends=True):
            if line.startswith('{"') and line.endswith("}\n"):
                found.append((json.loads(line), log))
                log = ""
            else:
                log += line
        return found

    def complaint(self) -> str:
        # NCCL warns on stdout.
        lines = [line for line in self.stdout.splitlines() if "WARN" in line][-2:]
        lines += [line for line in self.stderr.splitlines() if line.strip("- ")][-4:]
        return ": ".join(filter(None, [self.fault, " ".join(" ".join(lines).split())]))


def _stop(process: subprocess.Popen[bytes]) -> None:
    # Not SIGKILL at first: a launcher must get to end its ranks.
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)


def run(command: Command, seconds: float) -> Output:
    """What the program printed, even if it then failed or had to be stopped."""
    # Files, since a rank that outlives its launcher would hold a pipe open.
    with (
        tempfile.TemporaryFile("w+", errors="replace") as stdout,
        tempfile.TemporaryFile("w+", errors="replace") as stderr,
    ):
        try:
            process = subprocess.Popen(
                command.words,
                env={**os.environ, **command.environment},
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        except OSError as error:
            return Output(fault=f"cannot start {command.words[0]}: {error.strerror}")
        try:
            status = process.wait(seconds)
            fault = f"ended with status {status}" if status != 0 else ""
        except subprocess.TimeoutExpired:
            fault = f"stopped after {seconds:g} s"
        finally:
            if process.returncode is None:
                _stop(process)
        stdout.seek(0)
        stderr.seek(0)
        return Output(stdout.read(), stderr.read(), fault)


def ask(*words: str, environment: Mapping[str, str] | None = None) -> str:
    """The output of a tool that must succeed."""
    output = run(Command(words, environment or {}), TOOL_SECONDS)
    if output.fault:
        raise ComparisonError(f"'{shlex.join(words)}' {output.complaint()}")
    return output.stdout
