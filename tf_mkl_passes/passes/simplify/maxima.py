"""TensorFlow's oneDNN mode takes max(x, a * x) for a LeakyRelu even where a is above 1.

Fusing what comes before such a maximum can expose it to that, so it is spelled another way.
"""

import tensorflow as tf

from ...graph.ir import Node, Value
from ...ops.family import sweep
from ...rewriting.engine import Result, rule
from ...rewriting.patterns import X, tensor

_TYPES = (tf.float32, tf.bfloat16, tf.float16)


def _is_steep(value: Value) -> bool:
    is_number = value.is_constant and value.dtype in _TYPES and value.node.array.size == 1
    return is_number and float(value.node.array.item()) > 1


@rule("keep-maximum", X * tensor("slope", _is_steep))
def keep_maximum(node: Node, x: Value, slope: Value) -> Result:
    if not any(reader.op == "Maximum" and x in reader.inputs for reader, _ in node.output.uses):
        return None
    # The same as Mul, since the slope is not 0.
    return lambda b: b.op("MulNoNan", [x, slope], node.output.shape)


apply = sweep(keep_maximum)
