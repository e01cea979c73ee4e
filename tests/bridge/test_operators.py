import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

from jaxattn import bridge, torch_backend
from tests.cases import E4M3, F32, Case
from tests.torch_cases import DEVICES, array, batch_of, kv_of, tensor, verify

CASE = Case([(3, 21), (1, 9)], heads=4, dim=16, dtype=F32, tokens=6)  # one shape, so that few programs are compiled
KEY_STARTS = [0, 21, 30]


def inputs(device="cpu"):
    return tensor(CASE.q, device), kv_of(CASE, device), *batch_of(CASE, device)


def keys_and_values(device="cpu"):
    return [tensor(np.concatenate([request[i] for request in CASE.requests]), device) for i in (1, 2)]


def layer(q, kv, starts, lens, table, new, slots, scale):
    bridge.write_kv(kv, new, 2 * new, slots)
    return bridge.paged_attention(q, kv, starts, lens, table, scale=scale, return_lse=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("tiny", [True, False])
def test_strided_and_misaligned_inputs(device, tiny, monkeypatch):
    if not tiny:
        monkeypatch.setattr(bridge.dlpack, "_QUICKER_TO_COPY", 4)
    q, kv, starts, lens, table = inputs(device)
    fused = torch.cat([q, torch.full_like(q, torch.nan)], dim=1)[:, :4]
    shifted = torch.cat([q.new_zeros(1), q.flatten()])[1:].view(q.shape)
    for given in fused, shifted, q.clone().requires_grad_():
        metadata = starts.long(), lens.tolist(), table.T.contiguous().T
        verify(CASE, bridge.paged_attention(given, kv.transpose(2, 3), *metadata, layout="HND", return_lse=True))


@pytest.mark.parametrize("device", DEVICES)
def test_varlen(device):
    q, _, starts, *_ = inputs(device)
    verify(CASE, bridge.varlen_attention(q, *keys_and_values(device), starts, KEY_STARTS, return_lse=True))


@pytest.mark.floor
def test_there_is_no_gradient():
    q, *rest = inputs()
    for result in bridge.paged_attention(q.requires_grad_(), *rest, return_lse=True):
        with pytest.raises(NotImplementedError, match="forward only"):
            result.sum().backward()


class Recorder(TorchDispatchMode):
    """Notes the operator calls that the public functions make."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "jaxattn":
            self.calls.append((operator, args))
        return operator(*args, **kwargs or {})


@pytest.mark.floor
def test_opcheck():
    q, kv, *batch = inputs()
    kv, new = kv.nan_to_num(), torch.randn(2, 2, 16)
    with Recorder() as recorder:
        bridge.paged_attention(q.nan_to_num(), kv, *batch, return_lse=True)
        bridge.varlen_attention(q.nan_to_num(), *keys_and_values(), batch[0], KEY_STARTS, return_lse=True)
        bridge.write_kv(kv, new, new, [3, -1])
        bridge.write_kv((kv[:, 0].clone(), kv[:, 1].clone()), new, new, [3, -1])
    assert len(recorder.calls) == 4
    for operator, args in recorder.calls:
        fresh = [torch.randn_like(args[0]), *args[1:]]  # so that a write changes something
        if operator is torch.ops.jaxattn.write_kv.default:
            fresh[1] = fresh[0].clone()
        assert set(torch.library.opcheck(operator, tuple(fresh)).values()) == {"SUCCESS"}


@pytest.mark.long
@pytest.mark.parametrize("device", DEVICES)
def test_one_compilation_serves_changing_lengths_and_scales(device, compilations):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")
    compiled = torch.compile(layer, fullgraph=True, backend=counter)
    rng, q = np.random.default_rng(0), torch.randn(CASE.q.shape, device=device)
    kv = torch.randn(kv_of(CASE).shape, device=device)
    model = kv.clone()
    for step in range(200):
        query_lens = rng.integers(0, 4, 2)
        host = np.cumsum([0, *query_lens]), rng.integers(1, 48, 2) * (query_lens > 0), rng.integers(5, size=(2, 3))
        batch = [torch.tensor(x, dtype=torch.int32, device=device) for x in host]
        new, slots = torch.randn(1, 2, 16, device=device), torch.tensor([step % 80], device=device)
        scale = torch.tensor(rng.uniform(0.1, 0.3), dtype=torch.float32)
        got = compiled(q, kv, *batch, new, slots, scale)
        torch_backend.write_kv(model, new, 2 * new, slots, backend="reference")
        want = torch_backend.paged_attention(q, model, *batch, scale=scale, return_lse=True, backend="reference")
        torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-5)
        if not step:
            compilations.clear()
    assert torch.equal(kv, model)
    assert (counter.frame_count, len(compilations)) == (1, 0)


@pytest.mark.floor
def test_one_compilation_serves_every_layer_given_as_an_int():
    def step(kv, new, layer):
        bridge.write_kv(kv, new, new, [0], layer=layer)
        return bridge.paged_attention(torch.zeros(1, 2, 16), kv, [0, 1], [1], [[0]], layer=layer)

    torch.compiler.reset()
    counter, kv = CompileCounterWithBackend("eager"), torch.zeros(12, 1, 2, 4, 2, 16)
    compiled = torch.compile(step, fullgraph=True, backend=counter)
    for layer in range(len(kv)):
        assert (compiled(kv, torch.full((1, 2, 16), layer + 1.0), layer) == layer + 1).all()
    assert counter.frame_count <= 2  # the first call takes it for a constant


def test_the_operators_still_take_the_arguments_that_exported_programs_hold():
    q, kv, *batch = inputs()
    storage = kv, None, torch.float32, "NHD", 1, torch.ones(()), torch.ones(()), None
    released = {"scale": None, "q_scale": None, "alibi_slopes": None, "sinks": None, "left": 3, "right": 0}
    released |= {"soft_cap": 2.0, "out_dtype": torch.float32, "return_lse": True, "batch_invariant": False}
    operator = torch.ops.jaxattn.paged_attention
    verify(CASE, operator(q, *batch, "auto", *storage, **released), sliding_window=4, soft_cap=2.0)
    verify(CASE, operator(q, *batch, "auto", *storage, *released.values()), sliding_window=4, soft_cap=2.0)


@pytest.mark.floor
def test_compiling_views_and_varlen():
    def both(q, kv, k, v, starts, lens, table):
        bridge.write_kv(kv.transpose(2, 3).unbind(1), k[:1], v[:1], [0], layout="HND")
        paged = bridge.paged_attention(q, kv.transpose(2, 3), starts, lens, table, layout="HND", return_lse=True)
        return paged, bridge.varlen_attention(q, k, v, starts, KEY_STARTS, return_lse=True)

    (q, kv, *batch), (k, v) = inputs(), keys_and_values()
    for result in torch.compile(both, fullgraph=True, backend="aot_eager")(q, kv, k, v, *batch):
        verify(CASE, result)
    assert torch.equal(kv[0, :, 0], torch.stack([k[0], v[0]]))


def test_a_compiler_is_given_a_uint8_cache_as_it_is():
    def attend(q, kv):
        return bridge.paged_attention(q, kv.unbind(1), [0, 1], [1], [[0]], dtype="fp8")

    q, kv = torch.ones(1, 1, 16), torch.full((2, 2, 4, 1, 16), 0x40, dtype=torch.uint8)
    with Recorder() as recorder:
        attend(q, kv)
    assert not any(getattr(x, "dtype", None) == torch.float8_e4m3fn for x in recorder.calls[0][1])
    assert (torch.compile(attend, fullgraph=True, backend="aot_eager")(q, kv) == 2).all()


def test_metadata_from_numpy_and_jax():
    q, kv, *batch = inputs()
    table = np.array(batch[2].tolist()[::-1], np.uint32)[::-1]
    got = bridge.paged_attention(q, kv, CASE.batch().query_start_loc, batch[1], table, soft_cap=np.float32(2))
    assert torch.equal(got, bridge.paged_attention(q, kv, *batch, soft_cap=2.0))


def test_the_interpreted_gpu_kernel_and_the_environment(monkeypatch):
    verify(CASE, bridge.paged_attention(*inputs(), return_lse=True, backend="triton-interpret"))
    monkeypatch.setenv("JAXATTN_BACKEND", "mosaic")
    with pytest.raises(NotImplementedError, match="JAXATTN_BACKEND"):
        bridge.paged_attention(*inputs(), return_lse=True)


@pytest.mark.parametrize("module", [bridge, torch_backend])
def test_padding_slots_change_no_byte(module, monkeypatch):
    case = Case([(1, 9)], dim=16, kv_dtype=E4M3)
    kv, new = kv_of(case).view(torch.uint8), torch.ones(3, 2, 16)
    before = array(kv)
    for slots in [-1, -1, -1], [-7, 48, 2**31 - 1]:
        assert module.write_kv(kv, new, new, slots, dtype=E4M3) is kv
    module.write_kv(kv, new[:0], new[:0], [], dtype="float8_e4m3fn")
    np.testing.assert_array_equal(array(kv), before)
    monkeypatch.setenv("JAXATTN_CHECK", "1")
    with pytest.raises(ValueError, match=r"slots\[1\] is 48"):
        module.write_kv(kv, new, new, [0, 48, -1], dtype=E4M3)


@pytest.mark.parametrize("module", [bridge, torch_backend])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"seq_lens": torch.tensor([21, 2**32 + 9])}, ValueError, "seq_lens holds 4294967305"),
        ({"seq_lens": torch.tensor([21.0, 9.0])}, TypeError, "seq_lens.dtype"),
        ({"seq_lens": [21]}, ValueError, "must have shapes"),
        ({"block_table": [[1, 2], [3]]}, ValueError, "block_table must be a rectangular"),
        ({"q": CASE.q}, TypeError, "q must be a Torch tensor"),
        ({"q": torch.zeros(6, 3, 16)}, ValueError, "multiple of the 2 KV heads"),
        ({"q": torch.zeros(6, 4, 32)}, ValueError, "head_dim of 16"),
        ({"q": torch.zeros(6, 4, 16).to(torch.float8_e4m3fn)}, ValueError, "q_scale is required"),
        ({"layout": "nhd"}, ValueError, "layout must be"),
        ({"kv_axis": None}, TypeError, "pair"),
        ({"layer": 0}, ValueError, "no layer axis"),
        ({"kv": torch.zeros(2, 5, 2, 16, 2, 16)}, ValueError, "layer is required"),
        ({"kv": torch.zeros(2, 5, 2, 16, 2, 16), "layer": 2}, ValueError, "layer is 2"),
        ({"dtype": torch.float16}, ValueError, "never converted"),
        ({"k_scale": 0.0}, ValueError, "k_scale must be positive"),
        ({"scale": float("nan")}, ValueError, "scale must be finite"),
        ({"sinks": [1.0]}, ValueError, "sinks must have shape"),
        ({"sliding_window": 0}, ValueError, "at least 1"),
        ({"sliding_window": 2, "window": (1, 0)}, ValueError, "not both"),
        ({"window": (-1, -1)}, ValueError, "None for no bound"),
        ({"soft_cap": -1.0}, ValueError, "soft_cap"),
        ({"causal": 1}, TypeError, "True or False"),
        ({"softcap": 1.0}, TypeError, "softcap"),
        ({"backend": "fast"}, ValueError, "backend must be"),
    ],
)
def test_bad_attention_arguments(module, change, error, message):
    names = "q", "kv", "query_start_loc", "seq_lens", "block_table"
    with pytest.raises(error, match=message):
        module.paged_attention(**dict(zip(names, inputs(), strict=True)) | change)


@pytest.mark.parametrize("module", [bridge, torch_backend])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"slots": torch.tensor([2**32])}, "does not fit in int32"),
        ({"v": torch.ones(1, 1, 16)}, "v must have shape"),
        ({"kv": torch.zeros(1, 2, 4, 2, 16).expand(3, -1, -1, -1, -1)}, "share memory"),
        ({"kv": (torch.zeros(3, 4, 2, 16),) * 2}, "same memory"),
    ],
)
def test_bad_write_arguments(module, change, message):
    new = torch.ones(1, 2, 16)
    with pytest.raises(ValueError, match=message):
        module.write_kv(**{"kv": torch.zeros(3, 2, 4, 2, 16), "k": new, "v": new, "slots": [0]} | change)
