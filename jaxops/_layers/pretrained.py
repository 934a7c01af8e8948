"""What all models can do besides being called: load, save, resize and freeze."""

import dataclasses
import os
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Generic, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxops._checkpoint import adapters, saving
from jaxops._checkpoint.config import C
from jaxops._checkpoint.loading import open_checkpoint
from jaxops._checkpoint.plain_parameters import plain_parameters
from jaxops._checkpoint.restore import ShardingRule, parameters_of, read_rngs, restore
from jaxops._checkpoint.source import CONFIG, Source
from jaxops._checkpoint.tensors import Checkpoint
from jaxops._checkpoint.text_files import OwnTextFiles, TextFiles
from jaxops._checkpoint.weights import SAFETENSORS
from jaxops._layers import lora
from jaxops._layers.settings import Precision, Settings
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
        return cls._from_source(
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

    @classmethod
    def _from_source(
        cls, source: Source, overrides: Mapping[str, Any], new_head: bool = False, **options: Any
    ) -> Self:
        base, adapter = adapters.base_of(source), adapters.Adapter.read(source)
        checkpoint, has_new_labels = open_checkpoint(
            cls._checkpoint_class,
            source,
            adapter,
            overrides,
            new_head=new_head,
            classifies="classifier" in cls._heads,
            predicts_words=cls._architecture == "ForMaskedLM",
        )
        if cls._architecture == "ForQuestionAnswering":  # ModernBERT's head is a `classifier`.
            has_new_labels = checkpoint.label_count != 2
        discarded = ("classifier",) if has_new_labels or new_head else ()
        model, new_heads = cls._restore(checkpoint, discarded=discarded, **options)
        # The rest of a sentence-transformers pipeline does not fit a model with a new head.
        files = TextFiles.read(source, base, tokenizer_only=bool(new_heads))
        OwnTextFiles.give(model._encoder, files)
        if adapter:
            replaced = set(map(checkpoint.stored_name, adapter.replaced))
            # A head is trained and saved whole.
            trained = [
                path[0] if path[0] in model._heads else ".".join(map(str, path))
                for path in parameters_of(model)
                if checkpoint.stored_name(checkpoint.name_of(path)) in replaced
            ]
            factors = adapter.factors(checkpoint, lora.kernels_of(model))
            lora.adapt(model, factors, (*trained, *new_heads))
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
        return cls._restore(
            cls._checkpoint_class(config, tensors, prefix),
            sharding,
            rngs,
            dtype=dtype,
            param_dtype=param_dtype,
            remat=remat,
            implementation=implementation,
        )[0]

    @classmethod
    def _restore(
        cls,
        checkpoint: Checkpoint[C],
        sharding: ShardingRule | None = None,
        rngs: nnx.Rngs | None = None,
        discarded: Collection[str] = (),
        may_start_afresh: bool = True,
        **options: Any,
    ) -> tuple[Self, list[str]]:
        checkpoint.config = config = cls._fitted_config(checkpoint)
        for name in ("dtype", "param_dtype"):
            if isinstance(options.get(name), str) and options[name] == "auto":
                options[name] = checkpoint.dtype
        # Layers take long to build, so a config with too many must fail first.
        last_norm = (*checkpoint.layers, config.num_hidden_layers - 1, *checkpoint.layer_norm)
        checkpoint.read((*last_norm, "scale"), (config.hidden_size,))
        fitted = cls._class_for(config, checkpoint)
        build = partial(fitted, config, **options)
        return restore(
            build,
            checkpoint,
            rngs=rngs,
            sharding=sharding,
            heads=fitted._heads,
            discarded=discarded,
            may_start_afresh=may_start_afresh,
        )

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
        An `nnx.LoRALinear` is saved as the one kernel that it amounts to. If saving fails, the
        folder's old files stay as they were.
        """
        if self.settings.precision:
            raise ValueError(
                "save_pretrained: an FP8 copy has lost its weights. Save the original."
            )
        config = self.config
        as_built = nnx.eval_shape(lambda: type(self)(config, rngs=nnx.Rngs(0)))
        parameters = plain_parameters(lora.without_adapters(self), as_built)
        tensors = self._checkpoint_class(config, {}).to_tensors(parameters)
        fields = (
            config.to_dict()
            | self._architecture_field()
            | {"dtype": self.settings.param_dtype.name}
        )
        self._save(
            folder, {CONFIG: fields}, SAFETENSORS, tensors, clashes_with=adapters.ADAPTER_CONFIG
        )

    def save_adapter(self, folder: str | os.PathLike[str]) -> None:
        """Writes what `add_lora` left to be trained, in a folder that PEFT loads too."""
        if not (factors := lora.factors_of(self)):
            raise ValueError("save_adapter: the model has no adapters. Call add_lora first.")
        if self._encoder._text_files.is_resized:
            raise ValueError(
                "save_adapter: the vocabulary was resized, so the adapter would not fit the base "
                "model. Use save_pretrained, which saves both as one."
            )
        trained = {
            path: np.asarray(parameter[...])
            for path, parameter in parameters_of(self).items()
            if isinstance(parameter, nnx.Param) and path[-1] not in ("lora_a", "lora_b")
        }
        names = self._checkpoint_class(self.config, {})
        base, revision = self._encoder._text_files.origin
        on_host = jax.device_get(factors)
        fields, tensors = adapters.to_peft(names, lora.kernels_of(self), on_host, trained)
        fields |= {
            "base_model_name_or_path": base,
            "revision": revision,
            "task_type": adapters.TASKS.get(self._architecture),
        }
        files = {
            adapters.ADAPTER_CONFIG: fields,
            adapters.MODEL_CONFIG: self.config.to_dict() | self._architecture_field(),
        }
        self._save(folder, files, adapters.ADAPTER_WEIGHTS, tensors, clashes_with=SAFETENSORS)

    def _architecture_field(self) -> dict[str, list[str]]:
        return {
            "architectures": [
                self._checkpoint_class(self.config, {}).architecture + self._architecture
            ]
        }

    def _trained_heads(self) -> tuple[str, ...]:
        """Those that are trained along with adapters."""
        return self._heads

    def _save(
        self,
        folder: str | os.PathLike[str],
        configs: Mapping[str, Any],
        weights: str,
        tensors: dict[str, np.ndarray],
        clashes_with: str,
    ) -> None:
        folder = Path(folder).expanduser()
        if (folder / clashes_with).exists():
            raise ValueError(
                f"{folder} has {clashes_with}, and an adapter beside whole weights would be added "
                "to them when they are loaded. Save into another folder."
            )
        files = {name: saving.as_json(fields) for name, fields in configs.items()}
        files |= saving.to_write_beside(folder, self._encoder._text_files)
        saving.write(folder, files, weights, tensors)

    def resize_token_embeddings(self, n: int, *, rngs: nnx.Rngs) -> None:
        """Gives the vocabulary `n` tokens, in place. New ones start as in a new model."""
        if not is_count(n):
            raise ValueError(f"resize_token_embeddings: n must be at least 1, but got {n!r}.")
        config, rngs = dataclasses.replace(self.config, vocab_size=n), read_rngs(rngs)
        if lora.factors_of(self):
            raise ValueError("resize_token_embeddings: resize the model before you add adapters.")
        added = max(n - self.config.vocab_size, 0)
        names = self._checkpoint_class
        modules: dict[Any, Any] = dict(nnx.iter_modules(self))

        def new_rows(width: int) -> jax.Array:
            return self.settings.initializer(rngs.params(), (added, width), jnp.float32)

        for path, parameter in parameters_of(self).items():
            if path[-len(names.words) :] == names.words:
                _resize(parameter, new_rows(parameter.shape[1]), n)
                modules[path[:-1]].num_embeddings = config.vocab_size
            elif path == (*names.decoder, "kernel"):
                _resize(parameter, new_rows(parameter.shape[0]).T, n, axis=1)
                modules[path[:-1]].out_features = config.vocab_size
            elif path == names.decoder_bias:
                _resize(parameter, jnp.zeros(added), n)
        if n != self.config.vocab_size:
            files = self._encoder._text_files
            OwnTextFiles.give(self._encoder, dataclasses.replace(files, is_resized=True))
        self._change_settings(config=config)

    def for_inference(self, *, precision: Precision = None) -> Self:
        """A copy with its parameters cast to `dtype` and all else done that can be, once.

        The copy has no dropout keys, and what it has derived from its parameters does not follow
        later changes to them. Train the original.

        Args:
            precision: "fp8" gives the layers' GEMMs 8-bit operands, which is faster on an H100 and
                less exact. Such a copy can only be called.
        """
        self.settings.check_precision(precision)
        if self.settings.precision:
            return jax.tree.map(jnp.copy, self)
        # Buffers are copied even where nothing is cast, since a training step may donate these.
        graph, parameters, *rest = nnx.split(lora.without_adapters(self), nnx.Param, ...)
        cast = jax.tree.map(partial(jnp.array, dtype=self.dtype, copy=True), parameters)
        frozen = nnx.merge(graph, cast, *jax.tree.map(jnp.copy, rest))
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


def _resize(parameter: nnx.Param, new: jax.Array, length: int, axis: int = 0) -> None:
    """Joined on the host, which works however the parameter is sharded."""
    old = parameter[...]
    resized = np.concatenate([np.asarray(old), np.asarray(new, old.dtype)], axis).take(
        range(length), axis
    )
    parameter.set_value(jax.device_put(resized, old.sharding if old.committed else None))
