"""The calls by which FlashInfer is timed, on its signatures and its Torch references."""

import dataclasses

import jax
import pytest
import torch

from benchmarks.flashinfer_routes import routes, step_of
from benchmarks.gpu_flashinfer import problem_of
from jaxattn.offline.workloads import GPU_WORKLOADS
from jaxattn.torch_backend import probes, reference
from tests import peers
from tests.cases import BF16, TOLERANCE, assert_close
from tests.torch_cases import array

pytestmark = pytest.mark.floor
DECODE = ["decode fa2", "decode fa3", "decode without tensor cores"]
PREFILL = ["prefill fa2", "prefill fa3"]
ROUTES = {
    "window": DECODE,
    "fp8": ["decode fa2", "decode without tensor cores"],
    "verify": PREFILL,
    "mixed": [*PREFILL, *(f"{prefill} + {decode}" for prefill in PREFILL for decode in DECODE)],
}


def on_the_reference(call):
    """In the place of `launch.prepare`."""

    def launch(**changes):
        field = "arguments" if call.plan is None else "run"
        changed = dataclasses.replace(call, **{field: getattr(call, field) | changes})
        peers.check_signatures(changed)
        changes["out"].copy_(peers.flashinfer_reference(changed))

    return launch


@pytest.mark.parametrize(("name", "trtllm"), [*((name, False) for name in ROUTES), ("mixed", True)])
@pytest.mark.long
def test_every_route_writes_each_layers_answer_into_the_output_that_it_is_given(name, trtllm, monkeypatch):
    monkeypatch.setattr(probes, "supports_trtllm_attention", lambda: trtllm)
    workload = dataclasses.replace(GPU_WORKLOADS[name].shrunk(), num_heads=8, num_kv_heads=2, head_dim=64)
    q, cache, batch = workload.arguments()
    other = jax.tree.map(lambda x: x[::-1] if x.ndim else x, (q, cache))
    copies = [problem_of(workload, q, cache, batch), problem_of(workload, *other, batch)]
    wanted = [reference.attend(problem)[0].double().numpy() for problem in copies]
    found = routes(copies[0])
    assert list(found) == (["trtllm", "trtllm + trtllm"] if trtllm else ROUTES[name])
    for route in found.values():
        outs = [torch.full_like(copies[0].q, torch.nan) for _ in copies]
        step_of(route, on_the_reference, copies, outs)()
        for out, want in zip(outs, wanted, strict=True):
            assert_close(array(out), want, TOLERANCE[BF16])
