"""The stages of `benchmarks.gpu_check` for the quantised products: ours alone, and then beside FlashInfer's."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import torch

import jaxattn.quant
from benchmarks.gpu_run import Run, fields_of, speed_up
from benchmarks.gpu_stages import as_a_graph
from jaxattn import bridge
from jaxattn.bridge import quant as ours
from jaxattn.torch_backend import entry_points, probes
from jaxattn.torch_backend import quant as theirs
from jaxattn.tuning.layers import copies_needed, in_turn
from jaxattn.tuning.timing import TimedStep

ROWS, WIDTH = (16, 4096), 4096
# Relative errors of a whole result. Rounding to bfloat16 alone gives about 0.0017, and FlashInfer's fp8 product sums
# in the tensor cores' short accumulator.
TOLERANCE, PEER_TOLERANCE = 0.003, 0.01
MOST_TIES = 0.02  # the share of bytes that FlashInfer's approximate reciprocals may move
# The least and the greatest compute capability on which FlashInfer has each kind of kernel.
PEER_GPUS = {"fp8": ((8, 9), (99, 0)), "blockscale": ((9, 0), (9, 0)), "fp4": ((10, 0), (99, 0))}


@dataclasses.dataclass(frozen=True)
class Product:
    kind: str
    call: Callable[..., Any]  # of a module that has the product, and the operands
    operands: tuple[torch.Tensor, ...]
    want: torch.Tensor  # float64, from the decoded operands
    peer_backends: tuple[str | None, ...] = (None,)  # FlashInfer's that may be the fastest; `None` is its default


def difference(got: torch.Tensor, want: torch.Tensor) -> float:
    return float((got.double() - want.double()).norm() / want.double().norm())


def normal(device: str, *shape: int, seed: int = 0) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator(device).manual_seed(seed), device=device).bfloat16()


def products(m: int, n: int, k: int, device: str) -> Iterator[tuple[str, Product]]:
    x, w = normal(device, m, k), normal(device, n, k, seed=1)
    x8, w8, scale = x.to(torch.float8_e4m3fn), w.to(torch.float8_e4m3fn), torch.tensor(0.3, device=device)
    want = x8.double() @ w8.double().T * 0.09

    def batched(q: Any, a: Any, b: Any, s: Any, **options: str) -> Any:
        return q.bmm_fp8(a, b.mT, s, s, **options)

    yield "bmm_fp8", Product("fp8", batched, (x8[None], w8[None], scale), want[None], (None, "cublas", "cudnn"))
    yield "scaled_fp8_mm", Product("fp8", lambda q, a, b, s: q.scaled_fp8_mm(a, b.T, s, s), (x8, w8, scale), want)

    w_scales = normal(device, -(-n // 128), k // 128).float().exp()
    values, scales = ours.fp8_blockscale_quantize(x)
    weights = w8.double() * w_scales.repeat_interleave(128, 0)[:n].repeat_interleave(128, 1)
    want = (values.double() * scales.repeat_interleave(128, 1)) @ weights.T
    yield (
        "fp8_blockscale_gemm",
        Product("blockscale", lambda q, a, b, s: q.fp8_blockscale_gemm(a, b, None, s), (x, w8, w_scales), want),
    )

    a, a_scales = ours.nvfp4_quantize(x, 400.0)
    b, b_scales = ours.nvfp4_quantize(w, 300.0)
    want = ours.nvfp4_dequantize(a, a_scales, 400.0).double() @ ours.nvfp4_dequantize(b, b_scales, 300.0).double().T
    operands = a, b, a_scales, b_scales, torch.tensor(1 / 120_000, device=device)

    def with_any_kernel(q: Any, *xs: Any, **options: str) -> Any:
        return q.scaled_fp4_mm(*xs, **options)

    yield "scaled_fp4_mm", Product("fp4", with_any_kernel, operands, want, (None, "cutlass", "cudnn"))

    def with_our_kernel(q: Any, *xs: Any) -> Any:
        triton = "triton-interpret" if device == "cpu" else "triton"
        return q.scaled_fp4_mm(*xs, backend="auto" if q is theirs else triton)

    yield "scaled_fp4_mm (Triton)", Product("fp4", with_our_kernel, operands, want)

    a, a_scales = ours.mxfp4_quantize(x)
    b, b_scales = ours.mxfp4_quantize(w)
    want = ours.mxfp4_dequantize(a, a_scales).double() @ ours.mxfp4_dequantize(b, b_scales).double().T
    yield (
        "mm_fp4 (MXFP4)",
        Product(
            "fp4", lambda q, a, b, sa, sb: q.mm_fp4(a, b.T, sa, sb.T, block_size=32), (a, b, a_scales, b_scales), want
        ),
    )


def quantisers(device: str) -> dict[str, Callable[[Any], tuple[torch.Tensor, ...]]]:
    """Calls of a module that has the quantisers. Most sizes need padding, and every device gets the same values."""
    x = normal("cpu", 37, 96).to(device)
    w = normal("cpu", 128, 64).to(device)
    groups = normal("cpu", 3, 37, 96).to(device)
    mask, scales = torch.tensor([37, 0, 5], device=device), torch.tensor([401.0, 7.3, 97.0], device=device)
    return {
        "128x4": lambda q: q.nvfp4_quantize(x, 401.0),
        "8x4": lambda q: q.nvfp4_quantize(x, 401.0, scale_layout="8x4"),
        "linear": lambda q: q.nvfp4_quantize(x, 401.0, scale_layout="linear"),
        "shuffled": lambda q: q.nvfp4_quantize(w, 401.0, do_shuffle=True),
        "mxfp4": lambda q: q.mxfp4_quantize(x),
        "batched": lambda q: q.nvfp4_batched_quantize(groups, 401.0),
        "grouped": lambda q: q.scaled_fp4_grouped_quantize(groups, mask, scales),
        "silu": lambda q: q.silu_and_mul_scaled_nvfp4_experts_quantize(groups, mask, scales),
        "interleave": lambda q: (q.nvfp4_block_scale_interleave(x.view(torch.uint8)[:, :7]),),
    }


def moved_bytes(got: tuple[torch.Tensor, ...], want: tuple[torch.Tensor, ...]) -> float:
    """The greatest share of bytes that differ in a result, leaving out those that are zero in both."""
    pairs = [(a.cpu(), b.cpu()) for a, b in zip(got, want, strict=True)]
    return max(float((a != b).sum() / (a | b).count_nonzero()) for a, b in pairs)


def why_no_peer(kind: str) -> str | None:
    if not torch.cuda.is_available():
        return "FlashInfer's kernels need a GPU"
    least, greatest = PEER_GPUS[kind]
    if not least <= torch.cuda.get_device_capability() <= greatest:
        return f"FlashInfer has no {kind} kernels for this GPU"
    return None if probes.has_flashinfer() else "FlashInfer is not installed, or has neither cubins nor nvcc"


def quant(run: Run) -> None:
    """Each product's error and time. On a GPU, also that the quantisers give the bytes that a CPU does."""
    for rows, name, product in _workloads(run):
        with run.attempt(f"{name} with {rows} rows"):
            error = difference(product.call(ours, *product.operands), product.want)
            timing = run.measure({name: _in_jax(product, _copies(product, run.layers), run.layers)})[name]
            rate = 2 * product.want.numel() * _width(run) / timing.us / 1e6
            run.record(product=name, rows=rows, difference_from_float64=error, **fields_of(timing), tflop_per_s=rate)
            _require(error < TOLERANCE, "it differs from float64")
    if run.dry:
        return
    for name, product in products(1, 192, 384, "cuda"):  # padding, and no splits
        with run.attempt(f"{name} with 1 row"):
            error = difference(product.call(ours, *product.operands), product.want)
            run.record(product=name, rows=1, difference_from_float64=error)
            _require(error < TOLERANCE, "it differs from float64")
    for name, call in quantisers("cuda").items():
        with run.attempt(f"the {name} quantiser"):
            moved = moved_bytes(call(ours), quantisers("cpu")[name](ours))
            run.record(quantiser=name, share_unlike_cpu=moved)
            allowed = MOST_TIES if name == "silu" else 0  # only its exponential is approximate
            _require(moved <= allowed, "its bytes differ from a CPU's")


