"""Abstract evaluation has no source but the spec."""

import dataclasses

import jax
from spec_cases import every_op

from jaxops.core.expression import Expression


@every_op
def test_editing_an_outputs_dims_changes_eval_shape(case, monkeypatch):
    name = case.outputs[0]
    unedited = case.sizes(name).values()
    output = case.spec.outputs[name]
    edited = dataclasses.replace(output, shape=(*output.shape, Expression("2*3 + 1")))
    monkeypatch.setitem(case.spec.outputs, name, edited)
    jax.clear_caches()
    try:
        shape = jax.eval_shape(case.op(), case.inputs())[name].shape
    finally:
        jax.clear_caches()
    assert shape == (*unedited, 7)
