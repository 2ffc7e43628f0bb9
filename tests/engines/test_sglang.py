"""The plugin in real SGLang."""

import json
import re

import pytest

LAYERS, STEPS = 12, 8
CALLS = {
    "tensor": {"all_reduce": 2 * 2 * LAYERS * STEPS, "all_gather": 2 * STEPS},
    "pipeline": {r"send(_receive)? \(peer 1, \d+ KiB": STEPS, "barrier": 2 * STEPS},
}


@pytest.mark.parametrize("layout", CALLS)
def test_the_model_has_transformers_tokens_and_a_killed_rank_is_named(run, tmp_path, layout):
    # The library's own log shows what it carried.
    settings = {"SYMMEM_LOG": "debug", "TORCHDYNAMO_DISABLE": "1"}
    log = run("sglang", "-m", "sglang_generate", layout, is_killed=True, **settings)
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["tokens"] == report["expected"]
    assert log.count("carries the cpu collectives of") == 1
    generation, _, ending = log.partition("<generation>")[2].partition("</generation>")
    for name, least in CALLS[layout].items():
        assert len(re.findall(rf"^symmem .*\b{name}\b", generation, re.M)) >= least, name
    assert re.search(r"\] symmem: .*rank 1 has died", ending)
