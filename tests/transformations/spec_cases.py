"""The specs' reference cases as functions of their inputs, so that tests need to name no op."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import flash_oracle
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
import toy_op
from checks import is_float, needs_kernels
from flash_checks import ATTENTION_OPS

import jaxops
from jaxops.core.op import OPS
from jaxops.core.spec import ANY_DIMS, Spec
from jaxops.ops._gemm.fusion import FUSIONS


@dataclasses.dataclass(frozen=True)
class Case:
    """One entry of a spec's `cases`.

    Inputs are a dict by name, with a list for an input in parts. Outputs are a dict by name too.
    """

    label: str
    spec: Spec
    fields: Mapping[str, Any]
    public: Callable[..., Any]
    reference: Callable[..., Any]

    def op(self, implementation=None):
        return lambda inputs: self._call(self.public, inputs, implementation=implementation)

    def oracle(self, inputs):
        return self._call(self.reference, inputs)

    def inputs(self, seed=0):
        rng = np.random.default_rng(seed)
        return {name: self._draw_input(name, rng) for name in self.names}

    @property
    def names(self):
        given = {*self.fields.get("with", ()), *self._arguments}
        return [name for name, t in self.spec.inputs.items() if not t.optional or name in given]

    @property
    def weights(self):
        return [name for name in self.names if self.spec.is_weight(self.spec.inputs[name])]

    @property
    def data(self):
        return [name for name in self.names if name not in self.weights]

    @property
    def outputs(self):
        return list(self._expected)

    @functools.cached_property
    def tolerance(self):
        """The spec's, for the narrowest float type that the case reads or writes."""
        types = jax.tree.leaves((self.inputs(), jax.eval_shape(self.op(), self.inputs())))
        names = {t.dtype.name for t in types}
        return max(bound for name, bound in self.spec.tolerances.items() if name in names)

    @property
    def batch_dims(self):
        """The names of the batch dims in order, with `...` counted out as 0, 1, and so on."""
        return self._expand(self.spec.batch)

    def dims(self, name):
        """The name of each axis of an input, of one of its parts, or of an output."""
        tensor = self.spec.inputs.get(name) or self.spec.outputs[name]
        stacked = [tensor.repeated] if tensor.repeated and self.fields.get("stacked") else []
        batch_dim_of = {unit: dim for dim, unit in self.spec.split_by.items()}
        texts = [*stacked, *(batch_dim_of.get(dim.text, dim.text) for dim in tensor.shape)]
        # A dim that comes again, as in [E, 1, 1], gets a prime each time.
        return self._expand(text + "'" * texts[:i].count(text) for i, text in enumerate(texts))

    def resized(self, *sizes):
        """The case with other sizes for its first batch dims."""
        dims = dict(self.fields["dims"])
        dims[ANY_DIMS] = list(dims.get(ANY_DIMS, ()))
        for dim, size in zip(self.batch_dims, sizes, strict=False):
            (dims[ANY_DIMS] if isinstance(dim, int) else dims)[dim] = size
        return dataclasses.replace(self, fields={**self.fields, "dims": dims})

    def retyped(self, types):
        return dataclasses.replace(self, fields={**self.fields, "types": types})

    def partition(self, names, axes):
        """A `PartitionSpec` for each tensor, given the mesh axes for some dims by name."""
        return {name: jax.P(*map(axes.get, self.dims(name))) for name in names}

    def sizes(self, name):
        """The size of each axis of an input, of one of its parts, or of an output, by its name."""
        arrays = self.types() if name in self.spec.inputs else self._expected
        return dict(zip(self.dims(name), jax.tree.leaves(arrays[name])[0].shape, strict=True))

    def types(self):
        """The inputs' shapes and dtypes, which also works with symbolic sizes."""
        return {name: self._each_part(name, self._type) for name in self.names}

    @functools.cached_property
    def _expected(self):
        return self.oracle(self.inputs())

    @property
    def _arguments(self):
        return self.fields.get("arguments", {})

    @property
    def _scope(self):
        defaults = {name: attribute.default for name, attribute in self.spec.attributes.items()}
        return {**defaults, **self._arguments, **self.fields["dims"]}

    def _expand(self, dims):
        counted = range(len(self.fields["dims"].get(ANY_DIMS, ())))
        return [name for dim in dims for name in (counted if dim == ANY_DIMS else [dim])]

    def _call(self, function, inputs, **options):
        # Optional inputs may be parameters without a default.
        parameters = inspect.signature(function).parameters
        absent = {n: None for n, t in self.spec.inputs.items() if t.optional and n in parameters}
        results = function(**{**absent, **self._arguments, **inputs}, **options)
        return dict(zip(self.spec.outputs, jax.tree.leaves(results), strict=False))

    def _type(self, name):
        tensor, scope = self.spec.inputs[name], self._scope
        shape = [scope[tensor.repeated]] if tensor.repeated and self.fields.get("stacked") else []
        for dim in tensor.shape:
            shape += scope[ANY_DIMS] if str(dim) == ANY_DIMS else [dim(scope)]
        dtype = str(tensor.dtypes[0])
        dtype = self.fields.get("types", {}).get(dtype, dtype)
        return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))

    def _each_part(self, name, make):
        count = self.spec.inputs[name].repeated
        if count is None or self.fields.get("stacked"):
            return make(name)
        return [make(name) for _ in range(self._scope[count])]

    def _draw_input(self, name, rng):
        def draw(name):
            wanted = self._type(name)
            if name in self._arguments:
                jitter = rng.uniform(0.9, 1.1) if is_float(wanted) else 1
                values = self._arguments[name] * jitter
            elif is_float(wanted):
                values = rng.standard_normal(wanted.shape)
            elif wanted.dtype == np.int8:
                values = rng.integers(-128, 128, wanted.shape)
            else:
                # Zeros and ones are valid as ids, as masks and as offsets.
                values = rng.random(wanted.shape) < 0.75
            return np.asarray(values).astype(wanted.dtype)

        return self._each_part(name, draw)


