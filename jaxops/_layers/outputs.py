"""What the models return. Each is a pytree."""

import dataclasses
from typing import Any, TypeVar

import jax

T = TypeVar("T")


def _pytree(cls: type[T]) -> type[T]:
    """Lets a dataclass through JAX's transformations, and into a serialised export."""
    jax.tree_util.register_dataclass(cls)
    return jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=f"jaxops.models.{cls.__name__}",
        serialize_auxdata=lambda _: b"",
        deserialize_auxdata=lambda _: (),
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Output:
    """What a call gives only on request.

    Attributes:
        hidden_states: the embeddings and each layer's result, `[B, S, hidden_size]` each.
        attentions: each layer's weights, `[B, H, S, S]` each.
    """

    hidden_states: tuple[jax.Array, ...] | None = None
    attentions: tuple[jax.Array, ...] | None = None


@_pytree
@dataclasses.dataclass(frozen=True)
class EncoderOutput(Output):
    last_hidden_state: jax.Array
    # BERT's summary of each row's text, if the model has a pooler. NaN for a row of several texts.
    pooler_output: jax.Array | None = None


@_pytree
@dataclasses.dataclass(frozen=True)
class LogitsOutput(Output):
    logits: jax.Array


@_pytree
@dataclasses.dataclass(frozen=True)
class SpanOutput(Output):
    start_logits: jax.Array
    end_logits: jax.Array


def requested(output: Output) -> dict[str, Any]:
    """The fields that a head passes on from its encoder."""
    return {"hidden_states": output.hidden_states, "attentions": output.attentions}
