"""The engine beside `transformers`' batched `generate`, on a CPU: `python -m benchmarks.serving`.

Both take the same 32 prompts, model and dtype, and make the same number of greedy tokens for each. Loading and
compiling are not timed, and prefix caching is off. It exits with status 1 if the tokens differ or the target is missed.
"""

import argparse
import sys

import numpy as np
import torch
import transformers

from jaxattn.cli.commands import DEFAULT_MODEL
from jaxattn.engine.engine import PAGE_SIZE, Engine, Settings
from jaxattn.models.checkpoint import Checkpoint
from jaxattn.models.config import Config
from jaxattn.models.llama import Llama
from jaxattn.tuning.timing import interleaved

TARGET = 1.5  # our speed over theirs
PROMPTS = 32
NEW_TOKENS = 32
_TEXT = "A paged cache keeps keys and values in blocks, so that requests of any length can share one pool of memory. "


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL, padding_side="left")
    words = tokenizer(_TEXT * 20)["input_ids"]
    lengths = np.random.default_rng(0).permutation(np.geomspace(8, 256, PROMPTS).round().astype(int))
    prompts = [words[start : start + length] for start, length in enumerate(lengths)]

    theirs = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    theirs.generation_config.eos_token_id = None
    padded = tokenizer.pad({"input_ids": prompts}, return_tensors="pt")

    checkpoint = Checkpoint(DEFAULT_MODEL)
    model = Llama.load(Config.from_json(checkpoint.json("config.json")), checkpoint.tensors(), "float32")
    longest = int(lengths.max()) + NEW_TOKENS
    settings = Settings(
        num_pages=PROMPTS * -(-longest // PAGE_SIZE),
        max_length=longest,
        max_requests=PROMPTS,
        token_buckets=(PROMPTS, 128),
        prefix_caching=False,
    )
    engine = Engine(model, settings)
    tokens = {}

    def run_ours() -> None:
        requests = [engine.add(prompt, NEW_TOKENS) for prompt in prompts]
        list(engine.steps())
        tokens["jaxattn"] = [request.generated for request in requests]

    def run_theirs() -> None:
        ids = theirs.generate(**padded, do_sample=False, max_new_tokens=NEW_TOKENS)
        tokens["transformers"] = ids[:, -NEW_TOKENS:].tolist()

    seconds = interleaved({"jaxattn": run_ours, "transformers": run_theirs}, rounds)
    for name, taken in seconds.items():
        print(f"{name:13}{PROMPTS * NEW_TOKENS / taken:7.1f} new tokens/s  ({taken:.1f} s)")
    ratio = seconds["transformers"] / seconds["jaxattn"]
    same = tokens["jaxattn"] == tokens["transformers"]
    verdict = "agree" if same else "DIFFER"
    print(f"{ratio:.2f}x (target {TARGET}x), on {lengths.sum()} prompt tokens; the tokens {verdict}")
    return 0 if same and ratio >= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
