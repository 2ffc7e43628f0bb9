"""The plugin in real vLLM."""

import json
import os
import re

import pytest
import symmem

LAYERS, STEPS = 12, 8
CHECKS = ["communicator", "graphs", "fusion", "experts", "steps"]


def test_gpt2_has_transformers_tokens_and_a_killed_rank_is_named(run, tmp_path):
    # The library's own log shows what it carried.
    log = run("vllm", "-m", "vllm_generate", "pipeline", "tensor", SYMMEM_LOG="debug")
    report = json.loads((tmp_path / "report.json").read_text())
    for layout, group, calls in [
        ("tensor", "tp", {"all_reduce": 2 * 2 * LAYERS * STEPS, "all_gather": 2 * STEPS}),
        ("pipeline", "pp", {"send": STEPS, "receive": STEPS, "broadcast": 2 * STEPS}),
    ]:
        outcome = report[layout]
        assert outcome["tokens"] == report["expected"]
        assert len(re.findall(rf"carries the cpu collectives of .*{group}:0 \(2 ranks\)", log)) == 1
        generation = log[log.index(f"<{layout}>") : log.index(f"</{layout}>")]
        for name, least in calls.items():
            assert len(re.findall(rf"symmem.*\b{name}\b", generation)) >= least, name
        assert re.search(rf"rank {outcome['victim']} has died", outcome["error"])
        assert outcome["seconds"] < 10


def test_vllms_layers_run_on_symmem(run):
    log = run("vllm", "-m", "vllm_layers", *CHECKS)
    assert log.count("has passed on cpu") == 2 * len(CHECKS)


@pytest.mark.skipif(not symmem.is_cuda_available(), reason="no GPU")
def test_vllms_layers_run_on_symmem_in_graphs(run):
    on_gpu = {"VLLM_TARGET_DEVICE": "cuda", "VLLM_DISABLE_PYNCCL": "1"}
    on_gpu["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Or importing Inductor rules out a fork.
    on_gpu["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1")
    log = run("vllm", "-m", "vllm_layers", *CHECKS, **on_gpu)
    assert log.count("has passed on cuda") == 2 * len(CHECKS)
