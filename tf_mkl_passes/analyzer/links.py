"""Reads nodes and their links from raw protos, which need not be importable."""

import dataclasses
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from ..base.errors import Error
from ..graph import ops
from ..graph.protos import split_name

CONTROL = -1
Link = tuple[int, int, int]  # the reader's port, the producer's port, the producer

_STORAGE = ("Const", "ReadVariableOp", "VarHandleOp", "VariableV2", "Variable", "NoOp")
_IDENTITIES = ("Identity", "IdentityN", "StopGradient")


@dataclasses.dataclass
class LinkGraph:
    """Nodes are numbered. One in a function is named "<node>@<function>"."""

    names: list[str] = dataclasses.field(default_factory=list)
    ops: list[str] = dataclasses.field(default_factory=list)
    links: list[list[Link]] = dataclasses.field(default_factory=list)  # inbound
    all_or_none: set[int] = dataclasses.field(default_factory=set)
    left_out: set[int] = dataclasses.field(default_factory=set)

    def groups(self, node: int) -> Iterator[frozenset[int]]:
        """The sets of producers that a subgraph with `node` must hold all or none of."""
        by_port = defaultdict(set)
        for port, _, producer in self.links[node]:
            by_port[min(port, 0) if node in self.all_or_none else port].add(producer)
        return (frozenset(group) for group in by_port.values() if len(group) > 1)

    def leave_out(self, unwanted: Callable[[str], bool]) -> None:
        """Removes the nodes of these ops, with their links."""
        self.left_out |= {node for node, op in enumerate(self.ops) if unwanted(op)}
        for node, links in enumerate(self.links):
            links[:] = [link for link in links if self.left_out.isdisjoint((node, link[2]))]

    def keep_only_compute(self) -> None:
        """Links pass through identities; constants and variables go."""
        for links in self.links:
            for i, (own_port, port, producer) in enumerate(links):
                seen = set()
                while (
                    port != CONTROL and self.ops[producer] in _IDENTITIES and producer not in seen
                ):
                    seen.add(producer)
                    inner = [link for link in self.links[producer] if link[0] == port]
                    _, port, producer = inner[0] if inner else (0, port, producer)
                links[i] = own_port, port, producer
        self.leave_out(lambda op: op in (*_STORAGE, *_IDENTITIES, *ops.PLACEHOLDERS))


def read(graph_defs: Iterable[Any]) -> LinkGraph:
    graph, unknown = LinkGraph(), set[str]()
    for graph_def in graph_defs:
        known = {function.signature.name for function in graph_def.library.function}
        _add(graph, graph_def.node, "")
        for function in graph_def.library.function:
            names = (argument.name for argument in function.signature.input_arg)
            arguments = [tf.compat.v1.NodeDef(name=name, op="Placeholder") for name in names]
            _add(graph, [*arguments, *function.node_def], f"@{function.signature.name}")
        unknown |= {op for op in set(graph.ops) - known if ops.definition(op) is None}
    if unknown:
        warnings.warn(
            f"treating unknown ops as ordinary: {', '.join(sorted(unknown))}", stacklevel=2
        )
    return graph


def _traits(node: Any) -> tuple[bool, bool, int | None]:
    """Whether the op is commutative, whether it is all-or-none, and the most inputs it takes."""
    known = ops.definition(node.op)
    if known is None:
        return False, False, None
    has_list = any(a.number_attr or a.type_list_attr for a in known.input_arg)
    dtype = node.attr["T"].type if "T" in node.attr else 0
    commutes = known.is_commutative
    if node.op == "Add":
        commutes = dtype not in (0, tf.string.as_datatype_enum)
    commutes = commutes and not (has_list and len(known.input_arg) > 1)
    return (
        commutes,
        has_list and not commutes,
        None if commutes or has_list else len(known.input_arg),
    )


def _add(graph: LinkGraph, nodes: Iterable[Any], suffix: str) -> None:
    by_name: dict[str, tuple[int, Any]] = {}
    for node in nodes:
        if node.name in by_name:
            raise Error(f"two nodes are named {node.name + suffix!r}")
        by_name[node.name] = len(graph.names), node
        graph.names.append(node.name + suffix)
        graph.ops.append(node.op)
    for number, node in by_name.values():
        commutes, all_or_none, most = _traits(node)
        links: list[Link] = []
        position = 0
        for text in node.input:
            name, port = split_name(text)
            name, _, argument = name.partition(":") if suffix else (name, "", "")
            if name not in by_name:
                raise Error(
                    f"node {graph.names[number]!r} reads {text!r}, which is not in the graph"
                )
            producer, source = by_name[name]
            if argument:  # a function body counts within each of the op's output arguments
                ports = [each for _, each in ops.outputs(source.op, source.attr, name)]
                port = ports.index(f"{argument}:{port}") if f"{argument}:{port}" in ports else port
            links.append(
                (CONTROL if port == CONTROL else 0 if commutes else position, port, producer)
            )
            position += port != CONTROL
        if most is not None and position > most:
            raise Error(
                f"node {graph.names[number]!r} has {position} inputs; {node.op} takes {most}"
            )
        graph.links.append(links)
        graph.all_or_none.update([number] if all_or_none else [])
