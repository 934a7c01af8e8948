"""The FP8 ops in NumPy float64. Results that the ops round to e4m3 are only saturated here."""

import flash_oracle
import ml_dtypes
import numpy as np
import oracles
from oracles import as_float64


def saturated(x):
    return np.clip(x, -448, 448)


def rounded(x):
    return saturated(x).astype(ml_dtypes.float8_e4m3fn)


def scaled_rows(x):
    scales = np.abs(x).max(-1, initial=2.0**-100) / 448
    return x / scales[..., None], scales


def fp8_dense(x, kernel, kernel_scales, bias, x_scales=None, gelu=False):
    rows = as_float64(x) * (1 if x_scales is None else as_float64(x_scales)[..., None])
    out = rows @ as_float64(kernel).T * as_float64(kernel_scales) + as_float64(bias)
    return saturated(oracles.bias_gelu(out)) if gelu else out


def fp8_skip_layer_norm(**arguments):
    out = oracles.skip_layer_norm(**arguments)
    return out, *scaled_rows(out)


def fp8_dense_skip_layer_norm(x, kernel, kernel_scales, bias, **norm):
    return fp8_skip_layer_norm(x=fp8_dense(x, kernel, kernel_scales, bias), **norm)


def fp8_embed_layer_norm(**arguments):
    out = oracles.embed_layer_norm(**arguments)
    return out, *scaled_rows(out)


def fp8_attention(query_mask=None, key_mask=None, **arguments):
    out, lse = flash_oracle.out_and_lse(mask=(query_mask, key_mask), **arguments)
    return saturated(out), lse
