"""Lists the built command's flags and JSON keys, and the settings that the sources read."""

import json
import os
import re
import subprocess
from pathlib import Path

from unavailable import UnavailableError

SOURCE = Path(__file__).resolve().parents[2]
#: A quick run of each command that prints JSON.
SAMPLES = {"info": [], "check": ["-n", "1"], "bench": ["all_reduce", "--sizes", "8"]}


def run(build, *arguments, **variables):
    kept = {name: value for name, value in os.environ.items() if not name.startswith("SYMMEM_")}
    command = [build / "bin/symmem", *arguments]
    return subprocess.check_output(command, env=kept | variables, text=True, timeout=120)


def flags(usage):
    options = re.findall(r"^ {2,10}(-[\w-]+(?:, *-[\w-]+)*)", usage, re.MULTILINE)
    return re.findall(r"-[\w-]+", " ".join(options))


def list_command(build):
    usage = run(build, "--help")
    entries = {f"symmem {flag}" for flag in flags(usage)}
    section = re.search(r"(?ims)^subcommands:\n(.*?)\n\n", usage)[1]
    for command in re.findall(r"^  (\w+)", section, re.MULTILINE):
        usage = run(build, command, "--help")
        choices = re.search(r"One of: ((?:\w+,\s+)+\w+)", usage)
        words = [*flags(usage), *re.findall(r"\w+", choices[1] if choices else "")]
        if "--json" in words and command not in SAMPLES:
            raise LookupError(f"'{command}' prints JSON; add it to SAMPLES in {__file__}")
        entries |= {f"symmem {command} {word}" for word in words}
    return entries


def keys(value, path=""):
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from keys(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from keys(item, f"{path}[]")


def json_keys(build, command, launcher=(), **variables):
    output = run(build, *launcher, command, *SAMPLES[command], "--json", **variables)
    lines = map(json.loads, output.splitlines())
    return {f"symmem {command} --json: {key}" for line in lines for key in keys(line)}


def list_json(build):
    on_host = {"SYMMEM_BACKEND": "host", "CUDA_VISIBLE_DEVICES": ""}
    return {key for command in SAMPLES for key in json_keys(build, command, **on_host)}


def list_gpu_json(build):
    """The further keys that come with GPUs and several hosts."""
    if not (build / "tests/fakes/nccl/libnccl.so.2").exists():
        raise UnavailableError("built without nvcc, and so without the fake driver")
    fakes = {
        "LD_LIBRARY_PATH": f"{build}/tests/fakes/cuda:{build}/tests/fakes/nccl",
        "SYMMEM_FAKE_DEVICES": "2",
    }
    launcher = ["run", "-n", "2", "--", build / "bin/symmem"]
    entries = json_keys(build, "info", launcher, SYMMEM_TEAMS="0,1", **fakes)
    return (entries | json_keys(build, "bench", **fakes)) - list_json(build)


def find(pattern, *globs):
    paths = [path for glob in globs for path in SOURCE.glob(glob)]
    return {name for path in paths for name in re.findall(pattern, path.read_text("utf-8"))}


def list_settings(_build):
    sources = ["src/**/*.?pp", "cli/**/*.?pp", "python/**/*.?pp", "python/**/*.py"]
    variables = find(r'"((?:SYMMEM|TORCH_SYMM)\w+)"', *sources)
    options = find(
        r"(?:option\(|set\((?=[^)]* CACHE ))(SYMMEM_\w+)", "CMakeLists.txt", "cmake/*.cmake"
    )
    return {f"environment: {name}" for name in variables} | {f"CMake: {name}" for name in options}
