"""Our main loops beside FlashInfer's, for an H100: `python -m benchmarks.peer`. It needs nvcc, but no GPU.

These are static figures, read from machine code, and not timings. It exits with status 1 if a target is missed.
"""

import argparse
import collections
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks import flashinfer_kernels, peer_latent
from benchmarks.flashinfer_kernels import PeerKernel
from benchmarks.peer_rows import KEYS, MOST_INSTRUCTIONS, Row, compiled, loops_with, table, times
from benchmarks.sass_loops import CLASSES
from jaxattn.attention.problems import paged_problem
from jaxattn.backends.mosaic.backend import MosaicBackend
from jaxattn.backends.triton.backend import TritonBackend
from jaxattn.offline.devices import card
from jaxattn.offline.workloads import GPU_WORKLOADS

_KEY_BYTES = 2 * flashinfer_kernels.HEAD_SIZE  # of K, or of V


def _theirs(name: str, peer: PeerKernel) -> Row:
    kernel, loader = peer.report, collections.Counter[str]()
    if name == "prefill":  # two warpgroups compute, and one loads 16 bytes per thread at a time
        compute = times(8, loops_with(kernel, "HGMMA")[0])
        loader = times(4, loops_with(kernel, "LDGSTS", 2 * peer.tile_keys * _KEY_BYTES // (128 * 16))[0])
    else:
        compute = times(kernel.num_warps, loops_with(kernel, "LDGSTS")[0])
    return Row(kernel.name, kernel, peer.tile_keys, compute, loader, peer.bytes_in_flight)


def _ours(name: str) -> Iterator[Row]:
    workload, gpu = GPU_WORKLOADS[name], card("sm_90").gpu
    launch = 1 if name == "prefill" else 0  # the wide tile follows the narrow one
    problem = paged_problem(*workload.shapes())

    tile, _ = MosaicBackend(gpu).jobs(problem)[launch]
    kernel = compiled(workload, "mosaic", f"mosaic_{name}")
    k_loop, v_loop = loops_with(kernel, "UTMALDG", tile.keys // workload.page_size)[:2]  # a warp each
    compute = times(4 * tile.consumers, loops_with(kernel, "HGMMA")[0])
    in_flight = (tile.k_stages + tile.v_stages) * tile.keys * _KEY_BYTES
    yield Row(f"Mosaic {name}", kernel, tile.keys, compute, k_loop + v_loop, in_flight)

    shape, _ = TritonBackend(gpu).jobs(problem)[launch]
    kernel = compiled(workload, "triton", "attention")
    block_bytes = 2 * shape.keys * _KEY_BYTES
    in_flight = shape.workers_per_sm * ((kernel.shared_bytes - shape.rows * _KEY_BYTES) // block_bytes) * block_bytes
    compute = times(kernel.num_warps, loops_with(kernel, CLASSES["matrix"])[0])
    yield Row(f"Triton {name}", kernel, shape.keys, compute, collections.Counter(), in_flight)


def _compare(folder: Path) -> bool:
    """Prints the table for prefill and decode, and returns whether the targets are met."""
    names = "prefill", "decode", "tensor-core decode"
    peer, *decoders = (_theirs(name, flashinfer_kernels.build(folder, name)) for name in names)
    (prefill, triton_prefill), (decode, triton_decode) = _ours("prefill"), _ours("decode")
    print(f"\n{table(peer, prefill, triton_prefill, *decoders, decode, triton_decode)}")

    in_all = prefill.non_matrix_in_all / peer.non_matrix_in_all
    computing = prefill.non_matrix(prefill.compute) / peer.non_matrix(peer.compute)
    in_flight = decode.bytes_in_flight / max(row.bytes_in_flight for row in decoders)
    print(
        f"\nMosaic over FlashInfer: prefill's non-matrix instructions {in_all:.2f}, or {computing:.2f} without loaders"
    )
    print(f"(target: at most {MOST_INSTRUCTIONS:.2f}); decode's bytes in flight {in_flight:.2f} (target: at least 1).")
    return max(in_all, computing) <= MOST_INSTRUCTIONS and in_flight >= 1


def main() -> int:
    parts = {"standard": _compare, "mla": peer_latent.compare}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build/flashinfer"), metavar="DIR", help="keeps the cubins")
    parser.add_argument("--only", choices=parts, help="the default is both")
    args = parser.parse_args()
    print(f"Static figures, not timings. Warp instructions issued for {KEYS} keys of one KV head, and bytes per SM.")
    met = [compare(args.build) for name, compare in parts.items() if args.only in (None, name)]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
