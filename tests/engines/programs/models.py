"""The models, the prompts, and what transformers makes of them in one process."""

import torch
from huggingface_hub import snapshot_download

PROMPTS = [[464, 3139, 286, 4881, 318], [7454, 2402, 257, 640, 11, 612, 373, 257, 1310]]
NEW_TOKENS = 8


def gpt2():
    files = ["config.json", "model.safetensors", "tokenizer*.json"]
    return snapshot_download("openai-community/gpt2", allow_patterns=files)


def tiny_llama():
    """With random weights. SGLang cannot cut GPT-2 into stages."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
    config = LlamaConfig(num_hidden_layers=4, vocab_size=8192, initializer_range=0.1, **sizes)
    LlamaForCausalLM(config).save_pretrained("llama")
    return "llama"


def tiny_mixtral():
    """With random weights."""
    from transformers import MixtralConfig, MixtralForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 128, "num_local_experts": 4}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 64}
    config = MixtralConfig(
        num_hidden_layers=2, vocab_size=8192, initializer_range=0.1, **sizes, **heads
    )
    MixtralForCausalLM(config).save_pretrained("mixtral")
    return "mixtral"


@torch.no_grad()
def greedy_tokens(folder):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    answers = []
    for prompt in PROMPTS:
        tokens = list(prompt)
        for _ in range(NEW_TOKENS):
            tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
        answers.append(tokens[len(prompt) :])
    return answers
