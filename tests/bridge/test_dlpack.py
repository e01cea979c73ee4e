import gc
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jaxattn import bridge
from jaxattn.bridge import private
from tests.torch_cases import DEVICES, array

pytestmark = pytest.mark.floor


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "int32", "uint8"])
def test_both_directions_share_memory(name, device):
    tensor = torch.arange(24, device=device).view(2, 3, 4).to(getattr(torch, name)).permute(2, 0, 1)
    imported = bridge.to_jax(tensor)
    back = bridge.to_torch(imported)
    assert imported.unsafe_buffer_pointer() == back.data_ptr() == tensor.data_ptr()
    assert (imported.dtype.name, back.dtype, back.stride()) == (name, tensor.dtype, tensor.stride())
    want = array(tensor)
    del tensor, imported
    gc.collect()
    np.testing.assert_array_equal(array(back), want)


@pytest.mark.parametrize(
    ("tensor", "error", "message"),
    [
        (torch.arange(4), TypeError, "int64.*int32"),
        (torch.zeros(4, dtype=torch.float64), TypeError, "float64"),
        (torch.zeros(4, 2, 16)[:, 0], ValueError, "gaps"),
        (torch.zeros(16).expand(2, 16), ValueError, "overlaps"),
        (torch.zeros(64)[1:], ValueError, "aligned to 64 bytes"),
        (torch.zeros(4, device="meta"), ValueError, "on meta"),
        (np.zeros(4, np.float32), TypeError, "must be a Torch tensor"),
    ],
)
def test_what_would_need_a_copy_is_refused(tensor, error, message):
    with pytest.raises(error, match=message):
        bridge.to_jax(tensor)


def test_to_torch_needs_a_live_array():
    with pytest.raises(TypeError, match=r"outside jax\.jit"):
        jax.eval_shape(bridge.to_torch, np.zeros(2, np.float32))
    with pytest.raises(TypeError, match="must be a JAX array"):
        bridge.to_torch(np.zeros(2))
    deleted = jnp.asarray(np.zeros(2))
    deleted.delete()
    with pytest.raises(ValueError, match="donated or deleted"):
        bridge.to_torch(deleted)


def test_empty_arrays():
    assert bridge.to_torch(bridge.to_jax(torch.zeros(0, 3))).shape == (0, 3)


def test_private_interfaces():
    tensor = torch.zeros(4)
    view = tensor[1:]
    assert private.import_from_host(tensor, jax.devices("cpu")[0]).unsafe_buffer_pointer() == tensor.data_ptr()
    private.revoke(tensor.untyped_storage(), "the reason")
    with pytest.raises(RuntimeError, match="the reason"):
        view.sum()
    remembered = jnp.asarray(np.ones(2))
    remembered._npy_value = np.zeros(2)
    private.forget_host_view(remembered)
    assert np.asarray(remembered).tolist() == [1, 1]


def test_without_torch_the_extra_is_named():
    script = """
import sys
sys.modules["torch"] = None
import jaxattn
for name in "bridge", "torch_backend":
    try:
        __import__(f"jaxattn.{name}")
    except ImportError as error:
        print(error)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.count('pip install "jaxattn[torch]"') == 2


def add_one(array):
    return jax.jit(lambda x: x + 1, donate_argnums=0)(array).block_until_ready()


@pytest.mark.parametrize("device", DEVICES)
def test_donating_an_import_overwrites_the_tensor_only_on_a_gpu(device):
    tensor = torch.ones(1024, device=device)
    assert (add_one(bridge.to_jax(tensor)) == 2).all()
    assert (tensor == (2 if device == "cuda" else 1)).all()


@pytest.mark.parametrize("device", DEVICES)
def test_donating_an_export_raises_only_on_a_gpu(device):
    exported = jnp.ones(1024, device=jax.devices(device)[0])
    tensor = bridge.to_torch(exported)
    if device == "cuda":
        with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="buffer with external reference"):
            add_one(exported)
        assert (exported == 1).all()
    else:
        assert (add_one(exported) == 2).all()
    assert (tensor == 1).all()
