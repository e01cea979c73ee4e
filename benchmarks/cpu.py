"""Attention on this CPU, beside Torch's gather plus SDPA, OpenVINO and the machine's limits; MLA; chunks; cascade;
the bridge; and a mixture of experts.

Run `python -m benchmarks.cpu`. It exits with status 1 if a target is missed. `make bench-peer` adds OpenVINO.
"""

import argparse
import dataclasses
import functools
import os
import platform
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import torch

import jaxattn as ja
from benchmarks import cpu_chart, cpu_models, cpu_moe, openvino_baseline
from benchmarks.cpu_rivals import measure, ours
from benchmarks.cpu_targets import IN_THE_MEAN, Times, Verdict, verdicts
from benchmarks.cpu_timing import FEWEST_ROUNDS, MOST_ROUNDS, cold_medians
from benchmarks.torch_baseline import check_agreement
from benchmarks.workloads import CASCADE, CPU_WORKLOADS, with_large_pool, with_wide_table
from jaxattn import bridge
from jaxattn.tuning.timing import interleaved

# Without the first two, Torch pays for page faults on each gathered copy. They are read when a process starts.
ENVIRONMENT = {
    "MALLOC_MMAP_THRESHOLD_": str(2**32),
    "MALLOC_TRIM_THRESHOLD_": str(2**32),
    "JAX_PLATFORMS": "cpu",
}
DTYPES = ("bfloat16", "float32")
BACKENDS: tuple[ja.BackendName, ...] = ("cpu", "xla")
PARTS = ("kernels", "scaling", "mla", "chunks", "cascade", "bridge", "moe")


def compare(names: Sequence[str], dtype: str, rounds: int | None) -> list[Times]:
    columns = ("jaxattn", "xla", "Torch", "OpenVINO", "read", "matrix")
    print(f"\n{dtype + ', ms':14}" + "".join(f"{column:>10}" for column in columns))
    rows = []
    for name in names:
        row, notes = measure(name, dtype, rounds)
        times = (row.default, row.xla, row.torch, row.peer, row.read, row.matrix)
        cells = "".join(f"{'-':>10}" if seconds is None else f"{seconds * 1e3:10.2f}" for seconds in times)
        print(f"{name:14}{cells}  {'; '.join(notes)}".rstrip(), flush=True)
        rows.append(row)
    return rows


def scaling(rounds: int | None) -> bool:
    print("\ncost of ten times the ..., in bfloat16 decode")
    base = CPU_WORKLOADS["decode"]
    longer = dataclasses.replace(base, groups=tuple((n, lq, 10 * lk) for n, lq, lk in base.groups))
    calls = {
        "base": ours(base, *base.arguments()),
        "tokens": ours(longer, *longer.arguments()),
        "pool": ours(base, *with_large_pool(base, times=10)),
        "table width": ours(base, *with_wide_table(base, max_pages=10 * int(base.page_counts.max()))),
    }
    for call in calls.values():
        call()
    seconds = cold_medians(calls, rounds)
    limits = {"tokens": 12.0, "pool": 1.2, "table width": 1.2}
    return report(*(Verdict(name, seconds[name] / seconds["base"], at_most=top) for name, top in limits.items()))


def cascade(rounds: int, backend: ja.BackendName) -> bool:
    print(f"\n32 requests on a prefix of 8192 tokens, with 128 of their own, in bfloat16 on the {backend} backend")
    arguments, plain = CASCADE.arguments(), jax.jit(functools.partial(ja.paged_attention, backend=backend))
    calls = {
        "plain": lambda: plain(*arguments).block_until_ready(),
        "cascade": ours(CASCADE, *arguments, backend=backend),
    }
    check_agreement(calls["cascade"](), bridge.to_torch(calls["plain"]()))
    seconds = interleaved(calls, rounds)
    print(f"{seconds['plain'] * 1e3:.1f} ms plain, {seconds['cascade'] * 1e3:.1f} ms by cascade")
    speedup = seconds["plain"] / seconds["cascade"]
    return report(Verdict("cascade's speed-up", speedup, at_least=3))


def bridging(rounds: int, backend: ja.BackendName) -> bool:
    print(f"\nthe bridge, in bfloat16 on the {backend} backend")
    workload = CPU_WORKLOADS["decode"]
    q, cache, batch = workload.arguments()
    tensors = [bridge.to_torch(x) for x in jax.tree.leaves((q, cache.data, batch))]
    calls = {
        "jax": ours(workload, q, cache, batch, backend=backend),
        "torch": lambda: bridge.paged_attention(*tensors, backend=backend),
    }
    check_agreement(calls["jax"](), calls["torch"]())
    seconds = interleaved(calls, 20 * rounds)  # the difference is small, and the calls are short
    seconds |= interleaved({"1 MiB": hand_over(2**20), "1 GiB": hand_over(2**30)}, 20 * rounds)
    print(f"decode: {seconds['jax'] * 1e3:.2f} ms from JAX, {seconds['torch'] * 1e3:.2f} ms through the Torch operator")
    print(f"hand-over: {seconds['1 MiB'] * 1e6:.0f} us for 1 MiB, {seconds['1 GiB'] * 1e6:.0f} us for 1 GiB")
    operator, size = seconds["torch"] / seconds["jax"], seconds["1 GiB"] / seconds["1 MiB"]
    return report(
        Verdict("Torch operator over JAX", operator, at_most=1.10),
        Verdict("hand-over, 1 GiB over 1 MiB", size, at_least=1 / 1.5, at_most=1.5),
    )


