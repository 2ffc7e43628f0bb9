"""How the plugins start. tests/engines has them in the engines themselves."""

import os
import subprocess
import sys

import pytest
import symmem

pytestmark = pytest.mark.parametrize("engine", ["vllm", "sglang"])


def start(engine, folder, setting, version):
    """With an engine of that version, which has none of the names that the plugin needs."""
    (folder / f"{engine}.py").touch()
    (folder / f"{engine}-{version}.dist-info").mkdir()
    (folder / f"{engine}-{version}.dist-info" / "METADATA").write_text(f"Version: {version}\n")
    program = (
        "import sys; before = set(sys.modules); import symmem_engines\n"
        f"try: symmem_engines.start_{engine}()\n"
        "except Exception: pass\n"  # As SGLang does.
        "print(*set(sys.modules) - before)"
    )
    variables = os.environ | {f"SYMMEM_{engine.upper()}": setting}
    variables["PYTHONPATH"] = os.pathsep.join(sys.path)
    return subprocess.run(
        [sys.executable, "-c", program], cwd=folder, env=variables, capture_output=True, text=True
    )


@pytest.mark.parametrize("setting", ["", "0"])
def test_without_its_variable_it_imports_nothing(engine, tmp_path, setting):
    assert start(engine, tmp_path, setting, "9.1.0").stdout == "symmem_engines\n"


def test_another_setting_stops_the_engine(engine, tmp_path):
    result = start(engine, tmp_path, "yes", "9.1.0")
    assert result.returncode == 1 and "is 'yes'; use 1 or 0" in result.stderr


@pytest.mark.parametrize("has_series", [False, True])
def test_an_engine_that_does_not_fit_is_stopped_with_both_versions(engine, tmp_path, has_series):
    version = {"vllm": "0.36.9", "sglang": "1.0.9"}[engine] if has_series else "9.1.0"
    result = start(engine, tmp_path, "1", version)
    assert result.returncode == 1
    assert f"symmem {symmem.__version__} fits" in result.stderr and version in result.stderr
    assert ("Error: " in result.stderr) == has_series
