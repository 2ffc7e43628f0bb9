"""The plugin in real vLLM."""

import json
import os
import re

import pytest
import symmem

LAYERS, STEPS = 12, 8
# The last check of each pair of processes leaves its groups failed.
CHECKS = ["communicator,graphs,fusion,experts,steps", "stages"]
TENSOR = "tp", {"all_reduce": 2 * 2 * LAYERS * STEPS, "all_gather": 2 * STEPS}
PIPELINE = "pp", {"send": STEPS, "receive": STEPS, "broadcast": 2 * STEPS, "barrier": STEPS}


def serve(run, folder, layouts, *others):
    """Checks GPT-2 in the layouts. Gives the log, and a reader of the run's files."""
    # The library's own log shows what it carried.
    log = run("vllm", "-m", "vllm_generate", *layouts, *others, SYMMEM_LOG="debug")

    def read(name):
        return json.loads((folder / f"{name}.json").read_text())

    rest = log
    for layout, (group, calls) in layouts.items():
        start, _, rest = rest.partition(f"<{layout}>")
        assert len(re.findall(rf"carries the cpu collectives of .*{group}:0 \(2 ranks", start)) == 1
        assert_carried(rest[: rest.index(f"</{layout}>")], calls)
        outcome = read(layout)
        assert outcome["tokens"] == read("expected")["gpt2"]
        assert re.search(rf"rank {outcome['victim']} has died", outcome["error"])
        assert outcome["seconds"] < 10
    return rest, read


def assert_carried(log, calls):
    for name, least in calls.items():
        assert len(re.findall(rf"symmem.*\b{name}\b", log)) >= least, name


def test_gpt2_has_transformers_tokens_and_a_killed_rank_is_named(run, tmp_path):
    serve(run, tmp_path, {"tensor": TENSOR, "pipeline": PIPELINE})


def test_compiled_invariant_and_expert_parallel_models_have_them_too(run, tmp_path):
    log, read = serve(run, tmp_path, {"compiled": TENSOR, "invariant": TENSOR}, "experts")
    assert [read("experts0"), read("experts1")] == read("expected")["mixtral"]
    assert_carried(log[log.index("<experts>") :], {"dispatch": 4 * STEPS, "combine": 4 * STEPS})


def test_vllms_layers_run_on_symmem(run):
    log = run("vllm", "-m", "vllm_layers", *CHECKS)
    assert log.count("has passed on cpu") == 2 * len(",".join(CHECKS).split(","))


@pytest.mark.skipif(not symmem.is_cuda_available(), reason="no GPU")
def test_vllms_layers_run_on_symmem_in_graphs(run):
    on_gpu = {"VLLM_TARGET_DEVICE": "cuda", "VLLM_DISABLE_PYNCCL": "1"}
    on_gpu["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Or importing Inductor rules out a fork.
    on_gpu["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1")
    log = run("vllm", "-m", "vllm_layers", *CHECKS, **on_gpu)
    assert log.count("has passed on cuda") == 2 * len(",".join(CHECKS).split(","))
