from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checks import (
    assert_close,
    check_forward,
    check_gradients,
    check_last_of_many,
    large,
    options_of,
    sanitized,
)
from op_arguments import FLOATS
from op_arguments import max_sim as make_arguments

from jaxops import max_sim
from jaxops.ops import max_sim as module

KERNELS = ["cuda-wgmma", "cuda-mma"]


@pytest.fixture(params=[None, 40, 400], ids=["one_step", "steps_of_one_token", "uneven_steps"])
def any_steps(request, monkeypatch):
    """Of the portable path. Small arrays would take one. Only a newly compiled program obeys."""
    if request.param:
        monkeypatch.setattr(module, "_STEP_ELEMENTS", request.param)


@pytest.fixture(params=["xla", *KERNELS])
def check(request):
    """Checks values and gradients on one of the three paths."""
    options = options_of(request.param)
    implementation = options.pop("implementation")

    def run(arguments):
        arguments = arguments | options
        if implementation == "cuda":  # Without a gradient, the kernel looks for no winners.
            check_forward(max_sim, arguments, implementation)
        check_gradients(max_sim, arguments, implementation)

    return run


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


@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [
        sanitized((1, 1, 1, 1, 8), "float16"),
        sanitized((3, 33, 5, 251, 136), "bfloat16"),
        sanitized((2, 40, 3, 70, 7), "float16"),
        sanitized((2, 5, 3, 70, 44), "float32"),
        sanitized((4, 32, 7, 150, 128), "bfloat16"),
        # Many documents in a tile, and many tiles to a document.
        ((1, 5, 1501, 3, 64), "bfloat16"),
        ((1, 32, 3, 2000, 128), "float16"),
        # Queries that stay in the stages for a whole job, and ones that are too wide to.
        ((9, 20, 301, 180, 128), "bfloat16"),
        ((5, 32, 140, 300, 256), "float16"),
        ((2, 50, 270, 130, 192), "bfloat16"),
        ((3, 9, 70, 130, 456), "float16"),
        ((11, 32, 70, 130, 328), "bfloat16"),
        # More jobs than multiprocessors, and a last one with work for one warpgroup alone.
        ((361, 65, 5, 130, 72), "float16"),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "masks", [{}, {"query_mask": None, "document_mask": None}], ids=["masks", "none"]
)
@pytest.mark.parametrize("check", KERNELS, indirect=True)
def test_sizes_that_fit_no_tile(check, sizes, dtype, masks):
    check(make_arguments(sizes, dtype, **masks))


@pytest.mark.sanitize
@pytest.mark.parametrize(("dtype", "length"), [("float32", 37), ("bfloat16", 37), ("float16", 9)])
def test_hard_cases_across_tiles(check, dtype, length):
    arguments = make_arguments((3, length, 8, 450, 16), dtype)
    queries, documents, query_mask, document_mask = arguments.values()
    queries[0], documents[0] = abs(queries[0]), -abs(documents[0])
    # Ties in every lane and tile, with a mask and without.
    documents[2:4] = np.resize(documents[3, :5], (450, 16))
    document_mask[3] = True
    document_mask[1] = query_mask[2] = document_mask[4, :449] = document_mask[5, 10:] = False
    document_mask[4, 449] = True
    queries[~query_mask] = documents[~document_mask] = np.nan
    check(arguments)


@pytest.mark.parametrize("in_axes", [(0, None, None), (None, 0, None), (None, None, 0), (0, 0, 0)])
@pytest.mark.parametrize(("count", "queries"), [(3, 9), (70, 1)])
def test_vmap_in_16_bits(implementation, in_axes, count, queries):
    def score(queries, documents, query_mask, function=max_sim, **options):
        return function(queries, documents, query_mask=query_mask, **options)

    *arrays, _ = make_arguments((count * queries, 33, count * 5, 50, 16), "bfloat16").values()
    stacks = [x.reshape(count, -1, *x.shape[1:]) for x in arrays]
    mapped = jax.vmap(partial(score, implementation=implementation), in_axes)
    found = mapped(*(x if axis == 0 else x[0] for x, axis in zip(stacks, in_axes, strict=True)))
    for i, scores in enumerate(np.asarray(found)):
        own = (x[i if axis == 0 else 0] for x, axis in zip(stacks, in_axes, strict=True))
        assert_close(scores, score(*own, oracles.max_sim))


