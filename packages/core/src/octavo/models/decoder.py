"""The one decoder. It calls nothing but the backend, so that a backend can capture a whole step."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from octavo.models.attention import Attention
from octavo.models.latent import LatentAttention
from octavo.models.mlp import Mixture, Mlp
from octavo.models.spec import DecoderSpec
from octavo.models.weights import Target
from octavo_backend import Backend, Norm, PagedCache, Weight


@dataclass(frozen=True, kw_only=True)
class Layer:
    attention_norm: Norm | None
    attention: Attention | LatentAttention
    attention_out_norm: Norm | None
    mlp_norm: Norm | None
    mlp: Mlp | Mixture
    mlp_out_norm: Norm | None


@dataclass(frozen=True, kw_only=True)
class Decoder:
    spec: DecoderSpec
    backend: Backend
    embedding: Weight
    embedding_norm: Norm | None
    learned_positions: Weight | None
    layers: list[Layer]
    final_norm: Norm | None
    head: Weight
    ropes: list[Tensor]
    dtype: torch.dtype
    targets: Mapping[str, Target]
    implementation: str = "native"
    taps: tuple[int, ...] = ()
    """Layers whose inputs `forward` returns too, in their order and after the state."""
    image_rows: tuple[Tensor, Tensor] | None = None
    """Rows of one uncaptured step, and the features that replace their embeddings."""

    def forward(self, ids: Tensor, positions: Tensor, cache: PagedCache) -> Tensor:
        """A state for each token in the cache's plan, from which `logits` goes on."""
        ops, scale = self.backend, self.spec.residual_scale
        residual = self._adjust(self._embed(ids), self.embedding_norm, self.spec.embedding_scale)
        if self.image_rows:
            residual[self.image_rows[0]] = self.image_rows[1].to(residual.dtype)
        x = ops.embed(positions, self.learned_positions) if self.learned_positions else None
        tapped = []
        for index, layer in enumerate(self.layers):
            x = self._join(x, residual, layer.attention_norm)
            if index in self.taps:
                tapped.append(ops.concat([residual]))
            attended = self._adjust(
                layer.attention(ops, x, positions, cache), layer.attention_out_norm, scale
            )
            if self.spec.parallel:
                x = ops.norm(residual, layer.mlp_norm) if layer.mlp_norm else x
                ops.add(attended, residual)
            elif layer is self.layers[-1]:
                # No KV depends on the last MLP, so it runs only for the tokens whose logits are wanted.
                ops.add(attended, residual)
                return ops.concat([residual, *tapped]) if tapped else residual
            else:
                x = self._join(attended, residual, layer.mlp_norm)
            del attended  # So that the MLP can have its buffer.
            x = self._mlp(layer, x)
        x = self._join(x, residual, self.final_norm)
        return ops.concat([x, *tapped]) if tapped else x

    def logits(self, state: Tensor) -> Tensor:
        """May overwrite `state`."""
        return self.project(self.finish(state))

    def finish(self, state: Tensor) -> Tensor:
        """The last hidden state, after the final norm. May overwrite `state`."""
        state = state[:, : self.spec.hidden_size]
        if not self.spec.parallel:
            last = self.layers[-1]
            state = self._join(
                self._mlp(last, self._join(None, state, last.mlp_norm)), state, self.final_norm
            )
        return state

    def project(self, hidden: Tensor) -> Tensor:
        logits = self._adjust(self._head(hidden), None, self.spec.logit_scale)
        if self.spec.logit_cap:
            self.backend.soft_cap(logits, self.spec.logit_cap)
        return logits

    def _embed(self, ids: Tensor) -> Tensor:
        return self.backend.embed(ids, self.embedding)

    def _head(self, hidden: Tensor) -> Tensor:
        return self.backend.logits(hidden, self.head)

    def _mlp(self, layer: Layer, x: Tensor) -> Tensor:
        return self._adjust(layer.mlp(self.backend, x), layer.mlp_out_norm, self.spec.residual_scale)

    def _join(self, x: Tensor | None, residual: Tensor, norm: Norm | None) -> Tensor:
        """Adds x to the residual, and returns the next part's input."""
        ops = self.backend
        if norm:
            return ops.norm(residual, norm) if x is None else ops.add_norm(x, residual, norm)
        if x is not None:
            ops.add(x, residual)
        return residual

    def _adjust(self, x: Tensor, norm: Norm | None, scale: float) -> Tensor:
        if norm:
            x = self.backend.norm(x, norm)
        if scale != 1:
            self.backend.scale(x, scale)
        return x
