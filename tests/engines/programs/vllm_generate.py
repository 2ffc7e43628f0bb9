"""Serves a model in each named layout, kills a rank in a step, and writes LAYOUT.json.

Processes are forked where they can be, so that vLLM is imported once.
"""

import json
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import models
import vllm_stand_ins
from vllm import LLM, ModelRegistry, SamplingParams, plugins
from vllm.utils.network_utils import get_open_port
from vllm.v1.executor import multiproc_executor

SMALL = {
    "dtype": "float32",
    "max_model_len": 64,
    "max_num_seqs": 2,
    "max_num_batched_tokens": 64,
    "skip_tokenizer_init": True,
    "kv_cache_memory_bytes": 1 << 26,
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
}


def doom(worker, rank):
    if worker.rank == rank:
        vllm_stand_ins.before_attention.append(lambda: os.kill(os.getpid(), signal.SIGKILL))


def generate(llm, prompts):
    greedy = SamplingParams(temperature=0, max_tokens=models.NEW_TOKENS, detokenize=False)
    answers = llm.generate([{"prompt_token_ids": it} for it in prompts], greedy, use_tqdm=False)
    return [list(answer.outputs[0].token_ids) for answer in answers]


def start(folder, start_method="fork", **options):
    multiproc_executor.get_mp_context = lambda: multiprocessing.get_context(start_method)
    return LLM(folder, **SMALL | options)


def serve(layout, folder, victim, **options):
    """The victim is the rank that does not give out the tokens."""
    llm = start(folder, **options)
    print(f"<{layout}>")
    report = {"tokens": generate(llm, models.PROMPTS), "victim": victim}
    print(f"</{layout}>")
    llm.collective_rpc(doom, args=(victim,))
    before = time.monotonic()
    try:
        generate(llm, models.PROMPTS)
    except Exception as error:
        report |= {"error": str(error), "seconds": time.monotonic() - before}
    Path(f"{layout}.json").write_text(json.dumps(report))
    llm.llm_engine.engine_core.shutdown()


def serve_experts(rank, folder, port):
    """One of two data-parallel engines, each with one prompt and half of the experts."""
    ranks = {"VLLM_DP_RANK": rank, "VLLM_DP_RANK_LOCAL": rank, "VLLM_DP_SIZE": 2}
    address = {"VLLM_DP_MASTER_IP": "127.0.0.1", "VLLM_DP_MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in (ranks | address).items()})
    llm = start(folder, enable_expert_parallel=True)
    print("<experts>")
    [tokens] = generate(llm, [models.PROMPTS[rank]])
    Path(f"experts{rank}.json").write_text(json.dumps(tokens))
    llm.llm_engine.engine_core.shutdown()


def in_children(function, *arguments, **options):
    """One for each tuple of arguments."""
    fork = multiprocessing.get_context("fork")
    children = [fork.Process(target=function, args=each, kwargs=options) for each in arguments]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert not any(child.exitcode for child in children)


def main(layouts):
    plugins.load_general_plugins()
    # What the workers would each import. Otherwise vLLM also starts a process only to see a model.
    import vllm.v1.worker.cpu_worker  # noqa: F401
    from vllm.model_executor.models.gpt2 import GPT2LMHeadModel

    ModelRegistry.register_model("GPT2LMHeadModel", GPT2LMHeadModel)
    gpt2 = models.gpt2()
    expected = {"gpt2": models.greedy_tokens(gpt2)}
    for layout in layouts:
        os.environ["VLLM_BATCH_INVARIANT"] = str(int(layout == "invariant"))
        if layout in ("tensor", "invariant"):
            in_children(serve, (layout, gpt2, 1), tensor_parallel_size=2)
        elif layout == "pipeline":
            in_children(serve, (layout, gpt2, 0), pipeline_parallel_size=2)
        elif layout == "compiled":  # Spawned workers load the plugin themselves.
            options = {"tensor_parallel_size": 2, "enforce_eager": False}
            in_children(serve, (layout, gpt2, 1), start_method="spawn", **options)
        else:
            from vllm.model_executor.models.mixtral import MixtralForCausalLM

            ModelRegistry.register_model("MixtralForCausalLM", MixtralForCausalLM)
            vllm_stand_ins.install_experts()
            mixtral, port = models.tiny_mixtral(), get_open_port()
            expected["mixtral"] = models.greedy_tokens(mixtral)
            in_children(serve_experts, (0, mixtral, port), (1, mixtral, port))
    Path("expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    main(sys.argv[1:])
