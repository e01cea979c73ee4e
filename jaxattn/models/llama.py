"""The forward pass of a Llama-family decoder over a ragged batch, on the paged cache."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jaxattn.attention.calls import paged_attention
from jaxattn.attention.cascade import cascade_attention
from jaxattn.backends.registry import BackendName
from jaxattn.cache.batch import Batch
from jaxattn.cache.kv_cache import KVCache
from jaxattn.core.lengths import ordered
from jaxattn.core.pytrees import static_field
from jaxattn.core.sharding import CacheSharding
from jaxattn.models.config import Config
from jaxattn.models.weights import StoredTensors

type Layer = dict[str, jax.Array]
type Reader = Callable[[str, tuple[int, ...]], Any]
type Scales = tuple[float, ...]  # one for each layer

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_MATRICES = ("qkv", "o", "gate_up", "down")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Llama:
    """`layers` is a list, which is unrolled unless `in_loop`, or one layer of stacked weights, which is scanned."""

    embedding: jax.Array  # [vocab, hidden]
    layers: list[Layer] | Layer
    final_norm: jax.Array
    head: jax.Array | None  # None if it is the embedding
    config: Config = static_field()
    mesh: Mesh | None = dataclasses.field(default=None, metadata={"static": True})  # see parallel.py
    kv_scales: tuple[Scales, Scales] | None = dataclasses.field(default=None, metadata={"static": True})  # for fp8
    in_loop: bool = dataclasses.field(default=False, metadata={"static": True})  # see `looped`

    @classmethod
    def load(cls, config: Config, read: Reader, dtype: DTypeLike) -> Self:
        """`read(name, shape)` gives a tensor by its name in a Hugging Face checkpoint."""

        def tensor(name: str, *shape: int) -> Any:
            return read(name, shape).astype(dtype)

        embedding, head = _load_words(config, read, dtype)
        model = cls(
            embedding=embedding,
            layers=[_load_layer(config, tensor, f"model.layers.{i}") for i in range(config.num_layers)],
            final_norm=jax.device_put(tensor("model.norm.weight", config.hidden_size)),
            head=head,
            config=config,
        )
        if isinstance(read, StoredTensors):
            read.warn_of_unread()
        return model

    def scanned(self) -> Self:
        """The same model under `lax.scan`. It compiles faster, but copies each layer's weights as it goes.

        A window is static, so a model in which only some layers have one stays unrolled.
        """
        if self.config.full_layers:
            return self
        return dataclasses.replace(self, layers=jax.tree.map(lambda *each: jnp.stack(each), *self.layers))

    def looped(self) -> Self:
        """The same model as a loop that compiles one layer, as `scanned` does, but copies no matrix.

        XLA copies a slice of stacked weights before it multiplies by it, which on a CPU takes longer than the product.
        So the matrices stay apart, and each product is a switch with a branch for each layer. That suits a CPU only,
        since a GPU would wait for the host at each switch. A model in which only some layers have a window stays
        unrolled.
        """
        return self if self.config.full_layers else dataclasses.replace(self, in_loop=True)

    def new_cache(
        self, num_pages: int, page_size: int, dtype: DTypeLike | None = None, *, host: bool = False
    ) -> KVCache:
        config = self.config
        shape = num_pages, page_size, config.num_kv_heads, config.head_dim
        sharding = CacheSharding(self.mesh, heads=self.mesh.axis_names) if self.mesh and not host else None
        k_scale, v_scale = self.kv_scales or (1.0, 1.0)
        return KVCache.zeros(
            *shape,
            dtype=dtype or self.embedding.dtype,
            num_layers=config.num_layers,
            k_scale=k_scale,
            v_scale=v_scale,
            sharding=sharding,
        )

    def beside[T](self, arrays: T) -> T:
        """`arrays`, committed to the model's device, or to each of its devices."""
        return jax.device_put(
            arrays, NamedSharding(self.mesh, PartitionSpec()) if self.mesh else self.embedding.sharding
        )

    def __call__(
        self,
        cache: KVCache,
        batch: Batch,
        tokens: jax.Array,
        rows: jax.Array | None = None,
        *,
        groups: jax.Array | None = None,
        backend: BackendName = "auto",
    ) -> tuple[KVCache, jax.Array]:
        """Take `tokens`, `[T]`, into the cache. Also returns f32 logits after `rows`, or each request's last.

        `groups` are those of `cascade_attention`.
        """
        config, num_tokens = self.config, len(tokens)
        shards = self.mesh.size if self.mesh else 1
        attention = paged_attention if groups is None else functools.partial(cascade_attention, group_start_loc=groups)
        slots = batch.slots(num_tokens, cache.page_size)
        angles = batch.positions(num_tokens)[:, None, None] * np.array(config.rope_frequencies, np.float32)
        cos, sin = jnp.cos(angles) * config.rope_magnitude, jnp.sin(angles) * config.rope_magnitude

        def rotate(x: jax.Array) -> jax.Array:
            a, b = jnp.split(x.astype(jnp.float32), 2, axis=-1)
            return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)

        def split(joined: jax.Array, sizes: list[int]) -> list[jax.Array]:
            """Parts of these sizes, and the rest. Each device's columns hold its share of every part."""
            parts = jnp.split(joined.reshape(num_tokens, shards, -1), np.cumsum(sizes) // shards, axis=2)
            return [part.reshape(num_tokens, -1) for part in parts]

        def block(
            x: jax.Array, cache: KVCache, layer: Layer, index: Any, window: int | None
        ) -> tuple[jax.Array, KVCache]:
            def project(x: jax.Array, name: str) -> jax.Array:
                y = _product(x, layer[name]) if name in layer else self._switched_product(x, name, index)
                return (y + layer[f"{name}_bias"] if f"{name}_bias" in layer else y).astype(x.dtype)

            qkv = project(self._norm(x, layer["attention_norm"]), "qkv")
            parts = split(qkv, [config.head_dim * heads for heads in (config.num_heads, config.num_kv_heads)])
            q, k, v = (part.reshape(num_tokens, -1, config.head_dim) for part in parts)
            if config.qk_norm:
                q, k = self._norm(q, layer["q_norm"]), self._norm(k, layer["k_norm"])
            cache = cache.write(rotate(k), v, slots, layer=index, backend=backend)
            out = attention(rotate(q), cache, batch, sliding_window=window, layer=index, backend=backend)
            x += project(out.reshape(num_tokens, -1), "o")
            gate, up = split(project(self._norm(x, layer["mlp_norm"]), "gate_up"), [config.intermediate_size])
            return x + project(jax.nn.silu(gate) * up, "down"), cache

        x = self.embedding[tokens]
        if isinstance(self.layers, list) and not self.in_loop:
            for index, layer in enumerate(self.layers):
                window = None if index in config.full_layers else config.sliding_window
                x, cache = block(x, cache, layer, index, window)
        else:

            def scan_block(carry: tuple[jax.Array, KVCache, Any], layer: Layer) -> tuple[Any, None]:
                x, cache, index = carry
                x, cache = block(x, cache, layer, index, config.sliding_window)
                return (x, cache, index + 1), None

            (x, cache, _), _ = lax.scan(scan_block, (x, cache, jnp.int32(0)), self._stacked())
        if rows is None:
            rows = jnp.maximum(ordered(batch.query_start_loc)[1:] - 1, 0)
        last = self._norm(x[rows], self.final_norm)
        return cache, _matmul("th,vh->tv", last, self.embedding if self.head is None else self.head)

    def _stacked(self) -> Layer:
        """What a scan over the layers slices. A looped model has only its vectors there."""
        if not isinstance(self.layers, list):
            return self.layers
        vectors = [name for name in self.layers[0] if name not in _MATRICES]
        return {name: jnp.stack([layer[name] for layer in self.layers]) for name in vectors}

    def _switched_product(self, x: jax.Array, name: str, index: jax.Array) -> jax.Array:
        assert isinstance(self.layers, list)
        return lax.switch(index, [functools.partial(_product, weight=layer[name]) for layer in self.layers], x)

    def _norm(self, x: jax.Array, weight: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        mean_square = jnp.mean(wide * wide, -1, keepdims=True)
        return (wide * lax.rsqrt(mean_square + self.config.norm_eps)).astype(x.dtype) * weight


def _matmul(axes: str, x: jax.Array, weight: jax.Array) -> jax.Array:
    return jnp.einsum(axes, x, weight, precision=lax.Precision.HIGHEST, preferred_element_type=jnp.float32)


def _product(x: jax.Array, weight: jax.Array) -> jax.Array:
    return lax.dot(x, weight, precision=lax.Precision.HIGHEST, preferred_element_type=jnp.float32)


def _load_words(config: Config, read: Reader, dtype: DTypeLike) -> tuple[jax.Array, jax.Array | None]:
    """The embedding and the head. As in transformers, either stands for a tied pair, and two that differ stay two."""
    names = [_EMBEDDING, _HEAD]
    if config.tied_embeddings:
        stored = [name for name in names if isinstance(read, StoredTensors) and name in read]
        names = stored or [_EMBEDDING]
    embedding, *head = (read(name, (config.vocab_size, config.hidden_size)).astype(dtype) for name in names)
    if not head or (config.tied_embeddings and np.array_equal(embedding, head[0])):
        return jax.device_put(embedding), None
    return jax.device_put(embedding), jax.device_put(head[0])


def _load_layer(config: Config, tensor: Callable[..., Any], prefix: str) -> Layer:
    """Projections of one input are joined into one matrix."""
    hidden, inner = config.hidden_size, config.intermediate_size
    queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
    layer = {
        "attention_norm": tensor(f"{prefix}.input_layernorm.weight", hidden),
        "mlp_norm": tensor(f"{prefix}.post_attention_layernorm.weight", hidden),
    }
    if config.qk_norm:
        layer["q_norm"] = tensor(f"{prefix}.self_attn.q_norm.weight", config.head_dim)
        layer["k_norm"] = tensor(f"{prefix}.self_attn.k_norm.weight", config.head_dim)
    for name, module, inputs, parts in (
        ("qkv", "self_attn", hidden, {"q": queries, "k": keys, "v": keys}),
        ("o", "self_attn", queries, {"o": hidden}),
        ("gate_up", "mlp", hidden, {"gate": inner, "up": inner}),
        ("down", "mlp", inner, {"down": hidden}),
    ):
        paths = {f"{prefix}.{module}.{part}_proj": size for part, size in parts.items()}
        layer[name] = np.concatenate([tensor(f"{path}.weight", size, inputs) for path, size in paths.items()]).T
        if config.biased.issuperset(parts):
            layer[f"{name}_bias"] = np.concatenate([tensor(f"{path}.bias", size) for path, size in paths.items()])
    return jax.device_put(layer)
