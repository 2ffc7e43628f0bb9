"""Tensor-parallel text generation with a pretrained GPT-2.

torchrun --standalone --nproc-per-node 2 generate.py --model openai-community/gpt2
"""

import argparse
import time
from dataclasses import dataclass
from typing import Any

import symmem.torch  # Registers the backend "symmem".
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer


@dataclass
class Linear:
    weight: Tensor
    bias: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return torch.addmm(self.bias, x, self.weight)


class Block:
    """This rank's heads and hidden units of one layer."""

    def __init__(self, layer: Any, heads: int, group: dist.ProcessGroup) -> None:
        rank, ranks = group.rank(), group.size()

        def columns(linear: Any, sections: int) -> Linear:
            def part(tensor: Tensor) -> Tensor:
                parts = torch.unflatten(tensor, -1, (sections, ranks, -1))
                return parts[..., rank, :].flatten(-2).clone()

            return Linear(part(linear.weight), part(linear.bias))

        def rows(linear: Any) -> Linear:
            # The partial products are summed, so only one of them has the bias.
            return Linear(linear.weight.chunk(ranks)[rank].clone(), linear.bias * (rank == 0))

        self.heads = heads // ranks
        self.norms = layer.ln_1, layer.ln_2
        self.qkv, self.attention_out = columns(layer.attn.c_attn, 3), rows(layer.attn.c_proj)
        self.up, self.down = columns(layer.mlp.c_fc, 1), rows(layer.mlp.c_proj)

    def attend(self, x: Tensor, cache: list[Tensor]) -> Tensor:
        projected = self.qkv(self.norms[0](x)).view(len(x), 3, self.heads, -1).permute(1, 2, 0, 3)
        is_prompt = not cache
        cache[:] = [torch.cat([*cache, projected[1:]], dim=2)]
        keys, values = cache[0]
        mixed = functional.scaled_dot_product_attention(
            projected[0], keys, values, is_causal=is_prompt
        )
        return self.attention_out(mixed.transpose(0, 1).flatten(1))

    def feed_forward(self, x: Tensor) -> Tensor:
        return self.down(functional.gelu(self.up(self.norms[1](x)), approximate="tanh"))


class ShardedGpt2:
    def __init__(self, model: Any, group: dist.ProcessGroup) -> None:
        if model.config.model_type != "gpt2":
            raise SystemExit(f"the model is a {model.config.model_type}; use a GPT-2")
        if model.config.n_head % group.size() != 0:
            raise SystemExit(f"use a number of ranks that divides {model.config.n_head} heads")
        body = model.requires_grad_(False).transformer
        self.embedding, self.position, self.norm = body.wte, body.wpe, body.ln_f
        self.blocks = [Block(layer, model.config.n_head, group) for layer in body.h]
        vocabulary = body.wte.weight.tensor_split(group.size())
        self.words = vocabulary[group.rank()]
        self.first_word = sum(len(part) for part in vocabulary[: group.rank()])

    def next_token(
        self, tokens: Tensor, start: int, caches: list[list[Tensor]], group: dist.ProcessGroup
    ) -> Tensor:
        def summed(partial: Tensor) -> Tensor:
            dist.all_reduce(partial, group=group)
            return partial

        x = self.embedding(tokens) + self.position.weight[start : start + len(tokens)]
        for block, cache in zip(self.blocks, caches, strict=True):
            x = x + summed(block.attend(x, cache))
            x = x + summed(block.feed_forward(x))
        score, word = (self.words @ self.norm(x[-1])).max(0)
        candidates = [x.new_empty(2) for _ in range(group.size())]
        dist.all_gather(candidates, torch.stack([score, word + self.first_word]), group=group)
        scores, words = torch.stack(candidates).unbind(1)
        return words[scores.argmax(keepdim=True)].long()

    @torch.no_grad()
    def generate(self, prompt: list[int], count: int, group: dist.ProcessGroup) -> list[int]:
        """Greedy."""
        if not 0 < len(prompt) <= len(self.position.weight) - count:
            raise SystemExit(f"use a prompt, and at most {len(self.position.weight)} tokens in all")
        caches: list[list[Tensor]] = [[] for _ in self.blocks]
        made = [self.next_token(torch.tensor(prompt, device=self.words.device), 0, caches, group)]
        for position in range(len(prompt), len(prompt) + count - 1):
            made.append(self.next_token(made[-1], position, caches, group))
        return torch.cat(made).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="openai-community/gpt2", help="a hub name or a folder")
    parser.add_argument("--prompt", default="The fastest way to add numbers is")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--backend", default="symmem")
    arguments = parser.parse_args()

    gpus = torch.cuda.device_count()
    device = torch.device("cuda", symmem.local_rank() % gpus) if gpus else torch.device("cpu")
    dist.init_process_group(arguments.backend)
    group = dist.group.WORLD
    assert group is not None
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    pretrained: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    model = ShardedGpt2(pretrained.to(device), group)

    prompt = tokenizer(arguments.prompt).input_ids
    model.generate(prompt, 1, group)  # The first call sets up.
    start = time.perf_counter()
    tokens = model.generate(prompt, arguments.tokens, group)
    seconds = time.perf_counter() - start
    dist.barrier()  # A GPU's errors come out here at the latest.
    if group.rank() == 0:
        print(tokenizer.decode(prompt + tokens))
        print(f"{len(tokens) / seconds:.1f} tokens a second; {group.size()} ranks on {device.type}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