@large
@pytest.mark.parametrize("use_wgmma", [True, False])
def test_offsets_past_2_to_the_31(use_wgmma):
    arguments = make_arguments((2, 32, 3, 256, 128), "float16", use_wgmma=use_wgmma)
    axes = {"documents": 0, "document_mask": 0}
    check_last_of_many(max_sim, arguments, "cuda", count=2**16 + 3, axes=axes, result_axes=1)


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


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("winner", [-np.inf, np.inf, np.nan])
def test_padding_loses_even_to_what_is_not_finite(implementation, dtype, winner):
    def score(documents):
        options = {"document_mask": np.array([[0, 1, 1, 1]]), "implementation": implementation}
        return max_sim(np.ones((1, 1, 8), dtype), documents, **options)[0, 0]

    documents = np.array([[[1], [-np.inf], [winner], [winner]]], dtype).repeat(8, 2)
    value, gradient = jax.jit(jax.value_and_grad(score))(documents)
    np.testing.assert_equal(float(value), winner)
    assert gradient[0, :, 0].tolist() == ([0, 1, 0, 0] if winner < 0 else [0, 0, 1, 0])


@pytest.mark.usefixtures("any_steps")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_nan_spoils_its_own_document_alone(implementation, dtype):
    arguments = make_arguments((5, 7, 6, 11, 8), dtype, document_mask=None)
    arguments["documents"][2, 4, 1] = np.nan
    scores = jax.jit(partial(max_sim, implementation=implementation))(**arguments)
    assert np.isnan(scores).sum(0).tolist() == [0, 0, 5, 0, 0, 0]


def test_an_empty_text_passes_on_no_cotangent_that_is_not_finite(implementation):
    def total(queries, documents):
        masks = {"query_mask": np.int32([[1, 0], [0, 0]]), "document_mask": np.int32([[1], [0]])}
        return jnp.sqrt(max_sim(queries, documents, **masks, implementation=implementation)).sum()

    arrays = np.ones((2, 2, 1), np.float32), np.full((2, 1, 1), 4, np.float32)
    d_queries, d_documents = jax.jit(jax.grad(total, (0, 1)))(*arrays)
    assert_close(d_queries.ravel(), np.array([1, 0, 0, 0]))
    assert_close(d_documents.ravel(), np.array([0.25, 0]))


def test_similarities_past_float16_are_right(implementation):
    tokens = np.full((1, 2, 8), 200, np.float16)
    assert_close(max_sim(tokens, tokens, implementation=implementation), np.array([[640_000]]))


def test_memory_is_bounded_in_both_directions(implementation):
    """The similarities would take 4 GiB in the first case, and 3 TiB in the second."""
    # To tune the portable path's GEMMs for a GPU, XLA would allocate their operands.
    device = jax.devices("cpu" if implementation == "xla" else "gpu")[0]
    sharding = jax.NamedSharding(jax.sharding.Mesh([device], "device"), jax.P())

    def scratch_bytes(function, queries, documents):
        shapes = (queries, 32, 128), (documents, 256, 128)
        types = [jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding) for shape in shapes]
        return jax.jit(function).lower(*types).compile().memory_analysis().temp_size_in_bytes

    score = partial(max_sim, implementation=implementation)
    gradients = jax.grad(lambda *arrays: score(*arrays).sum(), (0, 1))
    assert scratch_bytes(gradients, 64, 2048) < 2**29
    assert scratch_bytes(score, 1024, 100_000) < 2**31


def test_a_gradient_keeps_only_the_inputs_and_the_winners():
    arguments = make_arguments((5, 7, 6, 11, 3))
    _, pull_back = jax.vjp(max_sim, arguments["queries"], arguments["documents"])
    kept = sorted((x.shape, x.dtype.name) for x in jax.tree.leaves(pull_back))
    assert kept == [((5, 6, 7), "int32"), ((5, 7, 3), "float32"), ((6, 11, 3), "float32")]
