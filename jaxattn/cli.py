"""The `jaxattn` command."""

import argparse
import functools
import itertools
import json
import sys
import time
from collections.abc import Sequence
from typing import NoReturn

from jaxattn import offline
from jaxattn.backends.mosaic.limits import HEAD_SIZES
from jaxattn.backends.selection import BACKENDS, choose
from jaxattn.backends.target import current_target
from jaxattn.offline.workloads import GPU_WORKLOADS

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_GPU_BACKENDS = ("triton", "mosaic")


def _note(*words: str) -> None:
    print(*words, file=sys.stderr, flush=True)


def generate(args: argparse.Namespace) -> None:
    try:
        from tqdm import tqdm

        from jaxattn.models.checkpoint import Checkpoint
        from jaxattn.models.tokenizer import Tokenizer
    except ModuleNotFoundError as error:
        raise NotImplementedError(f'{error.name} is missing; install jaxattn with its "models" extra') from None
    from jaxattn.models.config import Config
    from jaxattn.models.llama import Llama
    from jaxattn.serving.engine import Engine, attention_of, check_prompts, is_short_job

    # Whatever can be refused is refused before the weights are fetched.
    target = current_target()
    backend = choose(args.backend, target).require()
    dtype = args.dtype or ("float32" if target.platform == "cpu" and backend != "mosaic-interpret" else "bfloat16")
    checkpoint = Checkpoint(args.model)
    config = Config.from_json(checkpoint.json("config.json"))
    backend = choose(args.backend, target, attention_of(config, dtype)).require()
    tokenizer = Tokenizer(checkpoint)
    prompts = [tokenizer.encode(prompt, chat=args.chat) for prompt in args.prompts]
    check_prompts(config, prompts, args.max_new_tokens)

    model = Llama.load(config, checkpoint.tensors(), dtype)
    if target.platform == "cpu" and is_short_job(model, prompts, args.max_new_tokens):
        model = model.scanned()
    stop_tokens = checkpoint.stop_tokens()
    engine = Engine(model, prompts, max_new_tokens=args.max_new_tokens, stop_tokens=stop_tokens, backend=backend)
    _note(f"Loaded {args.model} in {dtype}. Compiling for {target.name}...")
    engine.compile()

    start = time.perf_counter()
    budget = sum(map(len, prompts)) + len(prompts) * (args.max_new_tokens - 1)
    with tqdm(total=budget, unit="token", desc="Generating", mininterval=0.2 if sys.stderr.isatty() else 5) as bar:
        for _ in engine.steps():
            bar.total = budget - sum(r.max_new_tokens - len(r.generated) for r in engine.requests if r.finished)
            bar.update(sum(request.num_cached for request in engine.requests) - bar.n)
    seconds = time.perf_counter() - start

    for prompt, request in zip(args.prompts, engine.requests, strict=True):
        text = tokenizer.decode(request.generated)
        record = {"prompt": prompt, "token_ids": request.generated, "text": text}
        print(json.dumps(record) if args.json else f"> {prompt}\n{text}\n", flush=True)
    count = sum(len(request.generated) for request in engine.requests)
    _note(f"Backend {backend} on {target.name}: {count} new tokens in {seconds:.1f} s, {count / seconds:.1f} tokens/s")


def report(args: argparse.Namespace) -> None:
    print("Compiled, not run: these are static figures. Each step writes its new tokens and then attends.")
    for arch in offline.ARCHITECTURES if "all" in args.arch else args.arch:
        for name, backend in itertools.product(args.workload, args.backend):
            workload = GPU_WORKLOADS[name]
            shapes = workload.shapes()
            step = functools.partial(workload.step, backend=backend)
            compiled = offline.report(step, *shapes, arch=arch, donate_argnums=1)
            balance = offline.balance(*shapes, arch=arch, backend=backend, **workload.options)
            print(f"\n{name}, {arch}, {backend}, {compiled}\n  busiest SM over the mean: {balance:.3f}", flush=True)


def tune(args: argparse.Namespace) -> bool:
    from jaxattn.tuning import command

    return command.tune(args.backend, args.head_dim, args.time_limit, dry_run=args.dry_run)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, got {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jaxattn", description="Paged-KV attention for LLM serving, inside jax.jit.")
    commands = parser.add_subparsers(required=True, dest="command")

    command = commands.add_parser("generate", help="generate text greedily from a Llama-family checkpoint")
    command.set_defaults(run=generate)
    command.add_argument("prompts", nargs="+", metavar="PROMPT")
    command.add_argument("--model", default=DEFAULT_MODEL, metavar="ID_OR_DIR", help="default: %(default)s")
    command.add_argument("--backend", default="auto", choices=("auto", *BACKENDS), help="default: auto")
    command.add_argument("--max-new-tokens", type=_positive, default=64, metavar="N", help="default: %(default)s")
    command.add_argument("--dtype", choices=("float32", "bfloat16"), help="default: float32 on a CPU, if possible")
    command.add_argument("--chat", action="store_true", help="treat each prompt as a user's message")
    command.add_argument("--json", action="store_true", help="print one JSON object per prompt")

    command = commands.add_parser("report", help="compile the kernels for a GPU, which need not be present")
    command.set_defaults(run=report)
    architectures, workloads = (*offline.ARCHITECTURES, "all"), tuple(GPU_WORKLOADS)
    command.add_argument("--arch", nargs="+", default=["sm_90"], choices=architectures, help="default: sm_90")
    command.add_argument("--workload", nargs="+", default=workloads, choices=workloads, help="default: all of them")
    command.add_argument("--backend", nargs="+", default=["triton"], choices=_GPU_BACKENDS, help="default: triton")

    command = commands.add_parser("tune", help="check the kernels on this machine's GPU, and find its best tiles")
    command.set_defaults(run=tune)
    command.add_argument("--backend", nargs="+", default=_GPU_BACKENDS, choices=_GPU_BACKENDS, help="default: both")
    command.add_argument("--head-dim", nargs="+", type=int, default=[128], choices=HEAD_SIZES, help="default: 128")
    limit = "for each backend's check, and for its sweep; default: %(default)s"
    command.add_argument("--time-limit", type=_positive, default=600, metavar="SECONDS", help=limit)
    command.add_argument("--dry-run", action="store_true", help="use the interpreters, and store nothing")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        if args.run(args) is False:
            return 1
    except (ValueError, NotImplementedError, OSError) as error:
        _note("jaxattn: error:", *str(error).split())
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