def for_each(cases):
    def parameter(case):
        marks = [needs_kernels] if case is TOY else []
        # Core names no op, so one with weights and a backward pass reaches all its rules.
        if case is TOY or case.label == "skip_layer_norm-0":
            marks.append(pytest.mark.smoke)
        return pytest.param(case, id=case.label, marks=marks)

    return pytest.mark.parametrize("case", list(map(parameter, cases)))


def _public_and_oracle(name):
    """Both as functions that take the spec's inputs and give its outputs."""
    if name not in ATTENTION_OPS:
        return getattr(jaxops, name), getattr(oracles, name)

    def with_two_masks(function):
        def adapted(query_mask, key_mask, **others):
            return function(mask=(query_mask, key_mask), return_lse=True, **others)

        return adapted

    return with_two_masks(ATTENTION_OPS[name]), with_two_masks(flash_oracle.out_and_lse)


ALL_CASES = [
    Case(f"{name}-{index}", op.spec, fields, *_public_and_oracle(name))
    for name, op in OPS.items()
    for index, fields in enumerate(op.spec.cases)
    # Only a frozen model calls the first, and every transformation turns the second into steps.
    if not name.startswith("fp8") and op not in [fusion.op for fusion in FUSIONS]
]
FIRST_CASES = [case for case in ALL_CASES if case.fields is case.spec.cases[0]]
KERNEL_CASES = [case for case in FIRST_CASES if case.spec.has_kernel]
TOY = Case("toy", toy_op.SPEC, toy_op.SPEC.cases[0], toy_op.toy, toy_op.oracle)

every_case = for_each(ALL_CASES)
every_op = for_each(FIRST_CASES)
every_op_and_the_toy = for_each([*FIRST_CASES, TOY])
every_kernel = for_each(KERNEL_CASES)
every_kernel_and_the_toy = for_each([*KERNEL_CASES, TOY])
every_op_with_weights = for_each([case for case in FIRST_CASES if case.weights])
every_differentiable_case = for_each([case for case in ALL_CASES if case.spec.backward])
every_differentiable_op = for_each([case for case in FIRST_CASES if case.spec.backward])
