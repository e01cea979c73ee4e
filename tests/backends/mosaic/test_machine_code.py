"""The kernels as XLA compiles them for an H100."""

import dataclasses
import functools
import re

import jax
import numpy as np
import pytest

import jaxattn as ja
from benchmarks.workloads import CASCADE, TREES, TreeWorkload
from jaxattn import offline
from jaxattn.offline.workloads import GPU_WORKLOADS
from tests.cases import BF16, E5M2, F16, F32

pytestmark = pytest.mark.machine_code


def mosaic_kernels(report):
    kernels = [kernel for kernel in report.kernels if kernel.name.startswith("mosaic")]
    for kernel in kernels:
        opcodes = {opcode.split(".")[0] for opcode in kernel.instructions}
        assert {"HGMMA", "UTMALDG"} <= opcodes and kernel.warnings == (), kernel
    return {kernel.name: kernel for kernel in kernels}


@pytest.mark.floor
@pytest.mark.parametrize("name", GPU_WORKLOADS)
def test_workloads_compile_without_spills_or_copies(name):
    workload = GPU_WORKLOADS[name]
    q, cache, batch = workload.shapes()
    report = offline.report(functools.partial(workload.step, backend="mosaic"), q, cache, batch, donate_argnums=1)
    kernels = mosaic_kernels(report)
    assert len(kernels) == (1 if workload.query_lens.max() == 1 else 2)
    assert [kernel.spill_bytes for kernel in kernels.values()] == [0] * len(kernels)
    assert report.aliased_bytes >= cache.data.size * cache.data.dtype.itemsize and report.uncaptured == ()
    # Nothing the size of the cache, or of Q, is made by XLA itself.
    made = re.findall(r"= \w+\[([\d,]+)\]\S* (?:copy|fusion|transpose|pad)\(", report.hlo[report.hlo.index("ENTRY") :])
    wide = [shape for shape in made if shape.endswith(",128")]
    assert wide == [f"{len(q)},8,128"], "only the step's stand-in for new keys is expected"


@pytest.mark.parametrize(
    ("layout", "kv_axis", "changes"),
    [
        ("HND", 0, {"head_dim": 256, "num_heads": 56, "page_size": 48, "dtype": E5M2}),
        pytest.param("NHD", None, {"head_dim": 64, "num_heads": 568, "page_size": 8}, marks=pytest.mark.floor),
    ],
)
def test_unusual_shapes_with_every_option_compile_and_fit(layout, kv_axis, changes):
    workload = dataclasses.replace(GPU_WORKLOADS["mixed"], **{**changes, "dtype": F16})
    sizes = 999, workload.page_size, 8, workload.head_dim
    kind = {"layout": layout, "kv_axis": kv_axis, "dtype": changes.get("dtype", F16), "num_layers": 3}
    cache = jax.eval_shape(lambda: ja.KVCache.zeros(*sizes, **kind))
    per_head = np.ones(workload.num_heads)
    options = {"soft_cap": 30.0, "window": (99, 9), "alibi_slopes": per_head, "sinks": per_head, "return_lse": True}
    options |= {"q_scale": 2.0, "causal": False, "out_dtype": F32, "backend": "mosaic"}
    q, _, batch = workload.shapes()
    assert mosaic_kernels(
        offline.report(lambda *x: ja.paged_attention(*x[:3], layer=x[3], **options), q, cache, batch, 1)
    )


@pytest.mark.parametrize("workload", [CASCADE, TREES["large tree"]], ids=["cascade", "tree"])
@pytest.mark.parametrize("kernels", ["triton", "mosaic"])
@pytest.mark.usefixtures("without_listings")
def test_cascade_and_trees_compile_without_spills_or_copies(workload, kernels):
    report = offline.report(functools.partial(workload.step, backend=kernels), *workload.shapes(), donate_argnums=1)
    assert [(kernel.spill_bytes, kernel.warnings) for kernel in report.kernels] == [(0, ())] * len(report.kernels)
    assert report.temp_bytes < min(report.aliased_bytes, 2**25) and report.uncaptured == ()


@pytest.mark.floor
def test_fp8_decode_of_several_tokens_borrows_only_registers_that_the_block_has():
    workload = TreeWorkload(((1, 4, 512),), fp8=True)
    report = offline.report(functools.partial(workload.step, backend="mosaic"), *workload.shapes())
    (kernel,) = mosaic_kernels(report).values()
    shares = [int(count, 16) for count in re.findall(r"USETMAXREG.* (0x\w+)", kernel.sass)]
    # A warpgroup that asks for more than the others give up waits for ever.
    assert len(shares) == 3 and sum(shares) <= 3 * kernel.registers and sorted(shares)[1] <= kernel.registers
    assert kernel.spill_bytes == 0


@pytest.mark.floor
@pytest.mark.parametrize("kernels", ["triton", "mosaic"])
def test_the_real_launches_take_vmap_and_strict_modes(kernels):
    """The interpreters stand in for the launch, so they cannot show this."""

    def attend(queries, cache, batch):
        cache = cache.write(queries[0], queries[0], batch.slots(2, 16), backend=kernels)
        one = jax.checkpoint(lambda q: ja.paged_attention(q, cache, batch, return_lse=True, backend=kernels))
        return cache, jax.vmap(one)(queries)

    cache, batch = jax.eval_shape(lambda: ja.KVCache.zeros(2**14, 16, 1, 64)), ja.Batch([0, 1, 2], [1, 1], [[0], [1]])
    with jax.enable_x64(), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        report = offline.report(attend, np.zeros((3, 2, 1, 64), BF16), cache, batch, donate_argnums=1)
    assert bool(mosaic_kernels(report)) == (kernels == "mosaic")
    assert report.aliased_bytes >= 2 * cache.data.size and report.temp_bytes < cache.data.size // 4


def test_unpaged_keys_are_read_in_place_inside_a_scan():
    def layers(q, k, starts):
        attend = functools.partial(ja.varlen_attention, backend="mosaic")
        return jax.lax.scan(lambda q, _: (attend(q, k, k, starts, starts), None), q, length=3)[0]

    q, k = jax.ShapeDtypeStruct((251, 32, 128), BF16), jax.ShapeDtypeStruct((100_003, 8, 128), BF16)
    report = offline.report(layers, q, k, np.zeros(3, np.int32))
    assert len(mosaic_kernels(report)) == 2 and report.temp_bytes < k.size


def test_sliced_operands_reach_the_kernel_aligned_and_inside_the_graph():
    def attend(q, k, starts):
        return ja.varlen_attention(q[1:5], k[1:], k[:-1], starts[:64], starts[1:65], backend="mosaic")

    report = offline.report(attend, np.zeros((8, 1, 64), BF16), np.zeros((513, 1, 64), BF16), np.zeros(70, np.int32))
    assert mosaic_kernels(report) and report.uncaptured == () and "dynamic-slice-fusion" not in report.hlo
