"""Held-out scores that several tasks share. One that the examples leave undefined is NaN."""

import math

import numpy as np


def ratio(part: float, whole: float) -> float:
    return float(part / whole) if whole else math.nan


def pearson(a: np.ndarray, b: np.ndarray) -> float:
    a, b = (x - x.mean() for x in (a.astype(np.float64), b.astype(np.float64)))
    return ratio(a @ b, math.sqrt((a @ a) * (b @ b)))


def spearman(a: np.ndarray, b: np.ndarray) -> float:
    return pearson(_ranks(a), _ranks(b))


def _ranks(values: np.ndarray) -> np.ndarray:
    """Equal values share the mean of their ranks."""
    _, groups, sizes = np.unique(values, return_inverse=True, return_counts=True)
    return (sizes.cumsum() - sizes / 2)[groups]
