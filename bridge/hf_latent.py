"""Absorb the up-projection of a `transformers` latent attention layer, so that it can attend to paged latents."""

import dataclasses
from typing import Any, Self

import torch

_STRANGE = "this model's latent attention is not DeepSeek's, so a PagedCache cannot hold it; use its default cache"


@dataclasses.dataclass(frozen=True)
class UpProjection:
    """What turns a latent into each head's key, less its rotary part, and into its value."""

    keys: torch.Tensor  # [Hq, nope, C]
    values: torch.Tensor  # [Hq, Dv, C]

    @classmethod
    def of(cls, module: Any, latent: torch.Tensor, value: torch.Tensor) -> Self:
        projection = getattr(module, "kv_b_proj", None)
        if projection is None:
            raise NotImplementedError(_STRANGE)
        latent_dim, heads, value_dim = latent.shape[3], value.shape[1], value.shape[3]
        if type(projection) is torch.nn.Linear and not projection.weight.is_meta:
            weight = projection.weight
        else:  # quantised, adapted or offloaded: only a call gives the matrix
            weight = projection(torch.eye(latent_dim, dtype=latent.dtype, device=latent.device)).T
        weight = weight.to(value.dtype).unflatten(0, (heads, -1))
        return cls(weight[:, :-value_dim], weight[:, -value_dim:])

    def check(self, latent: torch.Tensor, rope: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
        """The model's own keys and values must be what absorbing assumes. All four are `[B, H, L, D]`."""
        last, rope = latent[:, 0, -1].float(), rope[:, :, -1].expand(-1, key.shape[1], -1)
        nope, values = (torch.einsum("bc,hdc->bhd", last, weight.float()) for weight in (self.keys, self.values))
        ours = torch.cat([nope, rope, values], dim=2)
        theirs = torch.cat([key[:, :, -1], value[:, :, -1]], dim=2).float()
        # Wide enough for a projection that rounds its input to fp8.
        if ours.shape != theirs.shape or (ours - theirs).norm() > 0.1 * theirs.norm():
            raise NotImplementedError(_STRANGE)

    def absorb(self, q: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """From `[T, Hq, nope + R]` to `q_latent` and `q_rope`."""
        nope = self.keys.shape[1]
        return torch.einsum("thd,hdc->thc", q[..., :nope], self.keys), q[..., nope:]

    def expand(self, out: torch.Tensor) -> torch.Tensor:
        """From `[T, Hq, C]` to `[T, Hq, Dv]`."""
        return torch.einsum("thc,hdc->thd", out, self.values)
