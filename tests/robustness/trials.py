"""One call of any op, with its gradients, held to the oracles within the spec's tolerances."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import flash_oracle
import fp8_oracles
import gradient_oracles
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import stack_oracle
from all_ops import ALL_OPS
from checks import exact_values, split_arrays
from flash_checks import ATTENTION_OPS, KEY

import jaxops
from jaxops.core.spec import Constraint, Spec

# A gradient has passed through several roundings.
_GRADIENT_TOLERANCES = 4


@dataclasses.dataclass(frozen=True, repr=False)
class Trial:
    spec: Spec
    inputs: Mapping[str, Any]
    attributes: Mapping[str, Any]
    # Each one's shape and dtype.
    outputs: Mapping[str, tuple[tuple[int, ...], str]]
    wants_gradients: bool
    broken: Constraint | None = None

    def __repr__(self):
        def brief(x):
            return f"{x.dtype}{list(x.shape)}" if np.ndim(x) else np.asarray(x).item()

        arguments = jax.tree.map(brief, self.inputs) | self.attributes
        return f"{self.spec.name}({arguments}), with gradients in {self.varied}"

    def replace(self, name, value):
        kind = "inputs" if name in self.spec.inputs else "attributes"
        return dataclasses.replace(self, **{kind: getattr(self, kind) | {name: value}})

    @functools.cached_property
    def varied(self):
        """The inputs to take gradients in."""
        if not (self.wants_gradients and self.spec.backward and self._smooth_outputs):
            return []
        return [name for name in self.spec.backward.gradients if name in self.inputs]

    def call(self, implementation, **replaced):
        """The outputs by name."""
        arguments = self._arguments(self.inputs | replaced)
        function = ATTENTION_OPS.get(self.spec.name) or getattr(jaxops, self.spec.name, None)
        if function is None:
            return ALL_OPS[self.spec.name](**arguments, implementation=implementation)
        results = function(**arguments, implementation=implementation)
        return dict(zip(self.outputs, jax.tree.leaves(results), strict=False))

    def program(self, implementation):
        """A jitted function that gives the outputs and the gradients, and its arguments."""

        @jax.jit
        def outputs_and_gradients(arrays, cotangents):
            def smooth_outputs(varied):
                outputs = self.call(implementation, **arrays | varied)
                return {name: outputs[name] for name in cotangents}, outputs

            if not self.varied:
                return self.call(implementation, **arrays), {}
            varied = {name: arrays[name] for name in self.varied}
            _, pull_back, outputs = jax.vjp(smooth_outputs, varied, has_aux=True)
            return outputs, pull_back(cotangents)[0]

        return outputs_and_gradients, (split_arrays(self.inputs)[0], self._cotangents)

    def check(self, implementation):
        function, arguments = self.program(implementation)
        outputs, gradients = jax.device_get(function(*arguments))
        assert {name: (x.shape, x.dtype.name) for name, x in outputs.items()} == self.outputs
        expected_outputs, expected_gradients = self._expected
        for name, output in outputs.items():
            self._assert_close(name, output, expected_outputs[name])
        terms = max(output.size for output in outputs.values())
        for name in self.varied:
            trees = self.inputs[name], gradients[name], expected_gradients[name]
            for given, actual, expected in zip(*map(jax.tree.leaves, trees), strict=True):
                assert actual.dtype == given.dtype, name
                # A sum's error follows its terms, even where they cancel.
                least = np.sqrt(terms / max(1, actual.size))
                self._assert_close(f"d_{name}", actual, expected, _GRADIENT_TOLERANCES, least)

    def _assert_close(self, name, actual, expected, times=1, least_size=1):
        expected = oracles.as_float64(expected)
        if _is_float(actual.dtype):
            dtypes = [x.dtype.name for x in jax.tree.leaves(split_arrays(self.inputs)[0])]
            dtypes += [dtype for _, dtype in self.outputs.values()]
            loosest = max(self.spec.tolerances.get(dtype, 0) for dtype in filter(_is_float, dtypes))
            size = np.abs(expected[np.isfinite(expected)]).max(initial=max(1, least_size))
            tolerance = times * loosest * size
        else:
            tolerance = self.spec.tolerances[actual.dtype.name]
        np.testing.assert_allclose(
            oracles.as_float64(actual), expected, 0, tolerance, err_msg=name, strict=True
        )

    @property
    def _smooth_outputs(self):
        return [name for name, (_, dtype) in self.outputs.items() if _is_float(dtype)]

    @functools.cached_property
    def _cotangents(self):
        rng = np.random.default_rng(1)
        return {
            name: np.asarray(exact_values(rng, shape)).astype(jnp.dtype(dtype))
            for name, (shape, dtype) in self.outputs.items()
            if self.varied and _is_float(dtype)
        }

    @functools.cached_property
    def _expected(self):
        arguments = self._arguments(self.inputs)
        cotangents = [oracles.as_float64(x) for x in self._cotangents.values()]
        # With an eps of 0, a constant row is NaN. Dropout's oracle makes many small calls of JAX.
        with np.errstate(invalid="ignore"), jax.default_device(jax.devices("cpu")[0]):
            if self.spec.name in ATTENTION_OPS:
                attention = flash_oracle.attend(**arguments)
                results = attention.out, attention.lse
                gradients = self.varied and attention.gradients(*cotangents)
            else:
                library = fp8_oracles if self.spec.name.startswith("fp8") else oracles
                library = stack_oracle if self.spec.name == "layer_stack" else library
                results = getattr(library, self.spec.name)(**arguments)
                differentiate = self.varied and getattr(gradient_oracles, self.spec.name)
                gradients = self.varied and differentiate(cotangents, **arguments)
        return dict(zip(self.outputs, jax.tree.leaves(results), strict=True)), gradients

    def _arguments(self, inputs):
        """As the op's function and its oracle take them."""
        arguments = {**inputs, **self.attributes}
        if self.spec.name not in ATTENTION_OPS:
            return arguments
        mask = arguments.pop("query_mask", None), arguments.pop("key_mask", None)
        key = None if arguments.pop("seeds", None) is None else KEY
        own = {"mask": mask, "dropout_key": key, "return_lse": True}
        return arguments | own


def stack_trial():
    """For `layer_stack`, with every optional input."""
    spec, shape = ALL_OPS["layer_stack"].spec, (2, 21, 96)
    features = [name for name, tensor in spec.inputs.items() if tensor.optional]
    features += ["is_gated", "packed"]
    options = {"local_layers": 1, "window": 5}
    given = stack_oracle.arguments(shape, (4, 2, 32), 160, "float16", *features, **options)
    inputs = {name: given.pop(name) for name in spec.inputs}
    return Trial(spec, inputs, given, {"out": (shape, "float16")}, wants_gradients=False)


def _is_float(dtype):
    return jnp.issubdtype(jnp.dtype(dtype), jnp.floating)
