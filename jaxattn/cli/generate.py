"""`jaxattn generate`: size an engine for a list of prompts, and run it."""

import argparse
import importlib.util
import math
import os
import re
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxattn.attention.problems import paged_problem
from jaxattn.backends.registry import BACKENDS
from jaxattn.backends.selection import choose
from jaxattn.backends.target import current_target
from jaxattn.cache.batch import Batch
from jaxattn.cache.kv_cache import KVCache
from jaxattn.cli import memory, program_cache, shapes
from jaxattn.cli.prompts import Prompt, read_prompts
from jaxattn.cli.results import ResultPrinter, note
from jaxattn.core.pool import DTYPE_NAMES
from jaxattn.core.rules import INT32_MAX
from jaxattn.engine.engine import PAGE_SIZE, Engine, Settings, check_prompt
from jaxattn.engine.scheduler import Request
from jaxattn.models import parallel
from jaxattn.models.calibration import calibrated
from jaxattn.models.caveats import reported
from jaxattn.models.checkpoint import Checkpoint
from jaxattn.models.config import Config
from jaxattn.models.generation import warn_of_unused_settings
from jaxattn.models.llama import Llama
from jaxattn.models.tokenizer import Tokenizer

_DRAFTS = 4  # for a draft model, unless --speculate says
_HOTTEST = 1e30  # all tokens are equally likely by then, and float32 ends soon after


@reported(lambda message: note("jaxattn: warning:", *message.split()))
def generate(args: argparse.Namespace) -> bool:
    """Whether every prompt was served. Whatever can be refused is refused before the weights are fetched."""
    given = _given_prompts(args)
    _check_flags(args)
    _prepare_transformers()
    with program_cache.opened() as programs:
        return _generate(args, given, programs)


def _generate(args: argparse.Namespace, given: list[Prompt], programs: program_cache.ProgramCache | None) -> bool:
    checkpoints = [Checkpoint(name) for name in (args.model, args.draft_model) if name]
    configs = [Config.from_json(checkpoint.json("config.json")) for checkpoint in checkpoints]
    _check_sizes(args, configs)
    mesh = parallel.make_mesh(args.tensor_parallel) if args.tensor_parallel > 1 else None
    target = current_target()
    backend = choose(args.backend, target).require()
    dtype = args.dtype or ("float32" if target.platform == "cpu" and BACKENDS[backend].float32 else "bfloat16")
    backends = [_backend_for(args, config, dtype) for config in configs]  # a draft model must have one too
    tokenizer = Tokenizer(checkpoints[0])
    if args.draft_model:
        same_size = configs[1].vocab_size == configs[0].vocab_size
        if not same_size or Tokenizer(checkpoints[1]).vocabulary != tokenizer.vocabulary:
            raise ValueError(f"the draft model {args.draft_model!r} does not have the vocabulary of {args.model!r}")
    admitted = _admit(args, configs[0], tokenizer, given)
    if not admitted:
        return False

    prompts = list(admitted.values())
    warn_of_unused_settings(checkpoints[0], sampling=args.temperature > 0)
    exact = settings_for(args, prompts, tokenizer.stop_tokens)
    memory.check_caches(exact, configs, dtype, args.tensor_parallel)
    models = [
        _load(config, each, dtype, exact.kv_dtype, mesh) for config, each in zip(configs, checkpoints, strict=True)
    ]
    if target.platform == "cpu":
        models = [model.looped() for model in models]
    memory.check_caches(exact, configs, dtype, args.tensor_parallel)  # again, now beside the weights
    standard = shapes.standard(exact, args, configs[0].max_length)
    # Padding is worth its cost only if the programs are kept. An interpreter would be slowed by a larger cache.
    reusable = programs is not None and not backends[0].endswith("-interpret")
    reusable = reusable and memory.caches_fit_easily(standard, configs, dtype, args.tensor_parallel)
    settings = shapes.for_job(standard, exact) if reusable else exact
    engine = Engine(models[0], settings, draft=models[1] if args.draft_model else None)
    requests: dict[int, Request] = {}
    for index, prompt in admitted.items():
        try:
            requests[index] = engine.add(prompt, args.max_new_tokens, seed=_seed(args.seed, index))
        except ValueError as error:
            _refuse(index, given[index], f"is refused: {error}; give a larger --num-pages")
    if not requests:
        return False
    note(f"Loaded {args.model} in {dtype}. Compiling for {target.name}...")
    engine.prepare(
        cascade=engine.would_cascade([request.tokens for request in requests.values()]),
        check_memory=lambda size: memory.check_step(size, args.tensor_parallel),
    )
    results = ResultPrinter(given, requests, tokenizer.decode, as_json=args.json)
    seconds = results.serve(engine)
    if reusable and programs and programs.stored:
        _compile_for_other_prompts(engine, set(standard.token_buckets) - set(settings.token_buckets))

    if events := [f"{name}: {count}" for name, count in engine.counts.items() if count]:
        note("; ".join(events).capitalize())
    count = sum(len(request.generated) for request in requests.values())
    speed = f"{count} new tokens in {seconds:.1f} s, {count / seconds:.1f} tokens/s"
    note(f"Backend {backends[0]} on {target.name}: {speed}")
    return results.answered == len(given)


