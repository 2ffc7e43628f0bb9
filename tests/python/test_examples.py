"""The examples, and the manual's Python, as they are written."""

import os
import re
import subprocess
import sys

import pytest
import symmem
import torch
import torch.distributed as dist
from ranks import SOURCE, launch, ranks

transformers = pytest.importorskip("transformers")
sys.path.append(str(SOURCE / "examples/python"))
from generate import ShardedGpt2  # noqa: E402

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
PROMPT = "The fastest way to add numbers is"
TOKENS = 12


@pytest.fixture(scope="session")
def model_folder():
    name = os.environ.get("SYMMEM_TEST_MODEL", "distilbert/distilgpt2")
    if os.path.isdir(name):  # noqa: PTH112
        return name
    # In another process, so that this one stays safe to fork.
    files = ["config.json", "model.safetensors", "tokenizer.json"]
    fetch = (
        f"print(__import__('huggingface_hub').snapshot_download({name!r}, allow_patterns={files}))"
    )
    result = subprocess.run([sys.executable, "-c", fetch], capture_output=True, text=True)
    if result.returncode != 0:
        pytest.skip(f"cannot download {name}: {result.stderr.splitlines()[-1]}")
    return result.stdout.strip()


def torchrun(device, count, *arguments):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"} if device == "cpu" else {}
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = subprocess.run(
        [*command, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=280,
        env=os.environ | hidden,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@ranks(4, backend="symmem")
def test_any_number_of_ranks_generates_what_transformers_does(world, model_folder):
    model = transformers.GPT2LMHeadModel.from_pretrained(model_folder).to(world.device)
    prompt = transformers.AutoTokenizer.from_pretrained(model_folder)(PROMPT).input_ids
    if world.rank == 0:
        ids = torch.tensor([prompt], device=world.device)
        expected = model.generate(
            ids, max_new_tokens=TOKENS, min_new_tokens=TOKENS, do_sample=False
        )
    for size in (1, 2, 3, 4):
        group = dist.new_group(list(range(size)))
        if world.rank < size:
            tokens = ShardedGpt2(model, group).generate(prompt, TOKENS, group)
        if world.rank == 0:
            assert prompt + tokens == expected[0].tolist()
        world.meet()


@pytest.mark.parametrize("device", DEVICES)
def test_generation_reports_its_speed(device, model_folder):
    script = SOURCE / "examples/python/generate.py"
    output = torchrun(device, 2, script, "--model", model_folder, "--tokens", 4)
    assert output.startswith(PROMPT + " ")
    assert re.search(rf"\d tokens a second; 2 ranks on {device}$", output)


@pytest.mark.parametrize("device", DEVICES)
def test_a_triton_kernel_sums_torchs_tensors(device):
    pytest.importorskip("triton")
    output = torchrun(device, 2, SOURCE / "examples/python/triton_all_reduce.py")
    assert output.count("has the sum") == 2


def python_of(page):
    blocks = re.findall(r"^```python\n(.*?)^```", (SOURCE / page).read_text(), re.M | re.S)
    assert blocks
    return "\n".join(blocks)


@pytest.mark.parametrize("page", ["README.md", "docs/reference/python.md"])
def test_the_manuals_python_runs(page):
    result = launch(2, "-c", python_of(page))
    assert result.returncode == 0, result.stderr


def test_the_tutorials_python_prints_what_the_page_shows():
    script = SOURCE / "tests/docs/follow_tutorial.py"
    subprocess.run([sys.executable, script, symmem.get_prefix(), "python"], check=True)


@pytest.mark.parametrize("page", ["pytorch", "suspend"])
@pytest.mark.parametrize("device", DEVICES)
def test_the_manuals_pytorch_runs(device, page, tmp_path):
    (tmp_path / "page.py").write_text(python_of(f"docs/how-to/{page}.md"))
    torchrun(device, 2, tmp_path / "page.py")
