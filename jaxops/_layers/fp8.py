"""A post-norm encoder for inference, whose four GEMMs a layer take e4m3 operands.

Weights have a scale for each output channel, and a norm's result one for each token. Attention's
and the GELU's results have none. So nothing is calibrated, and no text touches another.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Self

import jax
from flax import nnx

from jaxops._layers.activations import ERF_GELUS, activate
from jaxops._layers.batch import Batch
from jaxops._layers.encoder import Request
from jaxops._layers.feed_forward import OutputProjection
from jaxops._layers.outputs import EncoderOutput
from jaxops._layers.pattern import Pattern
from jaxops._layers.post_norm import PostNormBlock
from jaxops._layers.projections import join
from jaxops._layers.settings import Settings
from jaxops.ops._fp8.attention import fp8_attention
from jaxops.ops._fp8.dense import fp8_dense
from jaxops.ops._fp8.ending import fp8_dense_skip_layer_norm
from jaxops.ops._fp8.norms import Normed
from jaxops.ops._fp8.rounding import round_rows, saturated

# A kernel `[inputs, outputs]` and a bias.
Weights = tuple[jax.Array, jax.Array]


class Fp8Encoder(nnx.Module):
    """`layers` replace the last of a frozen `encoder`'s. Any before them stay in 16 bits."""

    def __init__(self, encoder: Any, layers: Iterable["Fp8Layer"]) -> None:
        self.layer = nnx.List(layers)
        encoder.layer = nnx.List(encoder.layer[: len(encoder.layer) - len(self.layer)])
        self.opening = nnx.data(encoder if encoder.layer else None)

    def __call__(
        self, embedded: jax.Array | Normed, batch: Batch, request: Request
    ) -> EncoderOutput:
        hidden = Normed.of(embedded)
        states = [hidden.out]
        if self.opening is not None:
            with_states = dataclasses.replace(request, output_hidden_states=True)
            states = list(self.opening(hidden.out, batch, with_states).hidden_states)
            hidden = Normed.of(states[-1])
        pattern = Pattern.of(batch)
        for layer in self.layer:
            hidden = layer(hidden, pattern)
            states.append(hidden.out)
        return request.output(states, [])


class Fp8Layer(nnx.Module):
    """Stands for a frozen layer. `bias` and `options` are attention's arrays and attributes."""

    def __init__(self, layer: PostNormBlock, bias: Mapping[str, jax.Array], **options: Any) -> None:
        self.settings: Settings[Any] = layer.attention.self.settings
        self.qkv = Fp8Linear.of(self.settings, *layer.attention.self.projections())
        self.bias, self.options = nnx.Cache(dict(bias)), tuple(options.items())
        self.attention_output = Fp8OutputProjection(self.settings, layer.attention.output)
        self.intermediate = Fp8Linear.of(self.settings, layer.intermediate.dense)
        self.activation = layer.intermediate.activation
        self.output = Fp8OutputProjection(self.settings, layer.output)

    def __call__(self, hidden: Normed, pattern: Pattern) -> Normed:
        config = self.settings.config
        qkv = self.qkv(hidden.rounded, hidden.scales)
        context = fp8_attention(
            qkv.reshape(*qkv.shape[:2], 3, config.num_attention_heads, config.head_dim),
            pattern.mask,
            key_tiles=pattern.key_tiles,
            **self.bias.get_value(),
            **dict(self.options),
            implementation=self.settings.implementation,
        )
        hidden = self.attention_output(jax.lax.collapse(context, 2), hidden.out)
        is_fused = self.activation in ERF_GELUS
        wide = self.intermediate(hidden.rounded, hidden.scales, gelu=is_fused)
        activated = wide if is_fused else saturated(activate(self.activation, wide))
        return self.output(activated, hidden.out)


class Fp8OutputProjection(nnx.Module):
    def __init__(self, settings: Settings[Any], output: OutputProjection) -> None:
        self.dense, self.LayerNorm = Fp8Linear.of(settings, output.dense), output.LayerNorm

    def __call__(self, x: jax.Array, skip: jax.Array) -> Normed:
        settings = self.LayerNorm.settings
        return fp8_dense_skip_layer_norm(
            x,
            (self.dense.kernel[...], self.dense.scales[...], self.dense.bias[...]),
            skip,
            self.LayerNorm.weights(),
            eps=settings.config.layer_norm_eps,
            implementation=settings.implementation,
        )


def joined_for_fp8(settings: Settings[Any], *projections: Any) -> Weights:
    """Those of the projections, side by side."""
    if not (joined := join(*projections, dtype=settings.dtype)):
        kinds = sorted({type(projection).__name__ for projection in projections})
        raise ValueError(f'precision="fp8" needs projections as they were built, not {kinds}.')
    return joined


class Fp8Linear(nnx.Module):
    """The kernel is `[outputs, inputs]`, as 8-bit wgmma needs it."""

    def __init__(self, settings: Settings[Any], weights: Weights) -> None:
        self.kernel, self.scales = map(nnx.Cache, jax.jit(round_rows)(weights[0].T))
        self.bias = nnx.Cache(weights[1].astype(settings.dtype))
        self.implementation = settings.implementation

    @classmethod
    def of(cls, settings: Settings[Any], *projections: Any) -> Self:
        return cls(settings, joined_for_fp8(settings, *projections))

    def weights(self, *outputs: int) -> dict[str, Any]:
        """As the ops take them, with the outputs in that shape."""
        return {
            "kernel": self.kernel[...].reshape(*outputs, self.kernel.shape[1]),
            "kernel_scales": self.scales[...].reshape(outputs),
            "bias": self.bias[...].reshape(outputs),
        }

    def __call__(
        self, x: jax.Array, scales: jax.Array | None = None, *, gelu: bool = False
    ) -> jax.Array:
        return fp8_dense(
            x=x,
            x_scales=scales,
            **self.weights(-1),
            gelu=gelu,
            implementation=self.implementation,
        )["out"]
