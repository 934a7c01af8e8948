"""The methods that all models share, besides being called."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, ClassVar, Generic, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxops._checkpoint import loading, saving
from jaxops._checkpoint.config import C
from jaxops._checkpoint.restore import ShardingRule, read_rngs
from jaxops._checkpoint.source import Source
from jaxops._checkpoint.tensors import Checkpoint
from jaxops._checkpoint.text_files import TextFiles
from jaxops._layers import lora
from jaxops._layers.self_attention import separated
from jaxops._layers.settings import Precision, Settings
from jaxops._layers.vocabulary import resize_tables
from jaxops.core.arguments import is_count
from jaxops.core.call import Implementation


class Pretrained(nnx.Module, Generic[C]):
    # The family's config and names.
    _checkpoint_class: ClassVar[type[Checkpoint[Any]]]
    # How transformers' name for the class ends, and the attributes that are not the encoder.
    _architecture: ClassVar[str]
    _heads: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self,
        config: C,
        *,
        dtype: DTypeLike = jnp.float32,
        param_dtype: DTypeLike = jnp.float32,
        remat: bool = False,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ) -> None:
        """A model with random parameters, which applies dropout until `eval()` is called.

        Args:
            config: the architecture.
            dtype: what the model computes in, and what hidden states come out in.
            param_dtype: what it stores, trains and saves.
            remat: whether gradients recompute each layer instead of keeping its activations.
            implementation: "cuda", "xla", or None for the kernels wherever they can run.
            rngs: for the initial parameters, and for dropout in calls that bring no `rngs`.
        """
        config_class = self._checkpoint_class.config_class
        self.settings = Settings[C].read(config_class, config, dtype, param_dtype, implementation)
        self._build(remat, read_rngs(rngs))
        self._encoder._text_files = TextFiles()

    def _build(self, remat: bool, rngs: nnx.Rngs) -> None:
        raise NotImplementedError

    @property
    def config(self) -> C:
        return self.settings.config

    @property
    def _encoder(self) -> Any:
        return self

    @property
    def dtype(self) -> jnp.dtype:
        return self.settings.dtype

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        *,
        dtype: DTypeLike = jnp.float32,
        param_dtype: DTypeLike = jnp.float32,
        remat: bool = False,
        implementation: Implementation = None,
        sharding: ShardingRule | None = None,
        revision: str | None = None,
        subfolder: str | None = None,
        rngs: nnx.Rngs | None = None,
        token: str | bool | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        local_files_only: bool = False,
        new_head: bool = False,
        **config_overrides: Any,
    ) -> Self:
        """A model in eval mode, from a transformers checkpoint.

        A head that the checkpoint lacks, or a classifier with a new number of labels, is
        initialised with a warning. Arguments that are not listed here are the constructor's.

        Args:
            name_or_folder: a repository on the Hugging Face Hub, or a folder. If that holds a LoRA
                adapter, the model that it names is loaded with the adapter in place.
            dtype: as in the constructor, or "auto" for the checkpoint's. So too `param_dtype`.
            sharding: gives each parameter's `Sharding`, from its path, which is a tuple such as
                `("encoder", "layer", 0, "output", "dense", "kernel")`, and its shape.
            revision: a branch, tag or commit of the repository. All files come from one commit.
            subfolder: where in the repository or folder the checkpoint lies.
            rngs: for new heads and for dropout, by default `nnx.Rngs(0)`.
            token: for a private repository. This and the next two are `huggingface_hub`'s.
            cache_dir: where downloads are kept.
            local_files_only: whether to read from that cache alone.
            new_head: whether a classifier starts afresh even if the stored one would fit.
            **config_overrides: fields of the config to change, such as `num_labels`.
        """
        hub_options = {"token": token, "cache_dir": cache_dir, "local_files_only": local_files_only}
        model: Self
        model, factors, trained = loading.load(
            cls,
            Source(name_or_folder, revision, subfolder, **hub_options),
            config_overrides,
            new_head=new_head,
            sharding=sharding,
            rngs=rngs,
            dtype=dtype,
            param_dtype=param_dtype,
            remat=remat,
            implementation=implementation,
        )
        if factors:
            lora.adapt(model, factors, trained)
        return model

    @classmethod
    def from_state_dict(
        cls,
        config: C,
        tensors: Mapping[str, Any],
        *,
        prefix: str = "",
        dtype: DTypeLike = jnp.float32,
        param_dtype: DTypeLike = jnp.float32,
        remat: bool = False,
        implementation: Implementation = None,
        sharding: ShardingRule | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> Self:
        """`from_pretrained` for NumPy, JAX or PyTorch tensors under transformers' names.

        `prefix` picks the model out of a larger checkpoint, as "text_encoder." would.
        """
        model: Self = loading.build(
            cls,
            cls._checkpoint_class(config, tensors, prefix),
            sharding=sharding,
            rngs=rngs,
            dtype=dtype,
            param_dtype=param_dtype,
            remat=remat,
            implementation=implementation,
        ).module
        return model

    @classmethod
    def _fitted_config(cls, checkpoint: Checkpoint[C]) -> C:
        """The config, changed where the tensors show that the model must be another."""
        return checkpoint.config

    @classmethod
    def _class_for(cls, config: C, checkpoint: Checkpoint[C] | None) -> type[Self]:
        """The class, or a variant of it that has just the modules that are needed."""
        return cls

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes a config.json and a model.safetensors that transformers loads.

        Beside them go the tokenizer and sentence-transformers files that the model was loaded with.
        An `nnx.LoRALinear` is saved as the one kernel that it amounts to. An earlier model's files
        are removed, and other files stay. If saving fails, the folder stays as it was.
        """
        if self.settings.precision:
            raise ValueError(
                "save_pretrained: an FP8 copy has lost its weights. Save the original."
            )
        saving.save_model(separated(lora.without_adapters(self)), folder)

    def save_adapter(self, folder: str | os.PathLike[str]) -> None:
        """Writes what `add_lora` left to be trained, in a folder that PEFT loads too."""
        if not (factors := lora.factors_of(self)):
            raise ValueError("save_adapter: the model has no adapters. Call add_lora first.")
        saving.save_adapter(self, factors, folder)

    def _trained_heads(self) -> tuple[str, ...]:
        """Those that are trained along with adapters."""
        return self._heads

    def resize_token_embeddings(self, n: int, *, rngs: nnx.Rngs) -> None:
        """Gives the vocabulary `n` tokens, in place. New ones start as in a new model."""
        if not is_count(n):
            raise ValueError(f"resize_token_embeddings: n must be at least 1, but got {n!r}.")
        config, rngs = dataclasses.replace(self.config, vocab_size=n), read_rngs(rngs)
        if lora.factors_of(self):
            raise ValueError("resize_token_embeddings: resize the model before you add adapters.")
        resize_tables(self, n, rngs)
        if n != self.config.vocab_size:
            files = self._encoder._text_files
            self._encoder._text_files = dataclasses.replace(files, is_resized=True)
        self._change_settings(config=config)

    def for_inference(self, *, precision: Precision = None) -> Self:
        """A copy with its parameters cast to `dtype` and all else done that can be, once.

        The copy has no dropout keys, and what it has derived from its parameters does not follow
        later changes to them. Train the original.

        Args:
            precision: "fp8" gives the layers' GEMMs 8-bit operands, which is faster on an H100 and
                less exact. Such a copy can only be called.
        """
        # Buffers are copied even where nothing is cast, since a training step may donate these.
        copy: Self = jax.tree.map(jnp.copy, self._frozen(precision))
        return copy

    def _frozen(self, precision: Precision = None) -> Self:
        """`for_inference`, but with the model's own buffers wherever they need no change."""
        self.settings.check_precision(precision)
        if self.settings.precision:
            return self
        graph, parameters, *rest = nnx.split(lora.without_adapters(self), nnx.Param, ...)
        cast = jax.tree.map(lambda x: jnp.asarray(x, self.dtype), parameters)
        frozen = nnx.merge(graph, cast, *rest, copy=True)
        frozen.eval()
        frozen._change_settings(param_dtype=self.dtype)
        for _, node in nnx.iter_graph(frozen):
            if isinstance(node, nnx.Dropout):
                node.rngs = None
        frozen._freeze()
        if precision:
            frozen._encoder._use_fp8()
            frozen._change_settings(precision=precision)
        return frozen

    def _freeze(self) -> None:
        """Does now whatever inference can do once for all calls."""
        raise NotImplementedError

    def split_sequence(self, axis_name: str | None) -> None:
        """Splits each row's tokens over a mesh axis in all later calls. None undoes that.

        Calls still take and return whole arrays, under `jax.set_mesh`. Attention goes round a ring,
        so a device's memory follows its share of the tokens. Other axes may split the batch.
        """
        if not isinstance(axis_name, str | None):
            raise TypeError(
                f"split_sequence: axis_name must name one mesh axis, but got {axis_name!r}."
            )
        self._change_settings(sequence_axis=axis_name)

    def _change_settings(self, **changes: Any) -> None:
        for _, node in nnx.iter_graph(self):
            if isinstance(getattr(node, "settings", None), Settings):
                node.settings = dataclasses.replace(node.settings, **changes)
