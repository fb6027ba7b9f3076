"""Max and average pools, their gradients, and reductions over a whole image."""

import numpy as np

from ...analysis.exactness import AMPLIFIED
from ...graph.families import AVERAGE_POOL_GRADIENTS, MAX_POOL_GRADIENTS, POOLS
from ...graph.ir import Exactness, Node, Value
from ...rewriting.engine import Result, rule
from ...rewriting.patterns import ANY, X, op, optional, tensor
from ...rewriting.refusals import require
from ...targets.specs import Rename
from ...targets.target import Target
from ..windows import PADDED_IMAGE, with_padding
from .lowering import GlobalPool, MaxPoolGradient, pool_of


@rule("pool", op(POOLS, PADDED_IMAGE))
def pool(target: Target, node: Node, x: Value, pads: np.ndarray | None) -> Result:
    return target.lower(with_padding(pool_of(node), x, pads))


@rule(
    "global-pool",
    optional(
        op(("Mean", "Max"), X, tensor("axes")).named("node"),
        # Squeeze-and-excite blocks put the two axes straight back.
        lambda y: (
            op("Reshape", y, ANY)
            .named("back")
            .where(
                lambda x, back: x.channels and (back.output.shape or ())[1:] == (1, 1, x.channels)
            )
        ),
    ),
)
def global_pool(target: Target, node: Node, x: Value, axes: Value, back: Node | None) -> Result:
    spatial = axes.is_constant and sorted(axes.node.array.ravel() % 4) == [1, 2]
    require(x.rank == 4 and spatial, "it does not reduce an image's height and width")
    if node.op == "Mean" and Exactness.VALUES in node.exactness:
        return AMPLIFIED  # the kernels take a mean of means
    kind, keep_dims = "Avg" if node.op == "Mean" else "Max", bool(back or node.attr("keep_dims"))
    return target.lower(GlobalPool(node=node, x=x, kind=kind, keep_dims=keep_dims))


@rule("pool-gradient", op(AVERAGE_POOL_GRADIENTS, ANY, X))
def average_pool_gradient(target: Target, node: Node, x: Value) -> Result:
    pool_of(node)  # refuses a window that the kernel lacks
    return target.lower(Rename(node=node, x=x))


@rule("pool-gradient", op(MAX_POOL_GRADIENTS, ANY, ANY, X))
def max_pool_gradient(target: Target, node: Node, x: Value) -> Result:
    ties = "stock TensorFlow passes the gradient to all equal maxima, and oneDNN to one"
    require(node.op == "MaxPoolGrad", ties)
    nan = "where a window holds a NaN, TensorFlow's oneDNN kernel picks another maximum"
    require(target.has_blocked_kernel(node), nan, "non-finite")
    return target.lower(MaxPoolGradient(node=node, x=x, pool=pool_of(node)))