def hand_over(size: int) -> Callable[[], object]:
    """There and back: Torch writes a token to a cache of `size` bytes, and JAX reads it and writes another."""
    shared = bridge.SharedKVCache(ja.KVCache.zeros(size // 2**16, 16, 8, 128))
    token, slots = torch.ones(1, 8, 128, dtype=torch.bfloat16), torch.tensor([5], dtype=torch.int32)

    def step(cache: ja.KVCache) -> tuple[ja.KVCache, jax.Array]:
        new = jax.numpy.zeros(token.shape, cache.dtype)
        cache = cache.write(new, new, [6])
        return cache, cache.read([5])[0]

    def call() -> jax.Array:
        with shared.torch() as kv:
            bridge.write_kv(kv, token, token, slots)
        return shared.step(step).block_until_ready()

    check_agreement(call(), token)
    return call


def report(*found: Verdict) -> bool:
    """Whether no target was missed."""
    print(*found, sep="\n", flush=True)
    return not any(verdict.missed for verdict in found)


def machine() -> str:
    """A virtual machine often hides its CPU's model, so this also names the family and the vector instructions."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    name = fields.get("model name") or platform.processor() or platform.machine()
    family = f"family {fields['cpu family']}, " if "cpu family" in fields else ""
    return f"{torch.get_num_threads()} cores of {name} ({family}{torch.backends.cpu.get_cpu_capability()})"


def versions() -> str:
    found = {"JAX": jax.__version__, "Torch": torch.__version__.split("+")[0], "OpenVINO": openvino_baseline.version()}
    return ", ".join(f"{name} {version}" for name, version in found.items() if version)


def parse(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rounds",
        type=int,
        help=f"timed calls of each rival; the median counts; default: {MOST_ROUNDS}, down to {FEWEST_ROUNDS} if slow",
    )
    parser.add_argument("--only", nargs="+", choices=PARTS, help="the default is all; kernels includes scaling")
    parser.add_argument("--workloads", nargs="+", choices=CPU_WORKLOADS, help="time only these kernels")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, help="time only the kernels, in these dtypes")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the kernels' speeds as SVG, PNG or PDF")
    args = parser.parse_args(argv)

    narrowed = args.workloads or args.dtypes
    if args.rounds is not None and args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if (narrowed or args.chart) and args.only and "kernels" not in args.only:
        parser.error("--workloads, --dtypes and --chart are for the kernels, which --only leaves out")
    if args.chart and (args.chart.suffix not in (".svg", ".png", ".pdf") or not args.chart.parent.is_dir()):
        parser.error("--chart must name an SVG, PNG or PDF file in a folder that exists")
    if args.chart and args.workloads and not set(args.workloads) & set(IN_THE_MEAN):
        parser.error(f"--chart needs one of these workloads: {', '.join(IN_THE_MEAN)}")

    if narrowed:
        args.parts = tuple(args.only or ["kernels"])
    elif args.only and "kernels" in args.only:
        args.parts = (*args.only, "scaling")
    else:
        args.parts = tuple(args.only or PARTS)
    return args


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(argv)
    if not ENVIRONMENT.items() <= os.environ.items():
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | ENVIRONMENT)
    print(f"{machine()}; {versions()}")
    met = []
    if "kernels" in args.parts:
        if not openvino_baseline.version():
            print("OpenVINO is not installed, so the native peer is left out. `make bench-peer` installs it.")
        by_dtype = {}
        for dtype in args.dtypes or DTYPES:
            by_dtype[dtype] = compare(args.workloads or list(CPU_WORKLOADS), dtype, args.rounds)
            met.append(report(*verdicts(by_dtype[dtype])))
        if args.chart:
            cpu_chart.draw(by_dtype, machine(), versions()).savefig(args.chart)
            print(f"\nDrew {args.chart}")
    if "scaling" in args.parts:
        met.append(scaling(args.rounds))
    if "mla" in args.parts:
        met += [report(*cpu_models.latent(dtype, args.rounds)) for dtype in DTYPES]
    if "chunks" in args.parts:
        met.append(report(*cpu_models.chunks(args.rounds)))
    if "cascade" in args.parts:
        met += [cascade(args.rounds or MOST_ROUNDS, backend) for backend in BACKENDS]
    if "bridge" in args.parts:
        met += [bridging(args.rounds or MOST_ROUNDS, backend) for backend in BACKENDS]
    if "moe" in args.parts:
        met += [report(*cpu_moe.compare(dtype, args.rounds)) for dtype in DTYPES]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
