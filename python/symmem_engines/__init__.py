"""The entry points of symmem's plugins for serving engines. Nothing here is public.

An engine loads this in every process, so it lies outside the package `symmem`, and imports no more
until its variable is set.
"""

import os

#: The releases whose private names the plugins were written for.
_SERIES = {"vllm": "0.36", "sglang": "1.0"}


def start_vllm() -> None:
    _start("vllm", "SYMMEM_VLLM")


def start_sglang() -> None:
    _start("sglang", "SYMMEM_SGLANG")


def _start(engine: str, variable: str) -> None:
    setting = os.environ.get(variable, "")
    if setting in ("", "0"):
        return
    # SystemExit, since SGLang logs any Exception of a plugin and goes on without it.
    if setting != "1":
        raise SystemExit(f"{variable} is {setting!r}; use 1 or 0")

    import importlib.metadata

    import symmem

    found = importlib.metadata.version(engine)
    misfit = (
        f"symmem {symmem.__version__} fits {engine} {_SERIES[engine]}.x, but not this {engine} "
        f"{found}; install that release, or unset {variable}"
    )
    if found.split(".")[:2] != _SERIES[engine].split("."):
        raise SystemExit(misfit)
    try:
        plugin = importlib.import_module(f"symmem_engines._{engine}")
        patches = plugin.list_patches()
    except Exception as error:
        raise SystemExit(f"{misfit} ({type(error).__name__}: {error})") from error
    # Every name has been found, and nothing has changed so far.
    for patch in patches:
        patch.apply()
