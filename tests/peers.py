"""Attention by code that we did not write: Torch's SDPA, and the Torch references that FlashInfer ships."""

import inspect
import math
import os

import torch
from torch.nn.functional import scaled_dot_product_attention

from jaxattn.torch_backend import launch, translate, translate_latent
from tests.cases import LatentCase
from tests.torch_cases import tensor

os.environ["FLASHINFER_NO_DOWNLOAD"] = "1"


def sdpa(case, *, causal=True, scale=None, sliding_window=None, window=(None, None), q_scale=1.0, **options):
    """From the requests as they were made, without pages. A sink is one more key, with a value of zero."""
    slopes, sinks = options.pop("alibi_slopes", None), options.pop("sinks", None)
    ranges, mask = options.pop("key_ranges", None), options.pop("mask", None)
    assert not options, options
    out = torch.zeros((*case.q.shape[:2], case.out_dim), dtype=torch.float64)
    scale = case.scale if scale is None and isinstance(case, LatentCase) else scale
    left, right = (sliding_window - 1, 0) if sliding_window else window
    for request, start in zip(case.requests, case.starts, strict=False):
        q, k, v = (x.transpose(0, 1) for x in _real_values(case, request))
        queries, keys = q.shape[1], k.shape[1]
        visible = torch.ones(queries, keys, dtype=torch.bool)
        visible = visible if left is None else visible.triu(keys - queries - left)
        visible = visible if right is None and not causal else visible.tril(keys - queries + (0 if causal else right))
        if ranges is not None:
            begins, ends = torch.tensor(ranges[start : start + queries]).split(1, dim=1)
            visible = (torch.arange(keys) >= begins) & (torch.arange(keys) < ends)
        if mask is not None:
            visible = torch.tensor(mask[start : start + queries, :keys])
        bias = torch.zeros(case.heads, queries, keys + 1, dtype=torch.float64)
        if slopes is not None:
            distance = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys + 1)
            bias -= torch.tensor(slopes)[:, None, None] * distance.abs()
        bias[..., :-1].masked_fill_(~visible, -torch.inf)
        bias[..., -1] = -torch.inf if sinks is None else torch.tensor(sinks)[:, None]
        k, v = (torch.nn.functional.pad(x, (0, 0, 0, 1)) for x in (k, v))
        result = scaled_dot_product_attention(q * q_scale, k, v, bias, scale=scale, enable_gqa=True)
        out[start : start + queries] = result.transpose(0, 1)
    return out.numpy()


def _real_values(case, request):
    q, k, v = (tensor(x).double() for x in request)
    k, v = k * case.k_scale, v * case.v_scale
    return (q, torch.cat([k, v], dim=-1), k) if isinstance(case, LatentCase) else (q, k, v)


def check_signatures(call):
    """Every keyword must be one that the installed FlashInfer names, and none that it requires may be missing."""
    function = launch.resolve(call)
    checks = [(function, launch.with_workspace(call, lambda name: None), ())]
    if call.plan is not None:
        plan = function._plan_impl if call.function is translate.DECODE else function.plan  # which takes **kwargs
        checks += [(plan, launch.with_results(call.plan), (None,)), (function.run, call.run, (None,))]
    for target, keywords, instance in checks:
        signature = inspect.signature(target)
        assert keywords.keys() <= signature.parameters.keys(), target
        signature.bind(*instance, **keywords)


def _references_have_windows():
    """Those of 0.7.0 ignore `window_left`, although its kernels do not."""
    from flashinfer.trace.templates import attention

    return "window_left" in inspect.getsource(attention._trtllm_paged_attention_reference)


def _in_decodes_window(slots, window_left):
    """By the kernels' rule, a token sees itself and `window_left` keys before it."""
    return [each[-window_left - 1 :] for each in slots]


def _slots(pages, lens, size):
    return [(ids[:, None] * size + torch.arange(size)).flatten()[:n] for ids, n in zip(pages, lens, strict=True)]


def _as_table(slots):
    return torch.nn.utils.rnn.pad_sequence(slots, batch_first=True), torch.tensor([len(each) for each in slots])


