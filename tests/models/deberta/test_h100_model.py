"""What the XLA:GPU compiler puts between the kernels of a model shaped like deberta-v3-base."""

import math
import re

import h100
import jax
import jax.numpy as jnp
import pytest
from checks import needs_kernels
from flax import nnx
from tiny_deberta import V3

from jaxops.models import DebertaConfig, DebertaModel

BASE = {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072}
POSITIONS = {"position_buckets": 256, "max_position_embeddings": 512}


@needs_kernels
@pytest.mark.parametrize("param_dtype", [jnp.bfloat16, jnp.float32])
def test_only_gemms_and_kernels_write_activations(param_dtype):
    config = DebertaConfig(**V3 | BASE | POSITIONS)
    model = nnx.eval_shape(
        lambda: DebertaModel(config, dtype=jnp.bfloat16, param_dtype=param_dtype, rngs=nnx.Rngs(0))
    )
    model.eval()
    device = jax.NamedSharding(jax.sharding.Mesh(h100.devices(1), "x"), jax.P())
    arguments = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=device),
        (model, *[jax.ShapeDtypeStruct((32, 512), jnp.int32)] * 2),
    )
    with jax.default_matmul_precision("default"):
        hlo = jax.jit(DebertaModel.__call__).lower(*arguments).compile().as_text()

    launches = re.findall(
        r"(\S+) = \w+\[([\d,]+)\]\S* (?:fusion|copy|transpose|slice)\(", hlo[hlo.index("\nENTRY") :]
    )
    large = [name for name, shape in launches if math.prod(map(int, shape.split(","))) >= 2**23]
    assert launches
    others = [name for name in large if "gemm" not in name]
    if param_dtype == jnp.float32 and jax.__version_info__ < (0, 12):
        # These versions add a bias that had to be cast in a pass of its own: q's, k's and v's.
        assert [name.split(".")[0] for name in others] == ["%loop_add_fusion"] * 3
    else:
        assert others == []
