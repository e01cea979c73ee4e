"""What the conformance suite leaves out: the code for other CPUs, the kernel's own thresholds, and its threads."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxattn as ja
from jaxattn.backends.cpu import build
from tests.cases import BF16, E4M3, E5M2, F16, F32, Case, LatentCase, bits
from tests.moe.cases import check_grouped
from tests.trees import path_by_path, random_trees

# Each is built on any CPU. Between them they have the tile shapes of NEON, AVX2 and AVX-512, and both kinds of product.
VARIANTS = {
    "4 lanes": "-DJAXATTN_LANES=4",
    "8 lanes": "-DJAXATTN_LANES=8",
    "16 lanes with pairs": "-DJAXATTN_LANES=16 -DJAXATTN_PAIRS",
}
# Narrow tiles of 3, 9 and 15 rows, then wide ones. The long ones are split, and the last has several tiles.
LENGTHS = [(1, 4500), (3, 70), (5, 17), (0, 0), (11, 4200), (70, 301)]


@pytest.fixture(
    scope="module",
    params=[
        None,
        *(pytest.param(name, marks=[pytest.mark.long, pytest.mark.xdist_group(name)]) for name in VARIANTS),
    ],
    ids=lambda name: name or "this CPU",
)
def kernel(request):
    """While it lasts, the `cpu` backend runs another build."""
    assert build.failure() is None
    with pytest.MonkeyPatch.context() as patch:
        if request.param:
            patch.setenv("CXX", f"{os.environ.get('CXX', 'c++')} {VARIANTS[request.param]}")
            library = build.load()
            for constant in "TARGET", "GROUPED_TARGET":
                name = getattr(build, constant)
                patch.setattr(build, constant, f"{name} with {request.param}")
                jax.ffi.register_ffi_target(getattr(build, constant), jax.ffi.pycapsule(library[name]), platform="cpu")
        jax.clear_caches()
        assert f'"{build.TARGET}"' in jax.jit(lambda: Case([(1, 1)]).paged("cpu")).lower().compile().as_text()
        yield
    jax.clear_caches()


@pytest.mark.usefixtures("kernel")
class TestEachBuild:
    @pytest.mark.parametrize(
        ("kind", "depth"),
        [(BF16, 277), (F32, 1031), ("fp8 blocks", 1100), ("nvfp4 128x4", 1072), ("mxfp4", 96)],
        ids=str,
    )
    def test_grouped_products(self, kind, depth):
        shape = {"rows": 60, "width": 135, "depth": depth}
        check_grouped("cpu", kind, F32, [1, 0, 2, 3, 53], **shape, transposed=kind != BF16)

    @pytest.mark.parametrize(
        ("dtype", "kv_dtype", "dim"),
        [(BF16, BF16, 64), (BF16, BF16, 40), (F32, F32, 24), (F16, F16, 72), (BF16, E4M3, 64), (F32, E5M2, 56)],
        ids=str,
    )
    def test_formats(self, dtype, kv_dtype, dim):
        Case(LENGTHS, heads=6, dim=dim, dtype=dtype, kv_dtype=kv_dtype, tokens=99).check("cpu")

    @pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
    def test_options(self, dtype):
        case = Case(LENGTHS, heads=6, dim=32, page=5, dtype=dtype, layout="HND")
        options = {"sliding_window": 2500, "soft_cap": 4.0, "sinks": np.arange(6.0), "alibi_slopes": np.arange(6) / 999}
        case.check("cpu", **options)
        mask, paths = random_trees(case, 16)
        case.compare(case.paged("cpu", tree_mask=mask, **options), path_by_path(case, paths, **options))

    @pytest.mark.parametrize(("dtype", "kv_axis"), [(BF16, -1), (F32, None)], ids=str)
    def test_latents_under_ranges(self, dtype, kv_axis):
        """From 8 to 560 rows, which take narrow tiles and both heights of panel."""
        case = LatentCase([*LENGTHS, (2, 1100), (4, 130)], heads=8, dim=40, rope_dim=8, dtype=dtype, kv_axis=kv_axis)
        case.check("cpu", key_ranges=case.batch().key_ranges(len(case.q), chunk=4195))

    @pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
    @pytest.mark.parametrize("heads", [1, 40], ids=["narrow", "wide"])
    def test_every_fp8_byte_is_read_exactly(self, dtype, heads):
        v = np.arange(256, dtype=np.uint8).view(dtype).reshape(1, 1, 256)
        q = np.zeros((1, heads, 256), BF16)
        out = ja.varlen_attention(q, np.zeros_like(v), v, [0, 1], [0, 1], backend="cpu")
        np.testing.assert_array_equal(out.astype(F32), np.broadcast_to(v.astype(F32), q.shape))

    def test_every_float16_is_read_exactly_and_results_are_rounded_to_nearest_even(self):
        def passed_through(values, out_dtype):
            v = values.reshape(1, -1, 256)
            zeros = np.zeros_like(v)
            return np.ravel(ja.varlen_attention(zeros, zeros, v, [0, 1], [0, 1], out_dtype=out_dtype, backend="cpu"))

        halves = np.arange(2**16, dtype=np.uint16).view(F16)
        with np.errstate(invalid="ignore", over="ignore"):
            np.testing.assert_array_equal(passed_through(halves, F32), halves.astype(F32))
            ties = halves.astype(F32) + np.spacing(halves / 2).astype(F32) * np.where(abs(halves) < 2**-13, 0.5, 1)
            ties = ties.astype(F32)
            for values in ties, np.nextafter(ties, F32.type(0)), np.nextafter(ties, 2 * ties), halves.astype(F32):
                np.testing.assert_array_equal(passed_through(values, F16), values.astype(F16))

    @pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
    @pytest.mark.parametrize("slope", [0.01, 0.2, -0.2])
    def test_scores_that_keep_rising_or_falling(self, dtype, slope):
        """A row's top is raised only when a score passes it by much. Here they cover far more than float32's range."""
        case = Case([(1, 3000), (20, 900)], dim=16, dtype=dtype)
        for q, k, _ in case.requests:
            q[..., 0], k[..., 0] = 4, (slope * np.arange(len(k)) - max(slope, 0) * len(k))[:, None]
        case.q[..., 0] = 4
        k, v = (np.concatenate([request[i] for request in case.requests]) for i in (1, 2))
        case.verify(ja.varlen_attention(case.q, k, v, case.starts, [0, 3000, 3900], return_lse=True, backend="cpu"))


def test_calls_from_many_threads_share_the_pool_and_give_the_same_bits():
    case = Case(LENGTHS, dim=32)
    arguments, attend = (case.q, case.cache(), case.batch()), jax.jit(lambda *x: ja.paged_attention(*x, backend="cpu"))
    with ThreadPoolExecutor(6) as threads:
        results = threads.map(lambda _: bits(attend(*arguments)), range(60))
        assert all(result == bits(attend(*arguments)) for result in results)


def test_the_program_needs_no_more_memory_for_a_larger_pool():
    def scratch(num_pages):
        cache = jax.eval_shape(lambda: ja.KVCache.zeros(num_pages, 16, 8, 128, num_layers=2))
        attend = jax.jit(lambda q, cache, batch: ja.paged_attention(q, cache, batch, layer=1, backend="cpu"))
        arguments = np.zeros((2, 32, 128), BF16), cache, ja.Batch([0, 1, 2], [9, 9], [[0], [1]])
        return attend.lower(*arguments).compile().memory_analysis().temp_size_in_bytes

    assert scratch(10) == scratch(10**6) < 2**16


@pytest.mark.long
def test_neither_the_kernel_nor_the_program_takes_memory_in_proportion_to_the_keys():
    """A request of 2¹⁹ keys, which take 2 GiB, all lies on one page."""
    script = """
import resource, jax, numpy as np, jaxattn as ja
attend = jax.jit(lambda q, cache, batch: ja.paged_attention(q, cache, batch, backend="cpu"))
q, cache, table = np.ones((41, 32, 128), "bfloat16"), ja.KVCache.zeros(1, 16, 8, 128), np.zeros((2, 2**15), np.int32)
for keys in 2**6, 2**19:
    attend(q, cache, ja.Batch([0, 1, 41], [keys, keys // 4 + 40], table)).block_until_ready()
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[3], capture_output=True, check=True
    )
    before, after = map(int, done.stdout.split())
    assert after - before < 64 * 1024  # KiB
