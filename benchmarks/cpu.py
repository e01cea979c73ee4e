"""The XLA backend on this CPU, beside Torch's gather plus SDPA and the memory-bandwidth floor; cascade; and the bridge.

Run `python -m benchmarks.cpu`. It exits with status 1 if a target is missed.
"""

import argparse
import dataclasses
import functools
import os
import statistics
import sys
from collections.abc import Callable

import jax
import torch

import jaxattn as ja
from benchmarks.torch_baseline import check_agreement, gather_and_sdpa
from benchmarks.workloads import CASCADE, CPU_WORKLOADS, with_large_pool, with_wide_table
from jaxattn import bridge
from jaxattn.offline.workloads import Workload
from jaxattn.tuning.timing import interleaved

# Without these, Torch pays for page faults on each gathered copy, and its idle threads spin while JAX runs.
# They are read when a process starts.
ENVIRONMENT = {
    "MALLOC_MMAP_THRESHOLD_": str(2**32),
    "MALLOC_TRIM_THRESHOLD_": str(2**32),
    "OMP_WAIT_POLICY": "passive",
    "JAX_PLATFORMS": "cpu",
}
SPEEDUP_TARGETS = {"bfloat16": 2.0, "float32": 1.3}


def ours(workload: Workload, *arguments: object) -> Callable[[], jax.Array]:
    attend = jax.jit(functools.partial(ja.paged_attention, backend="xla", **workload.options))
    return lambda: attend(*arguments).block_until_ready()


def compare(dtype: str, rounds: int) -> bool:
    print(f"\n{dtype:10}{'jaxattn ms':>12}{'Torch ms':>10}{'floor ms':>10}{'speed-up':>10}")
    stream = torch.ones(2**27)  # far larger than a CPU's caches
    speedups = []
    for name, workload in CPU_WORKLOADS.items():
        workload = dataclasses.replace(workload, dtype=dtype)
        arguments = workload.arguments()
        call, baseline = ours(workload, *arguments), gather_and_sdpa(workload, *arguments)
        check_agreement(call(), baseline())
        # Reading the stream before each rival measures the bandwidth, and leaves both with cold caches.
        seconds = interleaved({"stream": stream.sum, "ours": call, "again": stream.sum, "torch": baseline}, rounds)
        floor = (workload.kv_bytes + 2 * arguments[0].nbytes) / stream.nbytes * seconds["stream"]
        speedups.append(seconds["torch"] / seconds["ours"])
        print(
            f"{name:10}{seconds['ours'] * 1e3:12.1f}{seconds['torch'] * 1e3:10.1f}{floor * 1e3:10.1f}"
            f"{speedups[-1]:10.2f}"
        )
    mean, target = statistics.geometric_mean(speedups), SPEEDUP_TARGETS[dtype]
    return verdict("geometric mean", mean, f"at least {target}", mean >= target)


def scaling(rounds: int) -> bool:
    print("\ncost of ten times the ..., in bfloat16 decode")
    base = CPU_WORKLOADS["decode"]
    longer = dataclasses.replace(base, groups=tuple((n, lq, 10 * lk) for n, lq, lk in base.groups))
    calls = {
        "base": ours(base, *base.arguments()),
        "tokens": ours(longer, *longer.arguments()),
        "pool": ours(base, *with_large_pool(base, times=10)),
        "table width": ours(base, *with_wide_table(base, max_pages=10 * int(base.page_counts.max()))),
    }
    seconds = interleaved(calls, rounds)
    ratios = {name: value / seconds["base"] for name, value in seconds.items()}
    limits = {"tokens": 12.0, "pool": 1.2, "table width": 1.2}
    return all([verdict(name, ratios[name], f"at most {top}", ratios[name] <= top) for name, top in limits.items()])


def cascade(rounds: int) -> bool:
    print("\n32 requests on a prefix of 8192 tokens, with 128 of their own, in bfloat16")
    arguments, attend = CASCADE.arguments(), jax.jit(functools.partial(CASCADE.attend, backend="xla"))
    calls = {"plain": ours(CASCADE, *arguments), "cascade": lambda: attend(*arguments).block_until_ready()}
    check_agreement(calls["cascade"](), bridge.to_torch(calls["plain"]()))
    seconds = interleaved(calls, rounds)
    print(f"{seconds['plain'] * 1e3:.1f} ms plain, {seconds['cascade'] * 1e3:.1f} ms by cascade")
    speedup = seconds["plain"] / seconds["cascade"]
    return verdict("cascade's speed-up", speedup, "at least 3", speedup >= 3)


def bridging(rounds: int) -> bool:
    print("\nthe bridge, in bfloat16")
    workload = CPU_WORKLOADS["decode"]
    q, cache, batch = workload.arguments()
    tensors = [bridge.to_torch(x) for x in jax.tree.leaves((q, cache.data, batch))]
    calls = {"jax": ours(workload, q, cache, batch), "torch": lambda: bridge.paged_attention(*tensors, backend="xla")}
    check_agreement(calls["jax"](), calls["torch"]())
    seconds = interleaved(calls, 20 * rounds)  # the difference is small, and the calls are short
    seconds |= interleaved({"1 MiB": hand_over(2**20), "1 GiB": hand_over(2**30)}, 20 * rounds)
    print(f"decode: {seconds['jax'] * 1e3:.2f} ms from JAX, {seconds['torch'] * 1e3:.2f} ms through the Torch operator")
    print(f"hand-over: {seconds['1 MiB'] * 1e6:.0f} us for 1 MiB, {seconds['1 GiB'] * 1e6:.0f} us for 1 GiB")
    operator, size = seconds["torch"] / seconds["jax"], seconds["1 GiB"] / seconds["1 MiB"]
    return all(
        [
            verdict("Torch operator over JAX", operator, "at most 1.10", operator <= 1.10),
            verdict("hand-over, 1 GiB over 1 MiB", size, "within 1.5 times", 1 / 1.5 <= size <= 1.5),
        ]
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


def verdict(name: str, value: float, target: str, met: bool) -> bool:
    print(f"{name:42}{value:10.2f}  (target: {target}; {'met' if met else 'MISSED'})")
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11, help="timed calls of each rival; the median counts")
    parser.add_argument("--only", choices=["kernels", "cascade", "bridge"], help="the default is all three")
    args = parser.parse_args()
    if not ENVIRONMENT.items() <= os.environ.items():
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | ENVIRONMENT)
    print(f"jax {jax.__version__}, torch {torch.__version__}, {torch.get_num_threads()} threads")
    met = []
    if args.only in (None, "kernels"):
        met += [*(compare(dtype, args.rounds) for dtype in SPEEDUP_TARGETS), scaling(args.rounds)]
    if args.only in (None, "cascade"):
        met.append(cascade(args.rounds))
    if args.only in (None, "bridge"):
        met.append(bridging(args.rounds))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
