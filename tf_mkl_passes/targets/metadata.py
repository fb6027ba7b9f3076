"""The tensor that says which layout another is in. The op library defines its format."""

import numpy as np

from ..graph.ir import Value
from .table import LAYOUT_OPS, kernel

TO_PLAIN = kernel("_MklToTf", "Gives a stock op a plain float32 tensor")
RECONCILE = kernel(
    "_MklInputConversion", "Brings a binary op's inputs to one layout and element type", LAYOUT_OPS
)
PLAIN = np.frombuffer(b"MKL1".ljust(40, b"\0"), np.uint8)


def metadata_of(value: Value) -> Value:
    """Returns the metadata tensor that goes with a data output of a layout-dependent op."""
    outputs = value.node.outputs
    return outputs[len(outputs) // 2 + value.index]
