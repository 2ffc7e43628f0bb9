"""Serves a model in a layout, writes report.json, and kills a rank. SGLang then kills itself."""

import json
import sys
import threading
from pathlib import Path

import models
import psutil

LAYOUTS = {"tensor": (models.gpt2, {"tp_size": 2}), "pipeline": (models.tiny_llama, {"pp_size": 2})}


def kill_second_rank():
    for process in psutil.Process().children(recursive=True):
        if "scheduler" in (title := "".join(process.cmdline())) and title.endswith("P1"):
            process.kill()


if __name__ == "__main__":
    import sglang

    make_model, options = LAYOUTS[sys.argv[1]]
    folder = make_model()
    engine = sglang.Engine(
        model_path=folder,
        device="cpu",
        dtype="float32",
        attention_backend="torch_native",
        sampling_backend="pytorch",
        grammar_backend="none",
        disable_overlap_schedule=True,
        skip_tokenizer_init=True,
        max_total_tokens=2048,
        max_running_requests=2,
        log_level="info",
        **options,
    )
    greedy = {"temperature": 0, "max_new_tokens": models.NEW_TOKENS, "ignore_eos": True}
    print("<generation>")
    answers = engine.generate(input_ids=models.PROMPTS, sampling_params=greedy)
    print("</generation>")
    tokens = [answer["output_ids"] for answer in answers]
    report = {"tokens": tokens, "expected": models.greedy_tokens(folder)}
    Path("report.json").write_text(json.dumps(report))

    threading.Timer(0.5, kill_second_rank).start()
    engine.generate(input_ids=models.PROMPTS, sampling_params=greedy | {"max_new_tokens": 900})
