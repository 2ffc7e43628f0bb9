"""symmem.triton, under the interpreter and on a GPU."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from ranks import SOURCE

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="no Triton")

COMPILE = """
import triton, triton_all_reduce as example
from triton.backends.compiler import GPUTarget
pointers = {"inbox": "*bf16", "calls": "*i32", "input": "*bf16", "output": "*bf16", "count": "i32"}
constants = {"ranks": 2, "block": 1024}
aligned = {(index,): [["tt.divisibility", 16]] for index in range(5)}
signature = pointers | dict.fromkeys(constants, "constexpr")
source = triton.compiler.ASTSource(example.push_and_sum, signature, constants, aligned)
print(triton.compile(source, GPUTarget("cuda", 90, 32)).asm["ptx"])
"""


def python(*arguments, cwd=None, **variables):
    paths = os.pathsep.join(str(Path(path).resolve()) for path in sys.path)
    result = subprocess.run(
        [sys.executable, *arguments],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=os.environ | variables | {"PYTHONPATH": paths},
        timeout=280,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_kernels_communicate_and_give_up(device):
    script = Path(__file__).with_name("triton_checks.py")
    hidden = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"} if device == "cpu" else {}
    output = python(script, device, **hidden)
    assert output.count("has passed") == script.read_text().count("\ndef check_")


def test_the_gpus_code_moves_16_bytes_at_once_and_orders_them(tmp_path):
    settings = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    ptx = python("-c", COMPILE, cwd=SOURCE / "examples/python", **settings)
    puts = [match.start() for match in re.finditer(r"st\.global\.v4\.b32", ptx)]
    assert len(puts) == 3  # To each rank, and the result.
    exchange = ptx[puts[1] : puts[2]]
    assert re.search(
        r"barrier\.red.*st\.release\.sys.*ld\.acquire\.sys.*barrier\.red", exchange, re.S
    )
    assert ptx.count("ld.global.v4.b32") == 3
