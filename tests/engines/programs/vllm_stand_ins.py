"""The CPU kernels that vLLM's CUDA wheel lacks, in torch, as far as greedy decoding needs them.

None of them communicates. `requests[i]` is the place in the runner's state of the batch's request
i, whose tokens are those from `bounds[i]` to `bounds[i + 1]`.
"""

import torch

#: What the next attention calls first. It is the one layer that compiled code leaves to Python.
before_attention = []


def owners(requests, bounds):
    """For each of the batch's tokens: its request's place, and its index within this step."""
    bounds = bounds[: len(requests) + 1].long()
    rows = torch.repeat_interleave(bounds.diff())
    return requests.long()[rows], torch.arange(len(rows)) - bounds[rows]


def gather_block_table_cpu(tables, output, requests, *_):
    output[: len(requests)] = tables[requests.long()]


def compute_slot_mapping_cpu(tables, slots, requests, bounds, positions, size, is_on, padding):
    slots.fill_(padding)
    if is_on:
        places, _ = owners(requests, bounds)
        at = positions[: len(places)]
        slots[: len(places)] = tables[places, at // size] * size + at % size


def prepare_prefill_inputs_cpu(ids, _next, requests, bounds, history, prompt_lengths, computed):
    places, steps = owners(requests, bounds)
    is_prompt = computed[places] < prompt_lengths[places]
    ids[: len(places)][is_prompt] = history[places, computed[places] + steps][is_prompt]


def prepare_pos_seq_lens_cpu(requests, bounds, computed, positions, lengths):
    places, steps = owners(requests, bounds)
    positions[: len(places)] = computed[places] + steps
    lengths.zero_()[: len(requests)] = computed[requests.long()] + bounds.diff()[: len(requests)]


def combine_sampled_and_draft_tokens_cpu(ids, requests, sampled, bounds, lengths, prompts, *_):
    places, lasts = requests.long(), bounds[1 : len(requests) + 1].long() - 1
    is_decoding = lengths[: len(places)] > prompts[places]
    ids[lasts[is_decoding]] = sampled.flatten()[places[is_decoding]].to(ids.dtype)
    return lasts


def post_update_cpu(requests, computed, last, _, sampled, counts, rejected, bounds, history, ends):
    rows = torch.nonzero(requests >= 0).flatten()
    steps = 0 if bounds is None else bounds.diff()[rows]
    computed[requests[rows].long()] += steps - rejected[rows]
    rows = rows[counts[rows] > 0]
    places, tokens = requests[rows].long(), sampled[rows, 0]
    last.view(-1)[places] = tokens.to(last.dtype)
    history[places, ends[places].long()] = tokens.to(history.dtype)
    ends[places] += 1


def gumbel_sample_cpu(logits, *_):
    return torch.argmax(logits, dim=-1)


def cpu_attn_get_scheduler_metadata(**_):
    pass


def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *_, **__):
    """A cache is [blocks, heads, tokens, width]."""
    is_real, size = slots >= 0, key_cache.shape[2]
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache.transpose(1, 2)[slots[is_real] // size, slots[is_real] % size] = new[: len(slots)][
            is_real
        ]


def cpu_attention_with_kv_cache(query, key_cache, value_cache, output, **given):
    while before_attention:
        before_attention.pop()()
    bounds, size = given["query_start_loc"].tolist(), key_cache.shape[2]
    for row, length in enumerate(given["seq_lens"].tolist()[: len(bounds) - 1]):
        own, past = slice(bounds[row], bounds[row + 1]), torch.arange(length)
        slots = given["block_table"][row, past // size].long(), past % size
        keys, values = key_cache.transpose(1, 2)[slots], value_cache.transpose(1, 2)[slots]
        scores = torch.einsum("qhw,khw->hqk", query[own], keys) * given["scale"]
        is_future = past > past[length - scores.shape[1] :, None]
        weights = scores.masked_fill(is_future, -torch.inf).softmax(-1)
        output[own] = torch.einsum("hqk,khw->qhw", weights, values)


def run_experts(tokens, first, second, weights, ids):
    """Every expert on every token, which a graph can hold. An id of -1 adds nothing."""
    output = torch.zeros_like(tokens)
    for expert in range(len(first)):
        gate, up = (tokens @ first[expert].T).chunk(2, -1)
        result = (torch.nn.functional.silu(gate) * up) @ second[expert].T
        output += (weights * (ids == expert)).sum(1, keepdim=True) * result
    return output


def apply_experts(self, output, hidden_states, w1, w2, topk_weights, topk_ids, expert_map, **_):
    output.copy_(run_experts(hidden_states, w1, w2, topk_weights, expert_map[topk_ids]))


def topk_softmax(weights, ids, _, logits, renormalize, *__, **___):
    scores, chosen = logits.float().softmax(-1).topk(ids.shape[1])
    weights.copy_(scores / scores.sum(-1, keepdim=True) if renormalize else scores)
    ids.copy_(chosen)


def install_experts():
    from vllm import _custom_ops
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

    _custom_ops.topk_softmax = topk_softmax
    CPUUnquantizedExperts.process_weights_after_loading = lambda self, layer: None
    CPUUnquantizedExperts.apply = apply_experts


def install():
    from vllm import _cpu_ops
    from vllm.model_executor.determinism import batch_invariant
    from vllm.platforms import CpuArchEnum, cpu
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

    # The runner for x86 needs Triton for CPUs, which is not on PyPI.
    cpu.CpuPlatform.get_cpu_architecture = staticmethod(lambda: CpuArchEnum.OTHER)
    # That mode's kernels are Triton's. The attention above takes one request at a time.
    batch_invariant.enable_batch_invariant_mode = lambda: None
    CPUAttentionBackend.supports_batch_invariance = staticmethod(lambda: True)
    for kernel in ("init_cpu_memory_env", "gelu_new", "silu_and_mul"):
        setattr(torch.ops._C, kernel, lambda nodes: None)  # Only the first is called.
    for name in set(vars(_cpu_ops)) & set(globals()):
        if "cpu" in name:
            setattr(_cpu_ops, name, globals()[name])