def flashinfer_reference(call):
    """What FlashInfer's references give for the arguments that its kernels would get, or None if none applies."""
    from flashinfer.trace.templates import attention

    if call.plan is None:
        if call.arguments["sinks"] is not None:
            return None
        decode = call.function is translate.TRTLLM_DECODE
        run = attention._trtllm_batch_decode_reference if decode else attention._trtllm_batch_context_reference
        fused = torch.stack([x.float() for x in call.arguments["kv_cache"]], dim=1)
        given = launch.with_workspace(call, lambda name: None) | {"kv_cache": fused}
        if decode and given["window_left"] >= 0 and not _references_have_windows():
            size = fused.shape[3]
            slots = _slots(given["block_tables"], given["seq_lens"], size)
            given["block_tables"], given["seq_lens"] = _as_table(_in_decodes_window(slots, given["window_left"]))
            given["kv_cache"] = fused.permute(0, 3, 1, 2, 4).flatten(0, 1)[:, :, :, None]
        return run(**given)

    if call.function is translate_latent.MLA:
        return _latent_reference(call)
    plan = {name.removeprefix("paged_kv_"): value for name, value in call.plan.items()}
    if plan["logits_soft_cap"] or plan["pos_encoding_mode"] != "NONE":
        return None
    q, size, v_scale = call.run["q"], plan["page_size"], call.run["v_scale"]
    k, v = (x.transpose(1, 2) if call.arguments["kv_layout"] == "HND" else x for x in call.run["paged_kv_cache"])
    k, v = (x.float().flatten(0, 1)[:, None] for x in (k, v))  # pages of one token, since they ignore last_page_len
    lens = (plan["indptr"].diff() - 1) * size + plan["last_page_len"]
    pages = plan["indices"].split(plan["indptr"].diff().tolist())
    slots = _slots(pages, lens, size)
    starts, causal = plan.get("qo_indptr", torch.arange(len(q) + 1)), plan.get("causal", True)
    if "custom_mask" in plan or plan.get("head_dim_vo") != plan.get("head_dim_qk"):
        out, lse = _by_the_kernels_rules(q, k[:, 0], v[:, 0] * v_scale, starts, slots, plan)
        return (out, lse) if call.run["return_lse"] else out
    if not call.run["return_lse"]:
        if call.function is translate.DECODE and plan["window_left"] >= 0 and not _references_have_windows():
            slots = _in_decodes_window(slots, plan["window_left"])
        table, lens = _as_table(slots)
        options = {"bmm1_scale": plan["sm_scale"], "bmm2_scale": v_scale, "window_left": plan["window_left"]}
        return attention._trtllm_paged_attention_reference(
            q, torch.stack([k, v], dim=1), table, lens, causal, kv_layout="NHD", cum_seq_lens_q=starts, **options
        )
    if not causal or plan["window_left"] >= 0 or q.dtype != torch.bfloat16:
        return None
    offsets = torch.nn.functional.pad(lens.cumsum(0), (1, 0))
    run = attention.gqa_paged_prefill_trace.reference
    return run(q, k, v * v_scale, starts, offsets, torch.cat(slots), plan["sm_scale"])


def _by_the_kernels_rules(q, k, v, starts, slots, plan):
    """No reference takes a `custom_mask` or narrower values, so SDPA runs under the masks of `variants.cuh`."""
    outs, lses, offset = [], [], 0
    for own, keys in zip(q.split(starts.diff().tolist()), slots, strict=True):
        visible = torch.ones(len(own), len(keys), dtype=torch.bool)
        if "custom_mask" in plan:
            visible = plan["custom_mask"][offset : offset + visible.numel()].view(visible.shape)
            offset += visible.numel()
        elif plan["causal"]:
            visible = visible.tril(len(keys) - len(own))
        if plan["window_left"] >= 0:
            visible = visible.triu(len(keys) - len(own) - plan["window_left"])
        assert visible.any(1).all()  # the kernels give no defined result for other rows
        heads = [x.transpose(0, 1).repeat_interleave(q.shape[1] // x.shape[1], 0) for x in (own, k[keys], v[keys])]
        heads = [x.double() for x in heads]
        outs.append(scaled_dot_product_attention(*heads, visible, scale=plan["sm_scale"]))
        lses.append((heads[0] @ heads[1].mT * plan["sm_scale"]).masked_fill(~visible, -torch.inf).logsumexp(-1))
    assert offset == len(plan.get("custom_mask", ()))
    return torch.cat(outs, 1).transpose(0, 1).to(q.dtype), (torch.cat(lses, 1).T / math.log(2)).float()


def _latent_reference(call):
    """It is causal and takes no lengths. So it gets pages of one token, and if not causal a request for each row."""
    from flashinfer.trace.templates import attention

    plan, run = call.plan, call.run
    csr = plan["metadata"].arguments
    pages = csr["kv_indices"].split(csr["kv_indptr"].diff().tolist())
    slots, starts = _slots(pages, csr["kv_len_arr"], plan["page_size"]), csr["qo_indptr"]
    if not plan["causal"]:
        slots = [own for own, rows in zip(slots, starts.diff(), strict=True) for _ in range(rows)]
        starts = torch.arange(len(slots) + 1)
    scales = run.get("ckv_scale", 1.0), run.get("kpe_scale", 1.0)
    caches = [x.float().flatten(0, 1)[:, None] * scale for x, scale in zip(run["kv_cache"], scales, strict=True)]
    offsets = torch.tensor([0, *map(len, slots)]).cumsum(0)
    reference = attention._mla_paged_prefill_reference
    out, lse = reference(*run["query"], *caches, starts, offsets, torch.cat(slots), plan["sm_scale"])
    return (out, lse) if run["return_lse"] else out
