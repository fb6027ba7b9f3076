"""Copies a loop into a draft, whether it is a While node or has been lowered to Switch and Merge.

The draft writes no variable, and so needs control edges only inside conditionals. A variable that
the loop assigns, such as a sampler's seed, is carried instead.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import tensorflow as tf

from ...graph import ops, shapes
from ...graph.effects import FORWARDS_HANDLE
from ...graph.ir import Graph, Node, Value
from ...graph.walks import reach
from ...rewriting.loop_forms import Loop
from ...rewriting.refusals import require
from ...targets import blocked
from ...targets.gates import is_compiled, on_cpu
from .draft import Draft, Slot
from .opaque_ops import is_plain, lowered_conditionals

_READ, _ASSIGN, _GATHER = "ReadVariableOp", "AssignVariableOp", "ResourceGather"
_PASS_ON = ("Identity", "IdentityN")
# A table of up to this many numbers is read whole. A larger one may be copied by such a read.
_SMALL_TABLE = 1 << 22


class Reader:
    """Raises `Refused` unless the whole loop can be one program."""

    def __init__(self, graph: Graph, loop: Loop, draft: Draft) -> None:
        self._graph, self._loop, self._draft = graph, loop, draft
        self._values: dict[Value, Value] = {}
        self._copies: dict[Node, Node] = {}
        self._seen = {value: each for each in loop.variables for value in each.seen}
        self._outer: dict[Value, Slot] = {}
        # A function's argument may know what its variable holds, where the caller does not.
        handles = [each for each in loop.variables if each.first.dtype == tf.resource]
        self._held = {
            v.first: shapes.held_by(v.first) or shapes.held_by(v.seen[-1]) for v in handles
        }
        self.carried: dict[Value, Slot] = {}  # by the value after the loop
        self.assigned: dict[Value, Slot] = {}  # by the variable's handle, outside the loop

        structure = {value.node for value in self._seen}
        inside = [node for node in loop.body if node not in structure]
        self._in_branch = {node for nodes in lowered_conditionals(inside) for node in nodes}
        effects = [node for node in inside if node.is_root and node.op != "NoOp"]

        def producers(node: Node) -> list[Node]:
            return [] if node in structure else node.producers()

        tested = reach([loop.condition.node], producers)
        require(tested.keys().isdisjoint(effects), "its condition has side effects")
        ends = [loop.condition.node, *(each.next.node for each in loop.variables), *effects]
        self._needed = reach([*ends, *self._in_branch], producers).keys() - structure

    def read(self) -> None:
        loop, draft = self._loop, self._draft
        slots = {v: draft.add(v.first) for v in loop.variables if not loop.outside(v.seen[-1])}
        for variable, slot in slots.items():
            dtype = variable.first.dtype
            require(bool(dtype and dtype.is_numpy_compatible), "it carries a list or a variable")
            self._values |= dict.fromkeys(variable.seen, slot.argument)
            self.carried |= {variable.last: slot} if variable.last else {}
        graphs = loop.anchor.bodies.values() or [self._graph]
        order = [node for graph in graphs for node in graph.ordered() if node in self._needed]
        self._carry_assigned_variables(order)
        for node in order:
            require(on_cpu(node) and not is_compiled(node.attrs), "it does not run on this CPU")
            self._copy(node)
        draft.set_next(None, self._value(loop.condition))
        for variable, slot in slots.items():
            draft.set_next(slot, self._value(variable.next))
        for node in [*draft.graph.sink.controls]:
            draft.engine.stop_waiting(draft.graph.sink, node)

    def _handle(self, value: Value) -> Value:
        handle = self._loop.outside(value)
        require(handle is not None, "a variable's handle changes from one iteration to the next")
        return handle  # type: ignore[return-value]

    def _carry_assigned_variables(self, order: Sequence[Node]) -> None:
        """Two handles may name one variable, so no other that the loop uses may have its type."""
        by_type = defaultdict[tf.DType, set[Value]](set)
        for node in [node for node in order if node.op in (_READ, _ASSIGN, _GATHER)]:
            by_type[node.attr("dtype")].add(self._handle(node.inputs[0]))
        for node in [node for node in order if node.op == _ASSIGN]:
            (handle, *others), dtype = by_type[node.attr("dtype")], node.attr("dtype")
            require(dtype.is_integer and not others, "the loop has side effects")
            if handle not in self.assigned:
                held = self._held[handle]
                attrs, outside = ops.encode(_READ, dtype=dtype), self._draft.outside
                first = outside.raw(_READ, [handle], attrs, held and held[1])
                self.assigned[handle] = self._draft.add(first)

    def _value(self, value: Value) -> Value:
        if value not in self._values:
            self._values[value] = self._from_outside(self._seen[value].first)
        return self._values[value]

    def _from_outside(self, value: Value) -> Value:
        """Weights are copied into the body with the ops that make them, so that rules see them."""
        if value in self._values:
            return self._values[value]
        source = value.before(*FORWARDS_HANDLE) if value.dtype == tf.resource else value

        def producers(node: Node) -> list[Node]:
            return [] if node.op == _READ else node.data_producers()

        def stays_as_it_is(node: Node) -> bool:
            is_read = node.op == _READ and not node.controls
            return blocked.should_cache_packed_weights(node.output) if is_read else is_plain(node)

        node = source.node
        if node.is_weight and all(map(stays_as_it_is, reach([node], producers))):
            copy = self._add(node, [*map(self._from_outside, node.inputs)])
            self._values |= zip(node.outputs, copy.outputs, strict=True)
            return copy.outputs[source.index]
        require(value.dtype not in (None, tf.variant, tf.string), "it reads a list or text")
        if value not in self._outer:
            self._outer[value] = self._draft.add(
                value, self._held.get(value) or shapes.held_by(value)
            )
        return self._outer[value].argument

    def _add(self, node: Node, inputs: Sequence[Value]) -> Node:
        copy = self._copies[node] = self._draft.graph.add(node.copy(node.name, ""))
        copy.proto = node.proto
        self._draft.engine.append_inputs(copy, inputs)
        return copy

    def _copy(self, node: Node) -> None:
        draft, is_free = self._draft, node not in self._in_branch
        if node.op == "NoOp" and is_free:
            return
        if node.op in (_READ, _ASSIGN, _GATHER):
            require(is_free, "it uses a variable inside a conditional")
            if slot := self.assigned.get(self._handle(node.inputs[0])):
                require(node.op != _GATHER, "the loop has side effects")
                if node.op == _ASSIGN:
                    return draft.set_next(slot, self._value(node.inputs[1]))
                self._values[node.output] = draft.next_of(slot)
                return
        inputs = [*map(self._value, node.inputs)]
        if node.op in _PASS_ON and is_free:
            self._values |= zip(node.outputs, inputs, strict=True)
        elif node.op == _GATHER and (table := self._small_table(node, inputs[0])):
            self._values[node.output] = draft.engine.builder(node).gather(table, inputs[1])
        else:
            require(node.op in (_READ, _GATHER) or is_plain(node), f"it has a {node.op}")
            copy = self._add(node, inputs)
            earlier = [self._copies[each] for each in node.controls if each in self._in_branch]
            draft.engine.wait_for(copy, *(() if is_free else earlier))
            self._values |= zip(node.outputs, copy.outputs, strict=True)
            # Until the next values are known, this keeps the draft from dropping the node.
            draft.engine.wait_for(draft.graph.sink, copy)

    def _small_table(self, gather: Node, handle: Value) -> Value | None:
        dtype, shape = shapes.held_by(handle) or (None, None)
        if (
            gather.attr("batch_dims")
            or math.prod(n or math.inf for n in shape or [0]) > _SMALL_TABLE
        ):
            return None
        b = self._draft.engine.builder(gather)
        return b.raw(_READ, [handle], ops.encode(_READ, dtype=dtype), shape)