def quant_flashinfer(run: Run) -> None:
    """The same beside FlashInfer, which may first have to build its kernels."""
    reasons = {kind: "this is a dry run" if run.dry else why_no_peer(kind) for kind in PEER_GPUS}
    run.record(left_out={kind: reason for kind, reason in reasons.items() if reason})
    if all(reasons.values()):
        return
    for rows, name, product in _workloads(run):
        if not reasons[product.kind]:
            with run.attempt(f"{name} with {rows} rows"):
                _beside_flashinfer(run, rows, name, product)
    if reasons["fp4"]:
        return
    for name, call in quantisers("cuda").items():
        with run.attempt(f"the {name} quantiser"):
            moved = moved_bytes(call(ours), call(theirs))
            run.record(quantiser=name, share_unlike_flashinfer=moved)
            _require(moved <= MOST_TIES, "its bytes differ from FlashInfer's")


def _beside_flashinfer(run: Run, rows: int, name: str, product: Product) -> None:
    copies, got = _copies(product, run.layers), product.call(ours, *product.operands)
    steps, errors, refused = {}, {}, {}
    for backend in product.peer_backends:
        call = functools.partial(product.call, theirs, **({"backend": backend} if backend else {}))
        label = backend or "default"
        try:
            with entry_points.autotune(True):
                errors[label] = difference(got, call(*product.operands))
            steps[label] = as_a_graph(functools.partial(_in_torch, call, copies, run.layers), run.layers)
        except Exception as error:  # each of its backends is for only some GPUs
            refused[label] = f"{type(error).__name__}: {error}"[-2000:]
    _require(bool(steps), f"none of FlashInfer's backends ran: {refused}")
    times = run.measure({"ours": _in_jax(product, copies, run.layers)} | steps)
    timing = times.pop("ours")
    peers = {label: fields_of(each) | {"difference": errors[label]} for label, each in times.items()}
    ratio = speed_up(timing, list(times.values()))
    run.record(product=name, rows=rows, **fields_of(timing), speed_up=ratio, peers=peers, refused=refused)
    _require(all(error < PEER_TOLERANCE for error in errors.values()), "it differs from FlashInfer")


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise AssertionError(otherwise)


