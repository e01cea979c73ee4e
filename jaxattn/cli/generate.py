"""`jaxattn generate`: size an engine for a list of prompts, and run it."""

import argparse
import importlib.util
import json
import os
import sys
import time
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from tqdm import tqdm

from jaxattn.attention.problems import paged_problem
from jaxattn.backends.registry import BACKENDS
from jaxattn.backends.selection import choose
from jaxattn.backends.target import current_target
from jaxattn.cache.batch import Batch
from jaxattn.cache.kv_cache import KVCache
from jaxattn.cli.prompts import read_prompts
from jaxattn.core.pool import DTYPE_NAMES
from jaxattn.engine.engine import PAGE_SIZE, Engine, Settings, check_prompt
from jaxattn.engine.scheduler import Request
from jaxattn.models import parallel
from jaxattn.models.checkpoint import Checkpoint
from jaxattn.models.config import Config
from jaxattn.models.llama import Llama
from jaxattn.models.tokenizer import Tokenizer
from jaxattn.serving.sampling import check_sampling

_DRAFTS = 4  # for a draft model, unless --speculate says
# About what a CPU copies in the time that XLA takes to compile one more layer for it.
_BYTES_PER_LAYER_COMPILED = 25 * 10**9


def note(*words: str) -> None:
    print(*words, file=sys.stderr, flush=True)


def generate(args: argparse.Namespace) -> bool:
    """Whether every prompt was served. Whatever can be refused is refused before the weights are fetched."""
    texts = _texts(args)
    check_sampling(args.temperature, args.top_p)
    if args.top_p < 1 and not args.temperature:
        raise ValueError("--top-p needs a --temperature above 0")
    if args.draft_model and args.speculate == 0:
        raise ValueError("--draft-model needs a --speculate of at least 1")
    _prepare_transformers()
    mesh = parallel.make_mesh(args.tensor_parallel) if args.tensor_parallel > 1 else None
    target = current_target()
    backend = choose(args.backend, target).require()
    dtype = args.dtype or ("float32" if target.platform == "cpu" and BACKENDS[backend].float32 else "bfloat16")
    checkpoints = [Checkpoint(name) for name in (args.model, args.draft_model) if name]
    configs = [Config.from_json(checkpoint.json("config.json")) for checkpoint in checkpoints]
    backends = [_backend_for(args, config, dtype) for config in configs]  # a draft model must have one too
    for config in configs:
        parallel.check_divisible(config, args.tensor_parallel)
    tokenizer = Tokenizer(checkpoints[0])
    if args.draft_model:
        same_size = configs[1].vocab_size == configs[0].vocab_size
        if not same_size or Tokenizer(checkpoints[1]).vocabulary != tokenizer.vocabulary:
            raise ValueError(f"the draft model {args.draft_model!r} does not have the vocabulary of {args.model!r}")
    admitted = _admit(configs[0], [tokenizer.encode(text, chat=args.chat) for text in texts], args.max_new_tokens)
    if not admitted:
        return False

    prompts = list(admitted.values())
    settings = settings_for(args, prompts, checkpoints[0].stop_tokens())
    models = [_load(config, each, dtype, mesh) for config, each in zip(configs, checkpoints, strict=True)]
    if target.platform == "cpu":
        models = [m.scanned() if _is_short_job(m, settings, prompts, args.max_new_tokens) else m for m in models]
    engine = Engine(models[0], settings, draft=models[1] if args.draft_model else None)
    requests: dict[int, Request] = {}
    for index, prompt in admitted.items():
        try:
            requests[index] = engine.add(prompt, args.max_new_tokens, seed=_seed(args.seed, index))
        except ValueError as error:
            note(f"jaxattn: error: prompt {index + 1} is refused: {error}")
    if not requests:
        return False
    note(f"Loaded {args.model} in {dtype}. Compiling for {target.name}...")
    engine.compile(cascade=engine.would_cascade([request.tokens for request in requests.values()]))
    seconds = _serve(engine, list(requests.values()))

    served = 0
    for index, request in requests.items():
        if request.ended == "not finite":
            note(f"jaxattn: error: the model's logits for prompt {index + 1} are not finite")
            continue
        served += 1
        text = tokenizer.decode(request.generated)
        record = {"prompt": texts[index], "token_ids": request.generated, "text": text}
        print(json.dumps(record) if args.json else f"> {texts[index]}\n{text}\n", flush=True)
    if events := [f"{name}: {count}" for name, count in engine.counts.items() if count]:
        note("; ".join(events).capitalize())
    count = sum(len(request.generated) for request in requests.values())
    speed = f"{count} new tokens in {seconds:.1f} s, {count / seconds:.1f} tokens/s"
    note(f"Backend {backends[0]} on {target.name}: {speed}")
    return served == len(texts)


