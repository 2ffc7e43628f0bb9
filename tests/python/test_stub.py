import ast
import subprocess
import sys
from pathlib import Path

import pytest
import symmem
from ranks import SOURCE


def test_the_stub_describes_the_extension(tmp_path):
    pytest.importorskip("ruff")
    build = Path(symmem.get_prefix()).parents[1]
    subprocess.check_call([SOURCE / "scripts/write-stub.sh", sys.executable, build, tmp_path / "s"])
    made = (tmp_path / "s").read_text()
    kept = (SOURCE / "python/symmem/_core.pyi").read_text()
    assert ast.dump(ast.parse(made)) == ast.dump(ast.parse(kept)), "run 'make surface'"
