"""Torch prefills, JAX decodes on the same pages, and Torch finishes: `python examples/hand_over.py "A prompt"`.

It needs the `transformers` and `models` extras.
"""

import argparse
from typing import Any

import jax
import torch
import transformers

import jaxattn as ja
from jaxattn.bridge.hf import PagedCache
from jaxattn.models.checkpoint import Checkpoint
from jaxattn.models.config import Config
from jaxattn.models.llama import Llama

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load(name: str = MODEL) -> tuple[Any, Any, Llama]:
    """The tokenizer, and the same weights in both frameworks."""
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="jaxattn")
    checkpoint = Checkpoint(name)
    llama = Llama.load(Config.from_json(checkpoint.json("config.json")), checkpoint.tensors(), "float32")
    return tokenizer, model.to(device), llama.scanned()


def encode(tokenizer: Any, prompts: list[str]) -> Any:
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")


def decode(cache: ja.KVCache, llama: Llama, batch: ja.Batch, tokens: jax.Array) -> tuple[ja.KVCache, jax.Array]:
    cache, logits = llama(cache, batch, tokens)
    return cache, logits.argmax(-1)


def hand_over(model: Any, llama: Llama, cache: PagedCache, inputs: Any, count: int) -> torch.Tensor:
    """Add one token from Torch's prefill, `count` from JAX, and `count` from Torch again."""

    def torch_turn(tokens: torch.Tensor, count: int) -> torch.Tensor:
        mask = torch.nn.functional.pad(inputs.attention_mask, (0, tokens.shape[1] - inputs.input_ids.shape[1]), value=1)
        settings = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
        return model.generate(tokens, attention_mask=mask, cache=cache, **settings)

    tokens = torch_turn(inputs.input_ids, 1)
    last = tokens[:, -1].int().cpu().numpy()
    for _ in range(count):
        last = jax.device_get(cache.shared.step(decode, llama, cache.extend(1), last))
        tokens = torch.cat([tokens, tokens.new_tensor(last)[:, None]], dim=1)
    return torch_turn(tokens, count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=["Explain gravity in one sentence."])
    prompts = parser.parse_args().prompts
    count = 12  # tokens in each turn after the prefill
    tokenizer, model, llama = load()
    inputs = encode(tokenizer, prompts).to(model.device)
    start = inputs.input_ids.shape[1]
    cache = PagedCache(model, batch_size=len(prompts), max_length=start + 2 * count)
    for row in hand_over(model, llama, cache, inputs, count):
        turns = zip(("Torch", "JAX", "Torch"), row[start:].split([1, count, count]), strict=True)
        print(" ".join(f"[{name}] {tokenizer.decode(part).strip()}" for name, part in turns))


if __name__ == "__main__":
    main()
