from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, check_gradients
from op_arguments import FLOATS
from op_arguments import max_sim as make_arguments

from jaxops import max_sim
from jaxops.ops import max_sim as module


@pytest.fixture(params=[None, 40, 400], ids=["one_step", "steps_of_one_token", "uneven_steps"])
def any_steps(request, monkeypatch):
    """Small arrays would always take one step. Only a program that is compiled anew obeys this."""
    if request.param:
        monkeypatch.setattr(module, "_STEP_ELEMENTS", request.param)


def test_each_query_token_takes_its_best_match(implementation):
    queries = np.float32([[[1, 0], [0, 1]]])
    documents = np.float32([[[3, -1], [2, 5]], [[-4, -2], [-1, -3]]])
    assert max_sim(queries, documents, implementation=implementation).tolist() == [[8, -3]]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("sizes", [(1, 1, 1, 1, 1), (2, 33, 3, 251, 129)], ids=str)
def test_values_and_gradients(implementation, sizes, dtype):
    arguments = make_arguments(sizes, dtype, query_mask=None, document_mask=None)
    check_gradients(max_sim, arguments, implementation)
    assert jax.eval_shape(max_sim, **arguments).dtype == np.float32


@pytest.mark.usefixtures("any_steps")
@pytest.mark.parametrize("padding", [0, np.nan])
def test_negative_similarities_ties_and_empty_texts(implementation, padding):
    arguments = make_arguments((5, 7, 6, 11, 3))
    queries, documents, query_mask, document_mask = arguments.values()
    queries[0], documents[0] = abs(queries[0]), -abs(documents[0])
    documents[3] = np.resize(documents[3, :2], (11, 3))
    document_mask[1] = query_mask[2] = False
    queries[~query_mask] = documents[~document_mask] = padding
    check_gradients(max_sim, arguments, implementation)


def test_padding_never_wins_and_an_empty_document_scores_0(implementation):
    queries, documents = np.float32([[[1]]]), np.float32([[[9], [-2]], [[9], [9]]])
    options = {"document_mask": np.array([[0, 1], [0, 0]]), "implementation": implementation}
    assert max_sim(queries, documents, **options).tolist() == [[-2, 0]]


@pytest.mark.usefixtures("any_steps")
@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd])
def test_the_first_of_equal_maxima_takes_the_gradient(derivative):
    def score(documents):
        return max_sim(np.ones((1, 1, 8), np.float32), documents, document_mask=mask)[0, 0]

    mask = np.arange(60)[None] > 6
    gradient = jax.jit(derivative(score))(np.ones((1, 60, 8), np.float32))
    assert gradient[0, :, 0].tolist() == [token == 7 for token in range(60)]


def test_padding_loses_even_to_minus_infinity(implementation):
    def score(documents):
        options = {"document_mask": np.array([[0, 1]]), "implementation": implementation}
        return max_sim(np.ones((1, 1, 1), np.float32), documents, **options)[0, 0]

    value, gradient = jax.jit(jax.value_and_grad(score))(np.float32([[[1], [-np.inf]]]))
    assert (value, gradient.ravel().tolist()) == (-np.inf, [0, 1])


@pytest.mark.usefixtures("any_steps")
def test_a_nan_spoils_its_own_document_alone(implementation):
    arguments = make_arguments((5, 7, 6, 11, 3), document_mask=None)
    arguments["documents"][2, 4, 1] = np.nan
    scores = jax.jit(partial(max_sim, implementation=implementation))(**arguments)
    assert np.isnan(scores).sum(0).tolist() == [0, 0, 5, 0, 0, 0]


def test_similarities_past_float16_are_right(implementation):
    tokens = np.full((1, 2, 8), 200, np.float16)
    assert_close(max_sim(tokens, tokens, implementation=implementation), np.array([[640_000]]))


def _scratch_bytes(function, queries, documents):
    shapes = (queries, 32, 128), (documents, 256, 128)
    types = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    return jax.jit(function).lower(*types).compile().memory_analysis().temp_size_in_bytes


def test_memory_is_bounded_in_both_directions():
    """The similarities would take 4 GiB in the first case, and 3 TiB in the second."""
    gradients = jax.grad(lambda *arrays: max_sim(*arrays).sum(), (0, 1))
    assert _scratch_bytes(gradients, 64, 2048) < 2**29
    assert _scratch_bytes(max_sim, 1024, 100_000) < 2**31


def test_a_gradient_keeps_only_the_inputs_and_the_winners():
    arguments = make_arguments((5, 7, 6, 11, 3))
    _, pull_back = jax.vjp(max_sim, arguments["queries"], arguments["documents"])
    kept = sorted((x.shape, x.dtype.name) for x in jax.tree.leaves(pull_back))
    assert kept == [((5, 6, 7), "int32"), ((5, 7, 3), "float32"), ((6, 11, 3), "float32")]
