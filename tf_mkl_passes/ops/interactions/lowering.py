"""The op library's kernels for the interactions of a ranking model."""

import numpy as np

from ...graph.ir import Value
from ...rewriting.builder import Builder
from ...targets.table import kernel

DOTS = kernel(
    "_MklPairwiseDots", "[Dot products](recommenders.md#interactions) of an example's fields"
)
FACTORIZATION = kernel(
    "_MklFactorization", "[A factorization machine](recommenders.md#interactions)"
)


def pairwise_dots(b: Builder, x: Value, picks: np.ndarray) -> Value:
    batch, fields, _ = x.shape or ()
    return b.op(DOTS, [x], (batch, picks.size), fields=fields, picks=picks.ravel().tolist())


def factorization(b: Builder, x: Value, scale: float, sums: bool) -> Value:
    batch, _, width = x.shape or ()
    return b.op(FACTORIZATION, [x], (batch, 1 if sums else width), scale=scale, sums=sums)