def settings_for(args: argparse.Namespace, prompts: Sequence[Sequence[int]], stop_tokens: frozenset[int]) -> Settings:
    """The smallest engine that serves the prompts without waiting for pages, unless the flags say otherwise."""
    default_drafts = _DRAFTS if args.draft_model else 0
    speculate = min(args.speculate or default_drafts, args.max_new_tokens, args.chunk_size)
    requests = min(args.max_requests, len(prompts), args.chunk_size)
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
        temperature=min(args.temperature, _HOTTEST),
        top_p=args.top_p,
        stop_tokens=stop_tokens,
        kv_dtype=DTYPE_NAMES[args.kv_dtype],
        backend=args.backend,
    )


def _compile_for_other_prompts(engine: Engine, sizes: set[int]) -> None:
    """It comes after the answers, so that they do not wait for it."""
    if sizes:
        note("Compiling for other prompts, so that later runs need not...")
        engine.prepare(token_buckets=sorted(sizes))


def _prepare_transformers() -> None:
    """Keep its advice, such as to install Torch, off standard error. It reads the variable as it is imported."""
    if importlib.util.find_spec("transformers") is None:
        raise NotImplementedError('transformers is missing; install jaxattn with its "models" extra')
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")


def _load(config: Config, checkpoint: Checkpoint, dtype: str, fp8: np.dtype | None, mesh: Mesh | None) -> Llama:
    def load() -> Llama:
        model = Llama.load(config, checkpoint.tensors(), dtype)
        return model if fp8 is None else calibrated(model, fp8)

    if mesh is None:
        return load()
    with jax.default_device(jax.local_devices(backend="cpu")[0]):  # it may not fit on one of the devices
        model = load()
    return parallel.shard(model, mesh)


def _check_flags(args: argparse.Namespace) -> None:
    if not 0 <= args.temperature < math.inf:
        raise ValueError(
            f"--temperature must be 0, for the likeliest token, or a positive number; got {args.temperature}"
        )
    if not 0 < args.top_p <= 1:
        raise ValueError(f"--top-p must be above 0 and at most 1, got {args.top_p}")
    if args.top_p < 1 and not args.temperature:
        raise ValueError("--top-p needs a --temperature above 0")
    if args.draft_model and args.speculate == 0:
        raise ValueError("--draft-model needs a --speculate of at least 1")


def _check_sizes(args: argparse.Namespace, configs: Sequence[Config]) -> None:
    """Before JAX starts, since it would divide a CPU into any number of devices."""
    if args.max_new_tokens >= (context := min(configs[0].max_length, INT32_MAX)):
        raise ValueError(
            f"--max-new-tokens must be less than the model's context of {context}, got {args.max_new_tokens}"
        )
    for config in configs:
        try:
            parallel.check_divisible(config, args.tensor_parallel)
        except ValueError as error:
            raise ValueError(f"--tensor-parallel: {error}") from None


def _given_prompts(args: argparse.Namespace) -> list[Prompt]:
    prompts = [Prompt(text) for text in args.prompts]
    for file in args.files:
        more, warnings = read_prompts(file)
        prompts += more
        for warning in warnings:
            note(f"jaxattn: warning: {warning}")
    return prompts


def _admit(args: argparse.Namespace, config: Config, tokenizer: Tokenizer, given: list[Prompt]) -> dict[int, list[int]]:
    """The tokens of those that the model can take, by their places in the list. The others are reported."""
    admitted = {}
    for index, prompt in enumerate(given):
        # JSON can escape half of a pair, and Python reads an argument's invalid bytes as such halves.
        if half := re.search(r"[\ud800-\udfff]", prompt.text):
            place = f"character {half.start() + 1} is the lone surrogate {half[0]!a}"
            _refuse(index, prompt, f"is not valid UTF-8: {place}")
            continue
        tokens = tokenizer.encode(prompt.text, chat=args.chat)
        try:
            check_prompt(config, tokens, args.max_new_tokens, config.max_length)
            admitted[index] = tokens
        except ValueError as error:
            _refuse(index, prompt, str(error))
    return admitted


def _refuse(index: int, prompt: Prompt, reason: str) -> None:
    note(prompt.located(f"jaxattn: error: prompt {index + 1} {reason}"))


def _seed(seed: int, index: int) -> int:
    """Prompts get unrelated streams, so that a repeated one gets different answers."""
    return int(np.random.SeedSequence([seed, index]).generate_state(1)[0])


def _backend_for(args: argparse.Namespace, config: Config, dtype: str) -> str:
    stored = DTYPE_NAMES[args.kv_dtype] or dtype
    cache = jax.eval_shape(lambda: KVCache.zeros(1, PAGE_SIZE, config.num_kv_heads, config.head_dim, dtype=stored))
    q = np.zeros((1, config.num_heads, config.head_dim), jnp.dtype(dtype))
    return choose(args.backend, current_target(), paged_problem(q, cache, Batch([0, 1], [1], [[0]]))).require()
