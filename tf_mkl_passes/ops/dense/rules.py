"""Dense layers, with the epilogue after them."""

from ...graph.families import BATCH_MATMULS, MATMULS
from ...graph.ir import Node, Value
from ...rewriting.engine import Result, rule
from ...rewriting.patterns import X, op, tensor
from ...rewriting.refusals import require
from ...targets.specs import Rename
from ...targets.target import Target
from ..epilogue.matching import EpilogueMatch, with_epilogue
from .lowering import Dense, DenseGradient

_W = tensor("w")
_LAYER = op(("MatMul", "_FusedMatMul"), X, _W, ..., transpose_a=False) | op(
    BATCH_MATMULS, X, _W, adj_x=False
).where(lambda x, w: w.rank == 2 and (x.rank or 0) >= 2)


@rule("dense", _LAYER.then(with_epilogue))
def dense(target: Target, node: Node, x: Value, w: Value, epilogue: EpilogueMatch) -> Result:
    transposed = node.attr("transpose_b") or node.attr("adj_y", False)
    spec = Dense(
        node=node, x=x, weights=w, transposed=transposed, epilogue=epilogue.spec(after_product=True)
    )
    return target.lower(spec)


@rule(
    "dense", op((*MATMULS, "_FusedMatMul"), X, ...).where(lambda node: not any(_LAYER.find(node)))
)
def other_product(target: Target, node: Node, x: Value) -> Result:
    require(node.op in MATMULS, "a fused MatMul cannot have transpose_a")
    return target.lower(Rename(node=node, x=x))


_MATRIX = tensor("", lambda value: value.rank == 2 and value.channels)


@rule("dense-gradient", op("MatMul", _MATRIX, _MATRIX, transpose_a=True, transpose_b=False))
def dense_gradient(target: Target, node: Node) -> Result:
    spec = DenseGradient(node=node, x=node.inputs[0])
    return target.lower(spec) if node.in_training and target.has_blocked_kernel(node) else None
