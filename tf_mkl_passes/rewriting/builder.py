"""Makes the nodes that replace a match."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ..graph import folding, ops, shapes, sizes
from ..graph.ir import Graph, Node, Shape, Value
from ..graph.protos import SHAPES


class Builder:
    """New nodes take their device and name prefix from `last`, the node they will replace."""

    def __init__(self, graph: Graph, last: Node, scope: str = "") -> None:
        self._graph = graph
        self._device = last.device
        self._prefix = f"{last.name}/{scope}"
        self.made: list[Node] = []
        self.further: list[Value] = []  # a match's later values, if the result's node lacks them
        self.reported: list[Node] = []  # those that the report shows in place of the old nodes

    def constant(self, array: Any, dtype: Any = None) -> Value:
        name = f"{self._prefix}Const"
        return self._add(Node.constant(name, np.asarray(array, dtype), self._device)).output

    def op(
        self, op: str, inputs: Sequence[Value], shape: Shape | None = None, **attrs: Any
    ) -> Value:
        """A node's first output, or its value if that is constant. T defaults to input 0's."""
        attrs.setdefault("T", inputs[0].dtype and inputs[0].dtype.base_dtype)
        return self.raw(op, inputs, ops.encode(op, **attrs), shape)

    def raw(
        self, op: str, inputs: Sequence[Value], attrs: dict[str, Any], shape: Shape | None = None
    ) -> Value:
        node = self.node(op, inputs, attrs)
        node.output.shape = shape
        node.is_weight = all(value.node.is_weight for value in inputs)
        sizes.trace(node)
        folded = folding.evaluate(node)
        return node.output if folded is None else self.constant(folded)

    def node(self, op: str, inputs: Sequence[Value], attrs: dict[str, Any]) -> Node:
        """Adds a node that may have no output, and neither traces its sizes nor folds it."""
        node = Node(f"{self._prefix}{op.lstrip('_')}", op, attrs, self._device)
        for value in inputs:
            node.add_input(value)
        return self._add(node)

    def wait_for(self, node: Node, earlier: Node) -> None:
        """Adds a control edge to a node that this builder made."""
        assert node in self.made
        node.add_controls([earlier])

    def gather(self, x: Value, ids: Value, axis: int = 0, shape: Shape | None = None) -> Value:
        attrs = ops.encode("GatherV2", Tparams=x.dtype, Tindices=ids.dtype, Taxis=tf.int32)
        return self.raw("GatherV2", [x, ids, self.constant(axis, np.int32)], attrs, shape)

    def like(
        self, node: Node, inputs: Sequence[Value], shape: Shape | None, **changes: Any
    ) -> Value:
        """The same op on other inputs, with any of its attributes changed."""
        attrs = {name: value for name, value in node.attrs.items() if name != SHAPES}
        return self.raw(node.op, inputs, attrs | ops.encode(node.op, **changes), shape)

    def retyped(self, node: Node, inputs: Sequence[Value], dtype: tf.DType) -> Value:
        """Builds the same op on inputs of another type, and casts its result back."""
        args = {"TArgs": [dtype] * node.attr("num_args")} if "TArgs" in node.attrs else {}
        return self.cast(
            self.like(node, inputs, node.output.shape, T=dtype, **args), node.attr("T")
        )

    def cast(self, value: Value, dtype: tf.DType) -> Value:
        """A value that was widened from bfloat16 goes back to what it was."""
        if value.dtype == dtype:
            return value
        if value.is_constant:
            return self.constant(value.node.array.astype(dtype.as_numpy_dtype))
        if (earlier := value.producer("Cast")) and earlier.inputs[0].dtype == dtype == tf.bfloat16:
            return earlier.inputs[0]
        attrs = ops.encode("Cast", SrcT=value.dtype, DstT=dtype)
        return self.raw("Cast", [value], attrs, value.shape)

    def arithmetic(self, op: str, *operands: Value) -> Value:
        """An element-wise op on values of static shape."""
        return self.op(op, operands, np.broadcast_shapes(*(v.shape for v in operands)))  # type: ignore[arg-type]

    def reshape(self, value: Value, shape: Sequence[int]) -> Value:
        wanted = tuple(None if size < 0 else size for size in shape)
        source = value
        while source.shape != wanted and (node := source.producer("Reshape", "Squeeze")):
            source = node.inputs[0]
        if source.shape == wanted and source.is_static:
            return source
        return self.op("Reshape", [source, self.constant(shape, np.int32)], wanted, Tshape=tf.int32)

    def part(self, vector: Value, begin: int, end: int) -> Value:
        """Builds `vector[begin:end]`, as of a shape."""
        bounds = [self.constant([n], np.int32) for n in (begin, end, 1)]
        return self.op("StridedSlice", [vector, *bounds], (end - begin,), Index=tf.int32)

    def transpose(self, value: Value, order: Sequence[int]) -> Value:
        inputs = [value, self.constant(order, np.int32)]
        return self.op("Transpose", inputs, shapes.permuted(value.shape, order), Tperm=tf.int32)

    def _add(self, node: Node) -> Node:
        node.sources = {}
        self.made.append(self._graph.add(node))
        return node
