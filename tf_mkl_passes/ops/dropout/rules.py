"""Draws a mask straight from Philox's bits, without the random floats in between."""

import numpy as np
import tensorflow as tf

from ...base.config import AllowList
from ...graph.families import ADDS
from ...graph.ir import Node, Value
from ...rewriting.engine import Result, rule
from ...rewriting.patterns import Pattern, constant, op, optional, tensor
from ...rewriting.refusals import require
from ...targets.gates import reason_to_stay_stock
from ...targets.table import PATTERN_OPS
from ...targets.target import Target
from ..forms import number
from .lowering import DROPOUT_MASK

_UNIFORM = "StatelessRandomUniformV2"
PATTERN_OPS.add(_UNIFORM)
_PHILOX = (1, 3)  # the algorithm by name, and the automatic choice on a CPU


def _exactly(wanted: float) -> Pattern:
    return tensor("", lambda value: value.rank == 0 and number(value) == wanted)


_DRAWN = op(_UNIFORM, *map(tensor, ("shape", "key", "counter")), constant("algorithm")).named(
    "draw"
)
_STRETCHED = optional(_DRAWN, lambda x: op("Mul", x, _exactly(1)))
_RATE = tensor("rate", lambda value: value.rank == 0 and value.dtype == tf.float32)


@rule(
    "dropout", op("GreaterEqual", optional(_STRETCHED, lambda x: op(ADDS, x, _exactly(0))), _RATE)
)
def dropout_mask(target: Target, draw: Node, algorithm: np.ndarray, rate: Value) -> Result:
    require(algorithm.tolist() in _PHILOX, "its random numbers do not come from Philox")
    require(
        _UNIFORM in AllowList(target.config), f"{_UNIFORM} is not on the allow-list", "not-allowed"
    )
    inputs = [*draw.inputs[:3], rate]
    return reason_to_stay_stock(draw) or (
        lambda b: b.op(DROPOUT_MASK, inputs, T=tf.float32, Tshape=inputs[0].dtype)
    )
