"""The engine's half on the device: request state, and the jitted step that prepares its own inputs."""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn.cache.batch import Batch
from jaxattn.cache.kv_cache import KVCache
from jaxattn.models.llama import Llama
from jaxattn.serving import input_batch
from jaxattn.serving.sampling import sample
from jaxattn.serving.speculation import count_accepted

type Models = tuple[Llama, ...]  # the target, and any draft model. Their caches share page numbers.
type Caches = tuple[KVCache, ...]


class Rows(NamedTuple):
    """What the device keeps for each running request."""

    tokens: jax.Array  # [rows, max_length]: those that it had when it got the row
    length: jax.Array  # how many those are
    computed: jax.Array
    last_sampled: jax.Array
    seed: jax.Array

    @classmethod
    def zeros(cls, rows: int, max_length: int) -> Self:
        return cls(jnp.zeros((rows, max_length), jnp.int32), *(jnp.zeros(rows, jnp.int32) for _ in range(4)))


class Orders(NamedTuple):
    """What the host sends for a step. Padding entries have row -1."""

    idx_mapping: jax.Array  # [B]
    query_start_loc: jax.Array  # [B + 1]
    cu_num_logits: jax.Array  # [B + 1]
    block_table: jax.Array  # [B, max_pages]
    drafts: jax.Array  # [rows, most drafts]
    groups: jax.Array | None = None  # for cascade attention, which is another program


@dataclasses.dataclass(frozen=True)
class Program:
    """What a step is compiled for, besides the shapes of its arguments."""

    num_tokens: int
    temperature: float
    top_p: float
    backend: str

    def sample(self, logits: jax.Array, seeds: jax.Array, positions: jax.Array) -> jax.Array:
        return sample(logits, seeds, positions, temperature=self.temperature, top_p=self.top_p)


@jax.jit(donate_argnums=0)
def set_row(rows: Rows, row: jax.Array, values: Rows) -> Rows:
    return jax.tree.map(lambda column, value: column.at[row].set(value), rows, values)


@jax.jit(static_argnums=0, donate_argnames=("caches", "rows"))
def step(
    program: Program, models: Models, caches: Caches, rows: Rows, orders: Orders
) -> tuple[Caches, Rows, jax.Array]:
    """Also returns `[B, 1 + most drafts + 1]`: how many tokens each entry gained, and then those tokens."""
    mapping, starts, logit_starts, table, drafts, groups = orders
    num_logits = min(program.num_tokens, len(mapping) * (drafts.shape[1] + 1))
    blank = jnp.zeros(program.num_tokens, jnp.int32)
    ids, _ = input_batch.prepare_prefill_inputs(blank, rows.length, mapping, starts, *rows[:3])
    positions, lengths = input_batch.prepare_pos_seq_lens(mapping, starts, rows.computed, blank, mapping)
    ids, places = input_batch.combine_sampled_and_draft_tokens(
        ids, mapping, rows.last_sampled, starts, lengths, rows.length, drafts, logit_starts, num_logits
    )

    # A draft model takes in the same tokens, which keeps its cache level with the target's. Its logits are not used.
    batch = Batch(starts, lengths, table)
    outputs = [
        model(cache, batch, ids, places, groups=groups, backend=program.backend)
        for model, cache in zip(models, caches, strict=True)
    ]
    owner = input_batch.expand_idx_mapping(mapping, num_logits, logit_starts, drafts.shape[1] + 1)
    chosen = program.sample(outputs[0][1], rows.seed[owner], positions[places])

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
def propose(program: Program, model: Llama, cache: KVCache, rows: Rows, orders: Orders) -> tuple[KVCache, jax.Array]:
    """Fill in `orders.drafts` with a draft model. It samples with the target's randomness, so that they agree more."""
    mapping, wanted = orders.idx_mapping, jnp.diff(orders.cu_num_logits) - 1
    starts = jnp.arange(len(mapping) + 1, dtype=jnp.int32)

    def draft(i: jax.Array, carry: tuple[KVCache, jax.Array, jax.Array]) -> tuple[KVCache, jax.Array, jax.Array]:
        cache, tokens, drafts = carry
        lengths = jnp.where(i < wanted, rows.computed[mapping] + i + 1, 0)  # length 0 writes nothing
        cache, logits = model(cache, Batch(starts, lengths, orders.block_table), tokens, backend=program.backend)
        tokens = jnp.maximum(program.sample(logits, rows.seed[mapping], lengths - 1), 0)
        return cache, tokens, drafts.at[mapping, i].set(tokens, mode="drop", wrap_negative_indices=False)

    cache, _, drafts = lax.fori_loop(0, wanted.max(), draft, (cache, rows.last_sampled[mapping], orders.drafts))
    return cache, drafts
