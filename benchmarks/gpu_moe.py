"""The stage of `benchmarks.gpu_check` that checks and times `moe.experts`, beside FlashInfer's `cutlass_fused_moe`."""

import dataclasses
import functools
import importlib.metadata
import itertools
import os
from typing import Any
from unittest import mock

import jax
import torch

from benchmarks.gpu_quant import difference
from benchmarks.gpu_run import Run, fields_of, speed_up
from benchmarks.gpu_stages import as_a_graph, wait_for_torch
from benchmarks.moe_workloads import FORMATS, QWEN3_30B, TINY, Mixture, MixtureSizes, routed_tokens
from jaxattn import bridge, moe
from jaxattn.backends.target import current_target
from jaxattn.torch_backend import entry_points
from jaxattn.tuning.layers import copies_needed, copies_of, in_turn
from jaxattn.tuning.timing import TimedStep

TOKENS = (16, 4096)
MOST_LAYERS = 8  # there are ten programs to compile, and a layer is long enough to hide a step's launch
TOLERANCE = 0.01  # the relative error of a whole result, with three roundings to bfloat16 in it
# FlashInfer rounds the inputs of both products to the weights' format, except with MXFP4. A wrong layout gives about 1.
PEER_TOLERANCES = {"bfloat16": 0.02, "fp8": 0.1, "fp8-block": 0.1, "nvfp4": 0.3, "mxfp4": 0.02}
# The least and the greatest compute capability on which it has each format. Later GPUs' MXFP4 wants MXFP8 tokens.
PEER_GPUS = {
    "bfloat16": ((8, 9), (99, 0)),
    "fp8": ((8, 9), (99, 0)),
    "fp8-block": ((9, 0), (9, 0)),
    "nvfp4": ((10, 0), (99, 0)),
    "mxfp4": ((9, 0), (9, 0)),
}


@dataclasses.dataclass(frozen=True)
class TimedMixture:
    """What is kept of our own timing, for the comparison."""

    label: dict[str, Any]
    mixture: Mixture
    inputs: tuple[torch.Tensor, torch.Tensor, torch.Tensor]
    want: torch.Tensor
    copies: int
    step: TimedStep


def timings(run: Run) -> None:
    """Both sides are given the picks. All of our times are saved before FlashInfer is even imported."""
    sizes, device = (TINY, "cpu") if run.dry else (QWEN3_30B, "cuda")
    timed = []
    for format in ("nvfp4",) if run.dry else FORMATS:
        mixture = Mixture.random(format, sizes, device)
        for count in TOKENS[:1] if run.dry else TOKENS:
            with run.attempt(f"{format} with {count} tokens"):
                timed.append(_alone(run, sizes, mixture, routed_tokens(count, sizes, device)))

    if not run.dry and (reason := why_no_peer(torch.cuda.get_device_capability())):
        run.record(peer="FlashInfer", left_out=reason)
        return
    for ours in timed:
        least, greatest = PEER_GPUS[ours.label["format"]]
        if run.dry or least <= torch.cuda.get_device_capability() <= greatest:
            with run.attempt("FlashInfer on {format} with {tokens} tokens".format(**ours.label)):
                _beside_flashinfer(run, ours)
        else:
            run.record(**ours.label, peer="FlashInfer", left_out="it has no such kernel for this GPU")


def why_no_peer(capability: tuple[int, int]) -> str | None:
    """This builds nothing. FlashInfer's module of experts has far too many kernels to build within a stage."""
    architecture = f"{capability[0]}{capability[1]}"
    try:
        from flashinfer.fused_moe.core import get_cutlass_fused_moe_module

        with mock.patch.dict(os.environ, FLASHINFER_DISABLE_JIT="1"):
            get_cutlass_fused_moe_module(architecture)
    except Exception as error:
        module = getattr(error, "spec", None)  # the one that it would have built
        if module is None:
            return f"{type(error).__name__}: {error}"[-2000:]
        if not module.is_compiled:  # with that setting, it also refuses one that it built earlier
            return (
                f"its module {module.name} is not built; install flashinfer-jit-cache, or call "
                f"flashinfer.fused_moe.core.get_cutlass_fused_moe_module('{architecture}') beforehand"
            )
    return None


def _alone(
    run: Run, sizes: MixtureSizes, mixture: Mixture, inputs: tuple[torch.Tensor, torch.Tensor, torch.Tensor]
) -> TimedMixture:
    x, ids, weights = inputs
    layers, bytes_read = min(run.layers, MOST_LAYERS), mixture.bytes_read(ids)
    arrays = bridge.to_jax(x), mixture.w_in.in_jax(), mixture.w_out.in_jax(), *bridge.to_jax((ids, weights))
    copies = copies_of(arrays, copies_needed(bytes_read, layers))
    call = functools.partial(moe.experts, order="up_gate", backend=run.backend)
    step = TimedStep(functools.partial(jax.jit(functools.partial(in_turn, call, layers)), copies), layers)

    label, want = {"format": mixture.w_in.format, "tokens": len(x)}, mixture.reference(*inputs)
    error = difference(bridge.to_torch(step.run()[-1]), want)
    timing = run.measure({"ours": step})["ours"]
    flops = 6 * ids.numel() * sizes.hidden * sizes.intermediate
    rates = {"tb_per_s": bytes_read / timing.us / 1e6, "tflop_per_s": flops / timing.us / 1e6}
    run.record(**label, difference_from_float64=error, **fields_of(timing), **rates, kernels=timing.kernels)
    if not error < TOLERANCE:
        raise AssertionError(f"it differs from float64 by {error:.2e}")
    return TimedMixture(label, mixture, inputs, want, len(copies), step)


def _beside_flashinfer(run: Run, ours: TimedMixture) -> None:
    arguments = ours.mixture.flashinfer_arguments(*ours.inputs)
    copies = [arguments, *(jax.tree.map(_cloned, arguments) for _ in range(ours.copies - 1))]
    outs = [torch.full_like(ours.inputs[0], torch.nan) for _ in range(ours.step.layers)]

    def stand_in(output: torch.Tensor, **_: Any) -> None:
        output.copy_(ours.want)

    launch = stand_in if run.dry else entry_points.cutlass_fused_moe

    def step() -> list[torch.Tensor]:
        for copy, out in zip(itertools.cycle(copies), outs):
            launch(**copy, output=out)
        return outs

    if run.dry:
        peer, theirs = "a stand-in", TimedStep(step, len(outs), wait_for_torch)
    else:
        with entry_points.autotune(True):
            launch(**arguments, output=outs[0])
        peer, theirs = f"FlashInfer {importlib.metadata.version('flashinfer-python')}", as_a_graph(step, len(outs))
    error = difference(theirs.run()[-1], ours.want)
    if not error < PEER_TOLERANCES[ours.label["format"]]:
        raise AssertionError(f"FlashInfer differs from float64 by {error:.2e}, so its time would mean nothing")
    times = run.measure({"ours": ours.step, "theirs": theirs})
    run.record(
        **ours.label,
        peer=peer,
        device=current_target().name,
        **fields_of(times["ours"]),
        speed_up=speed_up(times["ours"], [times["theirs"]]),
        peers={"cutlass_fused_moe": fields_of(times["theirs"]) | {"difference_from_float64": error}},
    )


def _cloned(argument: Any) -> Any:
    return argument.clone() if isinstance(argument, torch.Tensor) else argument
