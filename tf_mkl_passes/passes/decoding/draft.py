"""A loop while it is being rebuilt: one graph for its condition and its body, and its variables."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

import tensorflow as tf

from ...graph import ops, protos, shapes, sizes, symbols
from ...graph.ir import Graph, Node, Shape, Value
from ...graph.module import Module
from ...graph.symbols import Number
from ...graph.walks import reach
from ...rewriting.builder import Builder
from ...rewriting.editor import Editor
from ...rewriting.engine import Build, Engine
from ...rewriting.refusals import require


@dataclasses.dataclass(eq=False)
class Slot:
    """One of the loop's variables."""

    first: Value  # before the loop
    argument: Value  # as an iteration starts
    # How to get its last value, once the loop has been built.
    last: Build | None = None


class Draft:
    """The graph's first result is the condition. The others are the slots' next values."""

    def __init__(self, outside: Builder) -> None:
        self.outside, self.graph = outside, Graph("draft")
        self.engine = Engine(self.graph)
        self.slots: list[Slot] = []
        self._symbols: dict[Number, Number] = {}  # for the unknown sizes before the loop
        self.engine.append_inputs(self.graph.sink, [self.builder().constant(False)])

    def builder(self) -> Builder:
        return self.engine.builder(Node("loop", "NoOp", {}))

    def add(self, first: Value, held: tuple[tf.DType, Shape | None] | None = None) -> Slot:
        """The new variable keeps its value, until it is given a next one.

        For a handle, `held` is the type and the shape of what it stands for.
        """
        assert first.dtype
        attrs = ops.encode("Placeholder", dtype=first.dtype.base_dtype)
        if held:
            attrs["_handle_dtypes"] = ops.AttrValue(list={"type": [held[0].as_datatype_enum]})
            attrs["_handle_shapes"] = protos.shapes_attr([held[1]])
        node = self.graph.add(Node("argument", "Placeholder", attrs))
        node.fed = True
        if first.shape is not None:
            known = sizes.of(first)
            self._symbols |= {n: symbols.fresh() for n in known if n not in self._symbols}
            sizes.assign(
                node.output, [n if isinstance(n, int) else self._symbols[n] for n in known]
            )
        self.slots.append(slot := Slot(first, node.output))
        self.engine.append_inputs(self.graph.sink, [node.output])
        return slot

    def next_of(self, slot: Slot) -> Value:
        return self.graph.sink.inputs[1 + self.slots.index(slot)]

    def set_next(self, slot: Slot | None, value: Value) -> None:
        """Without a slot, this sets the condition."""
        index = 1 + self.slots.index(slot) if slot else 0
        old = self.graph.sink.inputs[index]
        self.engine.reroute([(self.graph.sink, index)], value)
        self.engine.prune([old.node])

    def retire(self, slot: Slot, last: Build) -> None:
        """Drops a variable that others have replaced, and that nothing reads any more."""
        self.engine.drop_result(1 + self.slots.index(slot))
        self.slots.remove(slot)
        self.graph.remove(slot.argument.node)
        slot.last = last

    def infer_shapes(self) -> None:
        """Starts from the shapes before the loop, and forgets each size that may change in it.

        What is left holds by induction.
        """
        is_settled = False
        while not is_settled:
            for node in self.graph.nodes.values():
                for value in () if node.fed else node.outputs:
                    value.shape, value.sizes, value.contents = None, (), None
            require(not (problem := shapes.infer(self.graph, afresh=True)), problem or "")
            is_settled = all([*map(self._keeps_its_shape, self.slots)])  # each slot is visited

    def _keeps_its_shape(self, slot: Slot) -> bool:
        before, after = slot.argument, self.next_of(slot)
        if before.shape is None or sizes.same(before, after):
            return True
        if before.rank != after.rank:
            before.shape = None
            return False
        pairs = [*zip(sizes.of(before), sizes.of(after), strict=True)]
        assumed = {*self._symbols.values()}
        stale = [a != b and (isinstance(a, int) or a in assumed) for a, b in pairs]
        kept = zip(sizes.of(before), stale, strict=True)
        sizes.assign(before, [symbols.fresh() if is_stale else n for n, is_stale in kept])
        return not any(stale)

    def finish(self, b: Builder, module: Module) -> Node:
        """Builds the While node, and adds its two functions to the module."""
        sink, types = self.graph.sink, [slot.argument.dtype for slot in self.slots]
        parts = {
            "cond": self._function(sink.inputs[:1], ()),
            "body": self._function(sink.inputs[1:], sink.controls),
        }
        attrs = ops.encode("While", T=types)
        attrs["output_shapes"] = protos.shapes_attr(slot.argument.shape for slot in self.slots)
        attrs["_lower_using_switch_merge"] = ops.AttrValue(b=True)
        for key, graph in parts.items():
            module.add_graph(f"mkl_loop_{key}", graph)
            attrs[key] = ops.AttrValue(func={"name": graph.name})
        node = b.node("While", [slot.first for slot in self.slots], attrs)
        node.bodies, parts["body"].is_loop_body = parts, True
        for slot, value in zip(self.slots, node.outputs, strict=True):
            value.shape = slot.argument.shape
            slot.last = lambda b, value=value: value
        return node

    def _function(self, results: Sequence[Value], checks: Iterable[Node]) -> Graph:
        graph, values = Graph("function"), dict[Value, Value]()
        graph.is_rebuilt = True
        for index, slot in enumerate(self.slots):
            node = graph.add(slot.argument.node.copy(f"argument_{index}", ""))
            node.fed, node.output.sizes = True, slot.argument.sizes
            graph.arguments.append(node)
            values[slot.argument] = node.output
        editor = Editor(graph)
        needed = reach([*(value.node for value in results), *checks], Node.data_producers)
        for node in [node for node in self.graph.ordered() if node in needed and not node.fed]:
            copy = graph.add(node.copy(node.name, ""))
            copy.proto, copy.sources, copy.rule = node.proto, node.sources, node.rule
            editor.append_inputs(copy, (values[value] for value in node.inputs))
            values |= zip(node.outputs, copy.outputs, strict=True)
            if node in checks:
                editor.wait_for(graph.sink, copy)
                graph.pinned.add(copy.name)
        editor.append_inputs(graph.sink, (values[value] for value in results))
        return graph
