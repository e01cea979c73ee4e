"""The report must be able to show bad news."""

import jax
import jax.numpy as jnp
import pytest

from jaxattn import offline
from jaxattn.offline.machine_code import assemble

pytestmark = [pytest.mark.floor, pytest.mark.machine_code]


def test_a_copy_and_a_loop_outside_the_graph_are_reported():
    def wasteful(x):
        y = jax.lax.optimization_barrier(x[::-1])
        return jax.lax.while_loop(lambda total: total < 9, lambda total: total + y[total], 0)

    report = offline.report(wasteful, jax.ShapeDtypeStruct((2**20,), jnp.int32))
    assert report.temp_bytes >= 2**22 and "While" in report.uncaptured and report.kernels == ()


def test_spills_are_reported():
    loads = "".join(f"ld.volatile.global.f32 %f{i}, [%p+{4 * i}];" for i in range(80))
    stores = "".join(f"st.volatile.global.f32 [%p+{4 * i}], %f{79 - i};" for i in range(80))
    body = f".reg .f32 %f<80>; .reg .u64 %p; ld.param.u64 %p, [p]; {loads} {stores} ret;"
    ptx = f".version 8.7\n.target sm_90\n.address_size 64\n.entry k(.param .u64 p) .maxnreg 32 {{ {body} }}"
    kernel = assemble("k", ptx, 1, 0)
    assert kernel.registers <= 32 < kernel.spill_bytes
    assert kernel.wide_loads == kernel.tensor_core_instructions == 0


def test_an_unknown_architecture_is_refused():
    with pytest.raises(ValueError, match="arch must be one of sm_80"):
        offline.describe_gpu("sm_70")
