"""A `GraphDef` as a whole: its top-level graph and the functions of its library."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from . import ops, protos
from .ir import Graph, Node


class Module:
    def __init__(
        self,
        graph_def: Any,
        fetches: Sequence[str],
        feeds: Iterable[str] = (),
        *,
        has_bodies: bool = True,
    ) -> None:
        """`graph_def` is never changed. Without `has_bodies`, its functions are left closed."""
        self._source, self._fetches, self._feeds = graph_def, fetches, [*feeds]
        self.definitions = {f.signature.name: f for f in graph_def.library.function if has_bodies}
        self._retired: set[str] = set()
        self.main = protos.read_graph(graph_def.node, fetches, self._feeds)
        self.functions = {name: protos.read_function(f) for name, f in self.definitions.items()}
        self.link_bodies()
        self.changed: set[Graph] = set()
        self.new_names: dict[str, str] = {}

    def reset(self) -> None:
        """Undoes every change."""
        self.__init__(self._source, self._fetches, self._feeds)  # type: ignore[misc]

    def graphs(self) -> list[Graph]:
        names = sorted(self.functions.keys() - self._retired)
        return [self.main, *(self.functions[name] for name in names)]

    def retire(self, function: Graph) -> None:
        """Restores a function that no graph calls any more, since a saved object still may."""
        if function.is_rebuilt:
            return self.remove_function(function.name)
        self.restore(function)
        self._retired.add(function.name)

    def link_bodies(self) -> None:
        """Points each node that names functions at their present graphs."""
        for graph in self.graphs() if self.functions else ():
            for node in graph.nodes.values():
                named = {key: v.func.name for key, v in node.attrs.items() if v.HasField("func")}
                node.bodies = {
                    k: self.functions[f] for k, f in named.items() if f in self.functions
                }
                if "body" in node.bodies:
                    node.bodies["body"].is_loop_body = True

    def add_function(self, definition: Any) -> None:
        self.definitions[definition.signature.name] = definition
        self.functions[definition.signature.name] = protos.read_function(definition)

    def add_graph(self, prefix: str, graph: Graph) -> None:
        """Makes a function of a new graph, and gives it a name that no other has."""
        names = (f"{prefix}_{i}" for i in itertools.count())
        graph.name = next(name for name in names if name not in self.functions)
        self.definitions[graph.name] = protos.signature_of(graph)
        self.functions[graph.name] = graph
        self.changed.add(graph)

    def remove_function(self, name: str) -> None:
        del self.definitions[name], self.functions[name]

    def restore(self, graph: Graph) -> Graph:
        """Undoes every change to one graph, and returns the graph that takes its place."""
        if graph is self.main:
            self.main = protos.read_graph(self._source.node, self._fetches, self._feeds)
        else:
            self.functions[graph.name] = protos.read_function(self.definitions[graph.name])
        return self.functions.get(graph.name, self.main)

    def callees(self, node: Node) -> Iterator[str]:
        names = [node.op, *(function.name for function in ops.called_functions(node.attrs))]
        return (name for name in names if name in self.functions)

    def reachable(self, roots: Iterable[str]) -> list[str]:
        """Returns these functions and all that they call, callees first."""
        order: dict[str, None] = {}
        entered: set[str] = set()
        stack = [(name, False) for name in roots if name in self.functions]
        while stack:
            name, expanded = stack.pop()
            if expanded:
                order[name] = None
            elif name not in entered:
                entered.add(name)
                stack.append((name, True))
                nodes = self.functions[name].nodes.values()
                stack += [(callee, False) for node in nodes for callee in self.callees(node)]
        return list(order)

    def to_graph_def(self, *, rename_functions: bool) -> Any:
        """Unchanged graphs are copied as they came.

        A changed function needs a new name wherever the original may be loaded too: TensorFlow
        would silently run whichever body it saw first.
        """
        result = tf.compat.v1.GraphDef()
        for field, content in self._source.ListFields():
            if field.name in ("versions", "debug_info"):
                getattr(result, field.name).CopyFrom(content)
        for field, content in self._source.library.ListFields():
            if field.name != "function":
                getattr(result.library, field.name).extend(content)

        self.new_names = {}
        slots = {name: result.library.function.add() for name in self.definitions}
        for name in self.reachable(sorted(self.functions)):
            function, graph = slots[name], self.functions[name]
            if graph in self.changed:
                protos.write_function(graph, self.definitions[name], function)
            else:
                function.CopyFrom(self.definitions[name])
            if (
                self._redirect_calls(function.node_def) or graph in self.changed
            ) and rename_functions:
                digest = hashlib.sha256(function.SerializeToString(deterministic=True)).hexdigest()
                function.signature.name = self.new_names[name] = f"{name}_mkl_{digest[:12]}"
        if self.main in self.changed:
            protos.write_graph(self.main, result.node)
        else:
            result.node.extend(self._source.node)
        self._redirect_calls(result.node)
        return result

    def _redirect_calls(self, node_defs: Iterable[Any]) -> bool:
        """Points calls at the renamed functions, and returns whether there were any."""
        has_changed = False
        for node in node_defs if self.new_names else ():
            functions = [*ops.called_functions(node.attr)]
            has_changed |= not self.new_names.keys().isdisjoint(
                [node.op, *(f.name for f in functions)]
            )
            node.op = self.new_names.get(node.op, node.op)
            for function in functions:
                function.name = self.new_names.get(function.name, function.name)
        return has_changed
