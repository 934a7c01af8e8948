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
    rows = oracles.times_scales(x, x_scales)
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


fp8_flash_attention = fp8_attention


def fp8_pre_norm(x, skip=None, eps=1e-6):
    width = x.shape[-1]
    gamma = np.full(width, 448 / np.sqrt(max(width, 1)))
    return oracles.rms_norm(x, gamma, skip=skip, eps=eps, return_sum=skip is not None)


def _parts(x, kernel, kernel_scales, bias):
    """`[..., parts, width]`."""
    sums = np.tensordot(as_float64(x), as_float64(kernel), (-1, -1))
    return sums * as_float64(kernel_scales) + as_float64(bias)


def fp8_dense_gated(activation=0, **projection):
    return saturated(oracles.gated(*np.moveaxis(_parts(**projection), -2, 0), activation))


def fp8_dense_heads(x, kernel, kernel_scales, bias, key_heads=1, **rest):
    qkv = np.split(_parts(x, kernel, kernel_scales, bias), [-2 * key_heads, -key_heads], -2)
    return oracles.ready_heads(*qkv, **rest)
