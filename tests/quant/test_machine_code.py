"""Compiled for a GPU, each product is a native GEMM or our kernel, and no dequantised weight reaches memory."""

import multiprocessing
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Shape

from jaxattn import offline, quant
from jaxattn.backends.triton import cuda
from jaxattn.offline.machine_code import assemble
from tests.quant.formats import BF16, E4M3

pytestmark = pytest.mark.machine_code

N, U8, SCALAR = 4096, np.uint8, Shape((), np.float32)


@pytest.mark.parametrize("rows", [1, 16, N])
def test_fp8_products_reach_cublaslt_on_an_h100(rows):
    def both(a, w, batch, batched_w, scale):
        return quant.scaled_fp8_mm(a, w.T, scale, scale), quant.bmm_fp8(batch, batched_w.mT, scale, scale)

    shapes = [Shape(shape, E4M3) for shape in ((rows, N), (N, N), (1, rows, N), (1, N, N))]
    report = offline.report(both, *shapes, SCALAR)
    weights = re.findall(r'custom-call\(%\S+, (%[\w.-]+),.*"__cublas\$lt\$matmul\$f8"', report.hlo)
    assert len(weights) == 2
    # With 4096 rows the float32 sums are as large as a dequantised weight, so look at what cuBLASLt is given too.
    assert report.temp_bytes < 2 * 4 * rows * N + N * N
    for weight in weights:
        assert re.search(rf"{re.escape(weight)} = f8e4m3fn\S+ (bitcast|parameter)\(", report.hlo)


def blockscale(x, w, scales):
    return quant.fp8_blockscale_gemm(x, w, None, scales)


def blockscale_shapes(rows):
    return Shape((rows, N), BF16), Shape((N, N), E4M3), Shape((32, 32), np.float32)


@pytest.mark.floor
@pytest.mark.parametrize("rows", [16, N])
def test_the_blockscale_product_reaches_fp8_wgmma_on_an_h100(rows):
    report = offline.report(blockscale, *blockscale_shapes(rows))
    (kernel,) = report.kernels
    assert any(re.fullmatch(r"QGMMA.*E4M3\.E4M3", opcode) for opcode in kernel.instructions)
    assert (kernel.spill_bytes, kernel.warnings) == (0, ()) and "LDG" not in kernel.main_loop
    assert report.temp_bytes < 1.05 * rows * N + 2**20  # the quantised input


def test_xla_alone_would_dequantise_the_blockscale_weight():
    """The reason for our kernel, and proof that the bound above can fail."""
    report = offline.report(
        lambda x, w, s: quant.fp8_blockscale_gemm(x, w, None, s, backend="xla"), *blockscale_shapes(16)
    )
    assert report.temp_bytes >= 2 * N * N


def fp4_shapes(rows, block=16):
    return [Shape(shape, U8) for shape in ((rows, N // 2), (N, N // 2), (max(rows, 128), N // block), (N, N // block))]


def fp4_on_a_b200():
    """(temporary bytes, PTX) for each product. It needs a process of its own, as XLA keeps its first architecture."""
    device, found = offline.describe_gpu("sm_100"), []
    sharding = jax.sharding.make_single_device_sharding(device)
    for rows in 16, N:
        for block, product in [
            (16, quant.scaled_fp4_mm),
            (32, lambda a, w, sa, sw, alpha: quant.mm_fp4(a, w.T, sa, sw.T, alpha, block_size=32)),
        ]:
            shapes = [x.update(sharding=sharding) for x in (*fp4_shapes(rows, block), SCALAR)]
            with jax.default_device(device), tempfile.TemporaryDirectory() as dump:
                compiled = jax.jit(product).lower(*shapes).compile({"xla_dump_to": dump, "xla_dump_emitter_re": "ptx"})
                ptx = [path.read_text() for path in Path(dump).glob("*.ptx")]
            ptx += [binary.ptx for label, binary in cuda.BINARIES.items() if label in compiled.as_text()]
            found.append((compiled.memory_analysis().temp_size_in_bytes, "".join(ptx)))
    return found


@pytest.mark.floor
def test_fp4_products_reach_block_scaled_tensor_cores_on_a_b200():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        found = pool.submit(fp4_on_a_b200).result()
    assert len(found) == 4
    for temp_bytes, ptx in found:
        assert re.search(r"tcgen05\.mma\S*kind::mxf4\S*block_scale", ptx)
        assert temp_bytes < N * N // 4  # half of even the packed weight


@pytest.mark.parametrize(("arch", "instruction", "rows"), [("sm_100", "UTCOMMA", N), ("sm_80", "HMMA", 16)])
def test_our_fp4_kernel_compiles(arch, instruction, rows):
    with jax.default_device(offline.describe_gpu(arch)), mock.patch.object(cuda, "run", wraps=cuda.run) as run:
        jax.eval_shape(lambda *xs: quant.scaled_fp4_mm(*xs, backend="triton"), *fp4_shapes(rows), SCALAR)
    binary = cuda.compile_launch(*run.call_args.args)
    kernel = assemble(binary.name, binary.ptx, binary.num_warps, binary.shared_bytes)
    assert any(opcode.startswith(instruction) for opcode in kernel.instructions)
    assert (kernel.spill_bytes, kernel.warnings) == (0, ())
