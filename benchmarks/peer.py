"""Our main loops beside FlashInfer's, for an H100: `python -m benchmarks.peer`. It needs nvcc, but no GPU.

These are static figures, read from machine code, and not timings. It exits with status 1 if a target is missed.
"""

import argparse
import collections
import dataclasses
import functools
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks import flashinfer_kernels
from benchmarks.sass_loops import CLASSES, Counts, classify, loops
from jaxattn import offline
from jaxattn.attention.problems import paged_problem
from jaxattn.backends.mosaic.backend import MosaicBackend
from jaxattn.backends.registry import BackendName
from jaxattn.backends.triton.backend import TritonBackend
from jaxattn.offline.devices import card
from jaxattn.offline.machine_code import KernelReport
from jaxattn.offline.workloads import GPU_WORKLOADS

KEYS = 128  # counts are scaled to this many keys of one KV head
MOST_INSTRUCTIONS = 1.10
_MATRIX = CLASSES["matrix"]
_KEY_BYTES = 2 * flashinfer_kernels.HEAD_SIZE  # of K, or of V


@dataclasses.dataclass(frozen=True)
class Row:
    name: str
    kernel: KernelReport
    keys: int  # in one iteration
    compute: Counts  # one iteration, summed over the warps that run it
    loader: Counts  # the same, where other warps load
    bytes_in_flight: int

    def issued(self, *roles: Counts) -> dict[str, float]:
        totals = dict.fromkeys(CLASSES, 0.0)
        for opcode, count in sum(roles, collections.Counter()).items():
            totals[classify(opcode)] += count * KEYS / self.keys
        return totals

    def non_matrix(self, *roles: Counts) -> float:
        return sum(count for name, count in self.issued(*roles).items() if name != "matrix")

    def __str__(self) -> str:
        both = self.compute, self.loader
        counts = *self.issued(*both).values(), self.non_matrix(*both), self.non_matrix(self.compute)
        sizes = self.kernel.registers, self.kernel.shared_bytes / 1024, self.bytes_in_flight / 1024
        return "| " + " | ".join([self.name, *(f"{round(x):,}" for x in (*counts, *sizes))]) + " |"


def _loops(kernel: KernelReport, marker: str, count: int | None = None) -> list[Counts]:
    """Where `count` is given, the loops that hold just that many of the marker: one tile's worth."""
    found = [loop for loop in loops(kernel.sass, marker) if count in (None, loop[marker])]
    if not found:
        raise RuntimeError(f"{kernel.name} has no loop with {count or 'any'} {marker}")
    return found


def _times(warps: int, loop: Counts) -> Counts:
    return collections.Counter({opcode: warps * count for opcode, count in loop.items()})


def _peers(folder: Path) -> dict[str, Row]:
    rows = {}
    for name, peer in flashinfer_kernels.build(folder).items():
        kernel, loader = peer.report, collections.Counter[str]()
        if name == "prefill":  # two warpgroups compute, and one loads 16 bytes per thread at a time
            compute = _times(8, _loops(kernel, "HGMMA")[0])
            loader = _times(4, _loops(kernel, "LDGSTS", 2 * peer.tile_keys * _KEY_BYTES // (128 * 16))[0])
        else:
            compute = _times(kernel.num_warps, _loops(kernel, "LDGSTS")[0])
        rows[name] = Row(kernel.name, kernel, peer.tile_keys, compute, loader, peer.bytes_in_flight)
    return rows


def _ours(name: str) -> Iterator[Row]:
    workload, gpu = GPU_WORKLOADS[name], card("sm_90").gpu
    launch = 1 if name == "prefill" else 0  # the wide tile follows the narrow one
    problem = paged_problem(*workload.shapes())

    def compiled(backend: BackendName, prefix: str) -> KernelReport:
        report = offline.report(functools.partial(workload.step, backend=backend), *workload.shapes(), donate_argnums=1)
        return [kernel for kernel in report.kernels if kernel.name.startswith(prefix)][-1]

    tile, _ = MosaicBackend(gpu).jobs(problem)[launch]
    kernel = compiled("mosaic", f"mosaic_{name}")
    k_loop, v_loop = _loops(kernel, "UTMALDG", tile.keys // workload.page_size)[:2]  # a warp each
    compute = _times(4 * tile.consumers, _loops(kernel, "HGMMA")[0])
    in_flight = (tile.k_stages + tile.v_stages) * tile.keys * _KEY_BYTES
    yield Row(f"Mosaic {name}", kernel, tile.keys, compute, k_loop + v_loop, in_flight)

    shape, _ = TritonBackend(gpu).jobs(problem)[launch]
    kernel = compiled("triton", "attention")
    block_bytes = 2 * shape.keys * _KEY_BYTES
    in_flight = shape.workers_per_sm * ((kernel.shared_bytes - shape.rows * _KEY_BYTES) // block_bytes) * block_bytes
    compute = _times(kernel.num_warps, _loops(kernel, _MATRIX)[0])
    yield Row(f"Triton {name}", kernel, shape.keys, compute, collections.Counter(), in_flight)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build/flashinfer"), metavar="DIR", help="keeps the cubins")
    peers = _peers(parser.parse_args().build)
    (prefill, triton_prefill), (decode, triton_decode) = _ours("prefill"), _ours("decode")

    print(f"Static figures, not timings. Warp instructions issued for {KEYS} keys of one KV head, and bytes per SM.\n")
    columns = ["", *CLASSES, "non-matrix", "without loaders", "registers", "shared KiB", "KiB in flight"]
    print("| " + " | ".join(columns) + " |\n|---" + "|--:" * (len(columns) - 1) + "|")
    decoders = [row for name, row in peers.items() if name != "prefill"]
    print(peers["prefill"], prefill, triton_prefill, *decoders, decode, triton_decode, sep="\n")

    peer = peers["prefill"]
    in_all = prefill.non_matrix(prefill.compute, prefill.loader) / peer.non_matrix(peer.compute, peer.loader)
    computing = prefill.non_matrix(prefill.compute) / peer.non_matrix(peer.compute)
    in_flight = decode.bytes_in_flight / max(row.bytes_in_flight for row in decoders)
    print(
        f"\nMosaic over FlashInfer: prefill's non-matrix instructions {in_all:.2f}, or {computing:.2f} without loaders"
    )
    print(f"(target: at most {MOST_INSTRUCTIONS:.2f}); decode's bytes in flight {in_flight:.2f} (target: at least 1).")
    missed = max(in_all, computing) > MOST_INSTRUCTIONS or in_flight < 1
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
