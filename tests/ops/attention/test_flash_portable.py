"""What only the portable path of flash attention offers."""

import functools
import re

import jax
import numpy as np
import pytest
from flash_checks import ARRAYS, KEY, Problem, runs
from flash_oracle import out_and_lse

import jaxops
from jaxops.ops._attention import blockwise
from jaxops.ops._attention.biases import DisentangledBias

portable = functools.partial(jaxops.flash_disentangled_attention, implementation="xla")


def test_float32_in_several_blocks_with_any_head_dim():
    mask = runs([(0, 550), (1, 480)], [(1, 400), (2, 630)]), runs([(1, 140)], [(2, 70), (1, 70)])
    options = {"mask": mask, "k_offset": 450, "dropout_rate": 0.2, "dropout_key": KEY}
    Problem.random((2, 1030, 140, 1, 5), "float32", span=32, **options).check_gradients(portable)


def test_float64():
    with jax.enable_x64(True):
        mask = runs([(0, 9), (1, 11)]).astype(np.int64)
        Problem.random((1, 20, 20, 2, 8), "float64", mask=mask).check_gradients(portable)


@pytest.mark.parametrize("setting", ["default", "highest"])
def test_products_follow_the_matmul_precision(setting):
    arguments = Problem.random((1, 20, 20, 2, 8), "float32").arguments
    with jax.default_matmul_precision(setting):
        text = jax.jit(portable).lower(*(arguments[name] for name in ARRAYS)).as_text()
    assert set(re.findall(r"dot_general.*precision = \[(\w+)", text)) == {setting.upper()}


def test_the_backward_pass_gives_a_share_of_attention_over_more_keys():
    problem = Problem.random((2, 30, 50, 2, 8), "float32")
    arrays = {name: problem.arguments[name] for name in ARRAYS}
    given = dict(zip(("out", "lse"), out_and_lse(**arrays), strict=True))
    given |= {f"d_{name}": x for name, x in problem.cotangents.items()}
    defaults = {name: a.default for name, a in portable.func.spec.attributes.items()}
    share = jax.jit(functools.partial(blockwise.gradients, DisentangledBias, **defaults))

    def half(start):
        keys = {name: arrays[name][:, start : start + 25] for name in "kv"}
        return jax.device_get(share(**arrays | keys, **given, q_offset=0, k_offset=start))

    first, second = half(0), half(25)
    problem.assert_results(
        {name: np.concatenate([first[name], second[name]], 1) for name in "kv"}
        | {name: first[name] + second[name] for name in ("q", "pos_q", "pos_k")}
    )


def test_an_export_serves_any_lengths():
    problem = Problem.random((2, 520, 30, 1, 8), "float32", dropout_rate=0.1, dropout_key=KEY)
    shapes = {"q": "b, q, ...", "k": "b, k, ...", "v": "b, k, ...", "pos_q": None, "pos_k": None}
    types = jax.export.symbolic_args_specs({n: problem.arguments[n] for n in ARRAYS}, shapes)
    function = jax.jit(lambda arrays: portable(**problem.arguments | arrays))
    exported = jax.export.export(function)(types)
    problem.check_gradients(lambda **given: exported.call({n: given[n] for n in ARRAYS}))
