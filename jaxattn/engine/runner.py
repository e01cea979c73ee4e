"""The engine's half on the device: request state, and the jitted step that prepares its own inputs."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn.backends.registry import BackendName
from jaxattn.cache.batch import Batch
from jaxattn.cache.kv_cache import KVCache
from jaxattn.models.llama import Llama
from jaxattn.serving import input_batch
from jaxattn.serving.sampling import sample
from jaxattn.serving.speculation import count_accepted

type Models = tuple[Llama, ...]  # the target, and any draft model. Their caches share page numbers.
type Caches = tuple[KVCache, ...]
type Ints = Any  # int32: NumPy's on the way into a jitted function, and JAX's from there on


class Rows(NamedTuple):
    """What the device keeps for each running request."""

    tokens: Ints  # [rows, max_length]: those that it had when it got the row
    length: Ints  # how many those are
    computed: Ints
    last_sampled: Ints
    seed: Ints

    @classmethod
    def zeros(cls, rows: int, max_length: int) -> Self:
        return cls(
            tokens=jnp.zeros((rows, max_length), jnp.int32),
            length=jnp.zeros(rows, jnp.int32),
            computed=jnp.zeros(rows, jnp.int32),
            last_sampled=jnp.zeros(rows, jnp.int32),
            seed=jnp.zeros(rows, jnp.int32),
        )


class Orders(NamedTuple):
    """What the host sends for a step. Padding entries have row -1."""

    idx_mapping: Ints  # [B]
    query_start_loc: Ints  # [B + 1]
    cu_num_logits: Ints  # [B + 1]
    block_table: Ints  # [B, max_pages]
    drafts: Ints  # [rows, most drafts]
    groups: Ints | None = None  # for cascade attention, which is compiled apart


@dataclasses.dataclass(frozen=True)
class StepConstants:
    """What a step is compiled for, besides the shapes of its arguments."""

    num_tokens: int
    temperature: float
    top_p: float
    backend: BackendName

    def sample(self, logits: jax.Array, seeds: jax.Array, positions: jax.Array) -> jax.Array:
        return sample(logits, seeds, positions, temperature=self.temperature, top_p=self.top_p)


@jax.jit(donate_argnums=0)
def set_row(rows: Rows, row: jax.Array, values: Rows) -> Rows:
    return jax.tree.map(lambda column, value: column.at[row].set(value), rows, values)


@jax.jit(static_argnums=0, donate_argnames=("caches", "rows"))
def step(
    constants: StepConstants, models: Models, caches: Caches, rows: Rows, orders: Orders
) -> tuple[Caches, Rows, jax.Array]:
    """Also returns `[B, 1 + most drafts + 1]`: how many tokens each entry gained, and then those tokens."""
    mapping, drafts = orders.idx_mapping, orders.drafts
    starts, logit_starts = orders.query_start_loc, orders.cu_num_logits
    num_logits = min(constants.num_tokens, len(mapping) * (drafts.shape[1] + 1))
    blank = jnp.zeros(constants.num_tokens, jnp.int32)
    ids, _ = input_batch.prepare_prefill_inputs(
        blank, rows.length, mapping, starts, rows.tokens, rows.length, rows.computed
    )
    positions, lengths = input_batch.prepare_pos_seq_lens(mapping, starts, rows.computed, blank, mapping)
    ids, places = input_batch.combine_sampled_and_draft_tokens(
        ids, mapping, rows.last_sampled, starts, lengths, rows.length, drafts, logit_starts, num_logits
    )

    # A draft model takes in the same tokens, which keeps its cache level with the target's. Its logits are not used.
    batch = Batch(starts, lengths, orders.block_table)
    outputs = [
        model(cache, batch, ids, places, groups=orders.groups, backend=constants.backend)
        for model, cache in zip(models, caches, strict=True)
    ]
    _, target_logits = outputs[0]
    owner = input_batch.expand_idx_mapping(mapping, num_logits, logit_starts, drafts.shape[1] + 1)
    chosen = constants.sample(target_logits, rows.seed[owner], positions[places])

    sampled = chosen.at[logit_starts[:-1, None] + jnp.arange(drafts.shape[1] + 1)[None]].get(mode="clip")
    gained = count_accepted(sampled, drafts[mapping], jnp.diff(logit_starts) - 1) + 1
    gained, rejected = input_batch.get_num_sampled_and_rejected(gained, lengths, logit_starts, mapping, rows.length)
    no_counts = jnp.zeros((len(rows.seed), 0), jnp.int32)
    computed, last, _ = input_batch.post_update(
        mapping, rows.computed, rows.last_sampled, no_counts, sampled, gained, rejected, starts
    )
    rows = rows._replace(computed=computed, last_sampled=last)
    return tuple(cache for cache, _ in outputs), rows, jnp.column_stack([gained, sampled])


@jax.jit(static_argnums=0, donate_argnames="cache")
def propose(
    constants: StepConstants, model: Llama, cache: KVCache, rows: Rows, orders: Orders
) -> tuple[KVCache, jax.Array]:
    """Fill in `orders.drafts` with a draft model. It samples with the target's randomness, so that they agree more."""
    mapping, wanted = orders.idx_mapping, jnp.diff(orders.cu_num_logits) - 1
    starts = jnp.arange(len(mapping) + 1, dtype=jnp.int32)

    def draft(i: jax.Array, carry: tuple[KVCache, jax.Array, jax.Array]) -> tuple[KVCache, jax.Array, jax.Array]:
        cache, tokens, drafts = carry
        lengths = jnp.where(i < wanted, rows.computed[mapping] + i + 1, 0)  # length 0 writes nothing
        cache, logits = model(cache, Batch(starts, lengths, orders.block_table), tokens, backend=constants.backend)
        tokens = jnp.maximum(constants.sample(logits, rows.seed[mapping], lengths - 1), 0)
        return cache, tokens, drafts.at[mapping, i].set(tokens, mode="drop", wrap_negative_indices=False)

    cache, _, drafts = lax.fori_loop(0, wanted.max(), draft, (cache, rows.last_sampled[mapping], orders.drafts))
    return cache, drafts
