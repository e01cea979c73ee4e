"""The part of `benchmarks.peer` for MLA decode.

The kernels' tiles differ, so each is charged for all the heads of one request: its loop counts once for each tile that
those heads need, whether or not they fill it.
"""

import collections
import math
from pathlib import Path

from benchmarks import flashinfer_kernels
from benchmarks.flashinfer_kernels import PeerKernel
from benchmarks.peer_rows import MOST_INSTRUCTIONS, Row, compiled, loops_with, table, times
from benchmarks.sass_loops import CLASSES, Counts
from jaxattn.backends.mosaic.backend import MosaicBackend
from jaxattn.backends.triton.backend import TritonBackend
from jaxattn.offline.devices import card
from jaxattn.offline.machine_code import KernelReport
from jaxattn.offline.replay import problem_of
from jaxattn.offline.workloads import MODEL_WORKLOADS, Workload

_GPU = card("sm_90").gpu


def compare(folder: Path) -> bool:
    """Prints the table, and returns whether the target is met."""
    peer = flashinfer_kernels.build(folder, "MLA")
    rows, ratios = [], {}
    for workload in MODEL_WORKLOADS["mla-16"], MODEL_WORKLOADS["mla-128"]:
        theirs, mosaic = _theirs(workload, peer), _mosaic(workload)
        rows += [theirs, mosaic, _triton(workload)]
        ratios[workload.num_heads] = mosaic.non_matrix_in_all / theirs.non_matrix_in_all
    print(f"\n{table(*rows)}\n")
    found = " and ".join(f"{ratio:.2f} with {heads} heads" for heads, ratio in ratios.items())
    print(f"Mosaic over FlashInfer: MLA's non-matrix instructions {found} (target: at most {MOST_INSTRUCTIONS:.2f}).")
    return max(ratios.values()) <= MOST_INSTRUCTIONS


def _theirs(workload: Workload, peer: PeerKernel) -> Row:
    """One warpgroup computes the scores and the other loads, and each takes half of the output."""
    kernel, tiles = peer.report, math.ceil(workload.num_heads / peer.tile_rows)
    compute = times(4 * tiles, leader_and_follower(kernel))
    name = f"FlashInfer, {workload.num_heads} heads"
    return Row(name, kernel, peer.tile_keys, compute, collections.Counter(), peer.bytes_in_flight)


def _mosaic(workload: Workload) -> Row:
    tile, job = MosaicBackend(_GPU).jobs(problem_of(*workload.shapes(), **workload.options))[0]
    kernel, tiles = compiled(workload, "mosaic", "mosaic"), math.ceil(workload.num_heads / job.tile_rows)
    compute = leader_and_follower(kernel) if tile.splits_columns else loops_with(kernel, "HGMMA")[0]
    latent_loop, rope_loop = loops_with(kernel, "UTMALDG", tile.keys // workload.page_size)[:2]  # a warp each
    rope_dim = workload.head_dim - workload.value_dim
    in_flight = tile.keys * 2 * (tile.v_stages * workload.value_dim + tile.k_stages * rope_dim)
    name = f"Mosaic, {workload.num_heads} heads"
    return Row(name, kernel, tile.keys, times(4 * tiles, compute), times(tiles, latent_loop + rope_loop), in_flight)


def _triton(workload: Workload) -> Row:
    tile, job = TritonBackend(_GPU).jobs(problem_of(*workload.shapes(), **workload.options))[-1]
    kernel, tiles = compiled(workload, "triton", "attention"), math.ceil(workload.num_heads / job.tile_rows)
    compute = times(kernel.num_warps * tiles, loops_with(kernel, CLASSES["matrix"])[0])
    blocks = (kernel.shared_bytes // workload.bytes_per_key - tile.rows) // tile.keys
    in_flight = tile.workers_per_sm * blocks * tile.keys * workload.bytes_per_key
    return Row(f"Triton, {workload.num_heads} heads", kernel, tile.keys, compute, collections.Counter(), in_flight)


def leader_and_follower(kernel: KernelReport) -> Counts:
    """An iteration of one warp of each warpgroup that multiplies. Only the leader takes exponentials."""
    found = loops_with(kernel, "HGMMA")
    follower = found[0]
    leaders = [loop for loop in found if loop["MUFU"] and loop["HGMMA"] > follower["HGMMA"]]
    if follower["MUFU"] or not leaders:
        raise RuntimeError(f"{kernel.name} does not have one loop with a softmax and one without")
    return leaders[0] + follower
