"""Turns one side of a user's rule into a small graph, and that graph into a pattern."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ...base.errors import first_line
from ...graph import families, ops, shapes
from ...graph.ir import Graph, Node, Shape, Value
from ...graph.module import Module
from ...graph.walks import reach
from ...rewriting import loops, patterns
from ...rewriting.engine import Engine
from ...rewriting.patterns import Match, Pattern
from ...tf_private import modules
from ..simplify import tidy

Spec = tuple[tf.DType, Shape | None]
# Attributes that only hint at how to compute an op.
_HINTS = ("grad_a", "grad_b", "grad_x", "grad_y", "use_cudnn_on_gpu")


class Untraceable(Exception):
    """The user's code cannot be traced for these input types and shapes."""


@dataclasses.dataclass(frozen=True)
class Trace:
    graph: Graph
    inputs: Sequence[Value]
    result: Value

    def nodes(self) -> list[Node]:
        """Returns the nodes that the result needs, producers first."""
        needed = reach([self.result.node], Node.producers)
        return [node for node in self.graph.ordered() if node in needed]


def trace(function: Callable[..., Any], specs: Sequence[Spec], *, grappler: bool = False) -> Trace:
    """Simplified as the graphs are that it will meet; with `grappler`, by Grappler too."""
    try:
        with tf.init_scope():
            traced = tf.function(lambda *inputs: function(*inputs), autograph=False)
            concrete = traced.get_concrete_function(*(tf.TensorSpec(s, t) for t, s in specs))
    except Exception as error:  # it is the user's code, and may raise anything
        raise Untraceable(f"{type(error).__name__}: {first_line(error)}") from None
    if not isinstance(concrete.structured_outputs, tf.Tensor):
        raise Untraceable("it must return one tensor")
    if any(tensor.dtype == tf.resource for tensor in concrete.captured_inputs):
        raise Untraceable("it reads a variable; make that an input")
    graph_def, names = (
        concrete.graph.as_graph_def(add_shapes=True),
        [t.name for t in concrete.inputs],
    )
    output = concrete.outputs[0].name
    if grappler:
        graph_def = modules.run_grappler(graph_def, [output, *names])
    graph = Module(graph_def, [output], names).main
    engine = Engine(graph)
    inputs = [graph.nodes[tensor.op.name].output for tensor in concrete.inputs]
    for placeholder, tensor in zip(inputs[len(specs) :], concrete.captured_inputs, strict=True):
        if tf.is_symbolic_tensor(tensor):
            raise Untraceable("it reads a tensor of another graph; make that an input")
        engine.reroute(placeholder.uses, engine.builder(placeholder.node).constant(tensor.numpy()))
    shapes.infer(graph)
    engine.sweep([*tidy.RULES, *tidy.SHAPE_RULES, tidy.separate_unary_ops])
    result = Trace(graph, inputs[: len(specs)], patterns.skip_identities(graph.sink.inputs[0]))
    for node in [*graph.nodes.values(), *(n for b in _bodies(graph) for n in b.nodes.values())]:
        if node.op not in (*families.LOOPS, "NoOp") and (node.bodies or ops.has_effects(node.op)):
            raise Untraceable(f"it has a {node.op}, which calls a function or has effects")
    return result


def _bodies(graph: Graph) -> list[Graph]:
    return [body for node in graph.nodes.values() for body in node.bodies.values()]


def input_name(index: int) -> str:
    return f"input {index}"


def pattern_of(traced: Trace, *, exact: bool) -> Pattern:
    """Unless it is `exact`, the pattern has only the ops: any attributes and constants match."""
    known = {value: patterns.tensor(input_name(i)) for i, value in enumerate(traced.inputs)}
    return _Converter(known, exact)(traced.result)


@dataclasses.dataclass
class _Converter:
    known: dict[Value, Pattern]
    exact: bool

    def __call__(self, value: Value, beside_another: bool = False) -> Pattern:
        value = patterns.skip_identities(value)
        if value in self.known:
            return self.known[value]
        if value.is_constant:
            return self._constant(value.node.array, beside_another)
        node = value.node
        self.known[value] = self._loop(value) if node.bodies else self._op(node).output(value.index)
        return self.known[value]

    def _constant(self, wanted: np.ndarray, may_spread: bool) -> Pattern:
        """Beside another operand, a number also matches a vector that is full of it."""

        def is_same(value: Value) -> bool:
            given = value.constant
            if given is None or not self.exact:
                return given is not None
            fits = given.shape == wanted.shape or (may_spread and not wanted.ndim and given.size)
            return bool(fits) and given.dtype == wanted.dtype and bool((given == wanted).all())

        return patterns.tensor("", is_same)

    def _op(self, node: Node) -> patterns.Op:
        names = families.ADDS if node.op in families.ADDS else node.op
        declared = [attr.name for attr in ops.definition(node.op).attr if attr.name not in _HINTS]
        attrs = {name: node.attr(name) for name in declared if self.exact}
        inputs = [self(value, node.op in shapes.BROADCASTS) for value in node.inputs]
        return dataclasses.replace(patterns.op(names, *inputs), attrs=attrs)

    def _loop(self, value: Value) -> Pattern:
        node = value.node
        body, condition = node.bodies["body"], node.bodies["cond"]
        names = [f"variable {slot}" for slot in range(len(node.inputs))]
        for graph in (body, condition):
            arguments = [argument.output for argument in graph.arguments]
            self.known |= zip(arguments, map(loops.carried, names), strict=True)
        steps = zip(map(self, node.inputs), map(self, body.sink.inputs), strict=True)
        variables = dict(zip(names, steps, strict=True))
        return loops.loop(names[value.index], self(condition.sink.inputs[0]), **variables)


def widens(found: Match, own: Collection[Shape]) -> bool:
    """Whether a constant, of none of the pattern's `own` shapes, can widen the value beside it."""
    for node in found.nodes:
        for given, other in (
            (node.inputs, node.inputs[::-1]) if node.op in shapes.BROADCASTS else ()
        ):
            if given.is_constant and given.shape not in own and given not in found.bound["inputs"]:
                sizes, others = given.shape or (), other.shape or ()
                pairs = zip(reversed(sizes), reversed(others), strict=False)
                if len(sizes) > len(others) or any(a not in (1, b) for a, b in pairs):
                    return True
    return False
