"""Serves GPT-2 in each layout, kills a rank in a step, and writes what happened to report.json."""

import json
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import models

# The victim is the rank that does not give out the tokens. Spawned workers load the plugin
# themselves, and forked ones save the time of importing vLLM.
LAYOUTS = {
    "tensor": ({"tensor_parallel_size": 2}, 1, "spawn"),
    "pipeline": ({"pipeline_parallel_size": 2, "enforce_eager": True}, 0, "fork"),
}


def doom(worker, rank):
    import vllm_stand_ins

    if worker.rank == rank:
        vllm_stand_ins.before_attention.append(lambda: os.kill(os.getpid(), signal.SIGKILL))


def serve(folder, layout):
    from vllm import LLM, ModelRegistry, SamplingParams
    from vllm.model_executor.models.gpt2 import GPT2LMHeadModel
    from vllm.v1.executor import multiproc_executor

    options, victim, start_method = LAYOUTS[layout]
    multiproc_executor.get_mp_context = lambda: multiprocessing.get_context(start_method)
    # Otherwise vLLM starts a process only to import it.
    ModelRegistry.register_model("GPT2LMHeadModel", GPT2LMHeadModel)
    llm = LLM(
        folder,
        dtype="float32",
        max_model_len=64,
        max_num_seqs=2,
        max_num_batched_tokens=64,
        skip_tokenizer_init=True,
        kv_cache_memory_bytes=1 << 27,
        compilation_config={"custom_ops": ["none"]},
        kernel_config={"enable_jit_warmup": False},
        **options,
    )
    prompts = [{"prompt_token_ids": prompt} for prompt in models.PROMPTS]
    greedy = SamplingParams(temperature=0, max_tokens=models.NEW_TOKENS, detokenize=False)
    print(f"<{layout}>")
    answers = llm.generate(prompts, greedy, use_tqdm=False)
    print(f"</{layout}>")
    report = {"tokens": [list(answer.outputs[0].token_ids) for answer in answers]}

    llm.collective_rpc(doom, args=(victim,))
    start = time.monotonic()
    try:
        llm.generate(prompts, greedy, use_tqdm=False)
    except Exception as error:
        report |= {"error": str(error), "seconds": time.monotonic() - start, "victim": victim}
    return report


if __name__ == "__main__":
    folder = models.gpt2()
    report = {layout: serve(folder, layout) for layout in sys.argv[1:]}
    Path("report.json").write_text(json.dumps(report | {"expected": models.greedy_tokens(folder)}))