def _width(run: Run) -> int:
    return 128 if run.dry else WIDTH


def _workloads(run: Run) -> Iterator[tuple[int, str, Product]]:
    for rows in ROWS[:1] if run.dry else ROWS:
        for name, product in products(rows, _width(run), _width(run), "cpu" if run.dry else "cuda"):
            yield rows, name, product


def _copies(product: Product, layers: int) -> list[tuple[torch.Tensor, ...]]:
    """Enough that no layer finds its weights in L2."""
    count = copies_needed(sum(x.nbytes for x in product.operands), layers)
    return [tuple(x.clone() for x in product.operands) for _ in range(count)]


def _in_jax(product: Product, copies: list[tuple[torch.Tensor, ...]], layers: int) -> TimedStep:
    """Many products in one program, so that launching from Python is not what is timed."""
    arrays = [tuple(bridge.to_jax(x) for x in operands) for operands in copies]
    program = jax.jit(functools.partial(in_turn, functools.partial(product.call, jaxattn.quant), layers))
    return TimedStep(functools.partial(program, arrays), layers)


def _in_torch(call: Callable[..., Any], copies: list[tuple[torch.Tensor, ...]], layers: int) -> list[torch.Tensor]:
    return [call(*copies[layer % len(copies)]) for layer in range(layers)]