def settings_for(args: argparse.Namespace, prompts: Sequence[Sequence[int]], stop_tokens: frozenset[int]) -> Settings:
    """The smallest engine that serves the prompts without waiting for pages, unless the flags say otherwise."""
    default_drafts = _DRAFTS if args.draft_model else 0
    speculate = min(args.speculate or default_drafts, args.max_new_tokens, args.chunk_size)
    requests = min(args.max_requests, len(prompts))
    lengths = sorted(len(prompt) + args.max_new_tokens for prompt in prompts)
    # A step is padded to one of two sizes: what decoding needs, or a whole chunk.
    decoding = min(requests * (speculate + 1), args.chunk_size) if args.max_new_tokens > 1 else 0
    chunk = max(min(args.chunk_size, sum(map(len, prompts))), decoding)
    return Settings(
        num_pages=args.num_pages or sum(-(-length // PAGE_SIZE) for length in lengths[-requests:]),
        max_length=lengths[-1],
        max_requests=requests,
        token_buckets=(decoding or chunk, chunk),
        num_host_pages=args.host_pages or 0,
        prefix_caching=args.prefix_caching,
        speculate=speculate,
        temperature=args.temperature,
        top_p=args.top_p,
        stop_tokens=stop_tokens,
        kv_dtype=DTYPE_NAMES[args.kv_dtype],
        backend=args.backend,
    )


def _prepare_transformers() -> None:
    """Keep its advice, such as to install Torch, off standard error. It reads the variable as it is imported."""
    if importlib.util.find_spec("transformers") is None:
        raise NotImplementedError('transformers is missing; install jaxattn with its "models" extra')
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")


def _load(config: Config, checkpoint: Checkpoint, dtype: str, mesh: Mesh | None) -> Llama:
    if mesh is None:
        return Llama.load(config, checkpoint.tensors(), dtype)
    with jax.default_device(jax.local_devices(backend="cpu")[0]):  # it may not fit on one of the devices
        model = Llama.load(config, checkpoint.tensors(), dtype)
    return parallel.shard(model, mesh)


def _texts(args: argparse.Namespace) -> list[str]:
    texts = list(args.prompts)
    for file in args.files:
        more, unused = read_prompts(file)
        texts += more
        if unused:
            note(f"jaxattn: warning: these fields of {file} are not used: {', '.join(sorted(unused))}")
    return texts


def _admit(config: Config, prompts: list[list[int]], max_new_tokens: int) -> dict[int, list[int]]:
    """Those that the model can take, by their places in the list. The others are reported."""
    admitted = {}
    for index, prompt in enumerate(prompts):
        try:
            check_prompt(config, prompt, max_new_tokens, config.max_length)
            admitted[index] = prompt
        except ValueError as error:
            note(f"jaxattn: error: prompt {index + 1} {error}")
    return admitted


def _seed(seed: int, index: int) -> int:
    """Prompts get unrelated streams, so that a repeated one gets different answers."""
    return int(np.random.SeedSequence([seed, index]).generate_state(1)[0])


def _backend_for(args: argparse.Namespace, config: Config, dtype: str) -> str:
    stored = DTYPE_NAMES[args.kv_dtype] or dtype
    cache = jax.eval_shape(lambda: KVCache.zeros(1, PAGE_SIZE, config.num_kv_heads, config.head_dim, dtype=stored))
    q = np.zeros((1, config.num_heads, config.head_dim), jnp.dtype(dtype))
    return choose(args.backend, current_target(), paged_problem(q, cache, Batch([0, 1], [1], [[0]]))).require()


def _is_short_job(model: Llama, settings: Settings, prompts: Sequence[Sequence[int]], max_new_tokens: int) -> bool:
    """Whether a CPU finishes sooner with `model.scanned()`, which compiles one layer but copies weights as it runs."""
    chunks = sum(map(len, prompts)) // max(settings.token_buckets)
    steps = chunks + max_new_tokens * -(-len(prompts) // settings.max_requests)
    layer_bytes = sum(x.nbytes for x in jax.tree.leaves(model.layers)) // model.config.num_layers
    return steps * layer_bytes < _BYTES_PER_LAYER_COMPILED


def _serve(engine: Engine, requests: list[Request]) -> float:
    """Returns the seconds that it took."""

    def progress(request: Request) -> int:
        if request.ended:
            return request.prompt_len + request.max_new_tokens
        if request.generated:
            return len(request.tokens)
        return request.lease.length if request.lease else 0

    total = sum(request.prompt_len + request.max_new_tokens for request in requests)
    start = time.perf_counter()
    with tqdm(total=total, unit="token", desc="Generating", mininterval=0.2 if sys.stderr.isatty() else 5) as bar:
        for _ in engine.steps():
            bar.update(max(sum(map(progress, requests)) - bar.n, 0))
    return time.perf_counter() - start
