"""Runs an attention op, and holds it to the accuracy of plain JAX in its dtype."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import op_arguments
from checks import FLOAT32_ERROR, assert_close, exact_values
from flash_oracle import Attention
from oracles import as_float64

import jaxops
from jaxops.core.op import OPS
from jaxops.ops._attention.dropout import draw_seeds

ARRAYS = ("q", "k", "v", "pos_q", "pos_k")
GRADIENTS = (*ARRAYS, "distance_bias")
KEY = np.array([0, 7], np.uint32)


def _joined(name, qkv, *, mask=(None, None), dropout_key=None, return_lse, **options):
    op = OPS[name]
    is_drawn = dropout_key is not None and len(getattr(qkv, "shape", ())) == 5
    seeds = draw_seeds(dropout_key, qkv.shape[0], qkv.shape[3]) if is_drawn else None
    results = op(qkv=qkv, query_mask=mask[0], key_mask=mask[1], seeds=seeds, **options)
    return results["out"], results["lse"]


# Each takes `mask`, `dropout_key` and `return_lse`, where its spec has other names.
ATTENTION_OPS = {
    "flash_attention": jaxops.flash_attention,
    "flash_disentangled_attention": functools.partial(
        jaxops.flash_disentangled_attention, pos_q=None, pos_k=None
    ),
    **{name: functools.partial(_joined, name) for name in OPS if name.startswith("joined_")},
}


def in_one_array(flash):
    """The joined op that stands for `flash` or `plain`, with the same signature."""

    def joined(q, k, v, mask=None, **options):
        name = "joined_disentangled_attention" if "pos_q" in options else "joined_flash_attention"
        return _joined(
            name, jnp.stack([q, k, v], 2), mask=(mask, mask), **options, **flash.keywords
        )

    return joined


def runs(*rows):
    """A mask whose rows are given as pairs of a value and how many tokens have it."""
    return np.array([np.repeat(*zip(*row, strict=True)) for row in rows], np.int32)


def scattered(shape, values):
    return np.random.default_rng(2).choice(np.array(values, np.int32), shape)


def ragged(batch, length):
    return np.arange(length) < np.random.default_rng(2).integers(0, length + 1, (batch, 1))


def flat(v, queries=None):
    """Arguments under which every score is 0, so that the output is a mean of `v`."""
    batch, keys, *head = v.shape
    zeros = functools.partial(v.__array_namespace__().zeros, dtype=v.dtype)
    q, table = zeros((batch, queries or keys, *head)), zeros((16, *head))
    return {"q": q, "k": zeros(v.shape), "v": v, "pos_q": table, "pos_k": table}


class Problem:
    """The op's arguments, cotangents for its results, and the oracle's answers."""

    def __init__(self, arguments, through=("out", "lse")):
        self.arguments = {"return_lse": True} | arguments
        self.through = through
        rng, shape = np.random.default_rng(1), arguments["q"].shape
        self.cotangents = {
            name: exact_values(rng, shape[:rank]) * (name in through)
            for name, rank in (("out", 4), ("lse", 3))
        }

    @classmethod
    def random(cls, shape, dtype="bfloat16", *, span=8, through=("out", "lse"), **options):
        arguments = op_arguments.flash_disentangled_attention(shape, dtype, span=span, **options)
        return cls(arguments, through)

    @classmethod
    def plain(cls, shape, dtype="bfloat16", *, through=("out", "lse"), **options):
        """For `flash_attention`."""
        return cls(op_arguments.flash_attention(shape, dtype, **options), through)

    def check_forward(self, flash):
        results = jax.jit(functools.partial(self._call, flash))(self._traced(self.arguments))
        self.assert_results(jax.device_get(results))

    def check_gradients(self, flash, wrt=GRADIENTS, **replaced):
        """`replaced` holds arguments that only the op gets, and that must change no answer."""
        results, gradients = self.run(flash, wrt, **replaced)
        self.assert_results(results | gradients)

    def run(self, flash, wrt=GRADIENTS, **replaced):
        return jax.device_get(self.compiled(flash, wrt, **replaced)())

    def compiled(self, flash, wrt=GRADIENTS, **replaced):
        """A function of no arguments, which gives the results and the gradients by name."""

        @jax.jit
        def results_and_gradients(traced, cotangents):
            def chosen_results(varied):
                results = self._call(flash, traced | varied)
                return {name: results[name] for name in self.through}, results

            varied = {name: traced[name] for name in wrt if name in traced}
            chosen, pull_back, results = jax.vjp(chosen_results, varied, has_aux=True)
            typed = {name: cotangents[name].astype(x.dtype) for name, x in chosen.items()}
            return results, pull_back(typed)[0]

        traced = self._traced(self.arguments | replaced)
        return functools.partial(results_and_gradients, traced, self.cotangents)

    def assert_results(self, found):
        """Checks any of the two results and the gradients, by name."""
        for name, actual in found.items():
            assert actual.dtype == self._dtype_of(name), name
            expected = self._exact[name]
            np.testing.assert_array_equal(np.isneginf(actual), np.isneginf(expected), name)
            if name in self._unused_tokens:
                assert not np.any(actual[self._unused_tokens[name]]), f"padding of {name}"
            if self._dtype.itemsize == 2:
                times = 2 if name in GRADIENTS else 1.5
                assert_as_accurate(actual, expected, self._plain[name], times, name)
            else:
                size = np.abs(_finite(expected)).max(initial=1.0)
                assert_close(actual, expected, scale=size, name=name)

    def _call(self, flash, traced):
        results = flash(**self.arguments | traced)
        return dict(zip(("out", "lse"), jax.tree.leaves(results), strict=False))

    @staticmethod
    def _traced(arguments):
        return {
            name: x
            for name, x in arguments.items()
            if isinstance(x, np.ndarray | jax.Array | tuple) and name != "window"
        }

    @property
    def _dtype(self):
        return self.arguments["q"].dtype

    def _dtype_of(self, name):
        if name == "distance_bias":
            return self.arguments[name].dtype
        if name == "lse":
            return jnp.promote_types(self._dtype, np.float32)
        return self.arguments.get("out_dtype", self._dtype) if name == "out" else self._dtype

    @functools.cached_property
    def _unused_tokens(self):
        allowed = self._exact["allowed"]
        unused_queries, unused_keys = ~allowed.any(2), ~allowed.any(1)
        return {"out": unused_queries, "q": unused_queries, "k": unused_keys, "v": unused_keys}

    @functools.cached_property
    def _exact(self):
        return self._answers(np.float64)

    @functools.cached_property
    def _plain(self):
        return self._answers(self._dtype)

    def _answers(self, working_dtype):
        oracle = Attention(**self.arguments, working_dtype=working_dtype)
        gradients = oracle.gradients(self.cotangents["out"], self.cotangents["lse"])
        return {"out": oracle.out, "lse": oracle.lse, "allowed": oracle.allowed} | gradients


def assert_as_accurate(actual, expected, plain, times, name):
    """Allows `times` the error of `plain` in all, and a few times its error in each row."""
    assert actual.shape == expected.shape, name
    if not expected.size:
        return
    rounding = float(jnp.finfo(actual.dtype).eps)
    actual, expected, plain = map(_finite, (actual, expected, plain))
    error, plain_error = np.abs(actual - expected), np.abs(plain - expected)
    # For where rounding to 16 bits loses nothing.
    floor = FLOAT32_ERROR * max(1, _rms(expected))
    assert _rms(error) <= times * _rms(plain_error) + floor, (
        f"{name}: error {_rms(error):.3g}, where plain JAX has {_rms(plain_error):.3g} "
        f"on values of {_rms(expected):.3g}. The largest is at {_peak(error)}."
    )
    by_row = plain_error.max(-1, keepdims=True)
    size = np.abs(expected).max(-1, keepdims=True)
    excess = error / (6 * (by_row + _rms(by_row) + rounding * size) + floor)
    assert excess.max() <= 1, f"{name}{_peak(excess)} is off by {excess.max():.3g} times the bound"


def _finite(array):
    array = as_float64(array)
    return np.where(np.isneginf(array), 0, array)


def _rms(array):
    return np.sqrt(np.mean(np.square(array)))


def _peak(array):
    return [int(index) for index in np.unravel_index(array.argmax(), array.shape)]
