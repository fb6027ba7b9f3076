"""Nodes and values with use lists. Protobuf appears only in attributes."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from ..base.errors import Error
from . import ops
from .symbols import Number

Shape = tuple[int | None, ...]
# The output of one of these goes back to the start of a TensorFlow 1 loop.
BACK_EDGES = ("NextIteration", "RefNextIteration")


class Exactness(enum.Flag):
    """What of a result must be exactly stock TensorFlow's, for the sake of some reader."""

    FAR_ZEROS = enum.auto()  # its zeros, for a reader that is beyond the next product
    ZEROS = enum.auto()
    VALUES = enum.auto()  # whatever stock TensorFlow computes without error, such as a count
    BITS = enum.auto()  # even stock's rounding errors, so the node has to stay stock


class Value:
    """One output of a node."""

    __slots__ = ("contents", "dtype", "index", "node", "port", "shape", "sizes", "uses")

    def __init__(self, node: Node, index: int, dtype: tf.DType | None, port: str) -> None:
        self.node = node
        self.index = index
        self.dtype = dtype  # None for an op that this process does not know
        self.port = port  # what a function body calls this output, such as "z:0"
        self.shape: Shape | None = None
        self.sizes: tuple[Number, ...] = ()  # read these two through graph/sizes.py
        self.contents: np.ndarray | None = None
        self.uses: dict[tuple[Node, int], None] = {}

    @property
    def name(self) -> str:
        return f"{self.node.name}:{self.index}" if self.index else self.node.name

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def channels(self) -> int | None:
        return self.shape[-1] if self.shape else None

    @property
    def is_static(self) -> bool:
        return self.shape is not None and None not in self.shape

    @property
    def is_constant(self) -> bool:
        return self.node.op == "Const" and not self.node.fed

    @property
    def constant(self) -> np.ndarray | None:
        return self.node.array if self.is_constant else None

    @property
    def only_reader(self) -> Node | None:
        return next(iter(self.uses))[0] if len(self.uses) == 1 else None

    def producer(self, *op_names: str) -> Node | None:
        """The producing node, if it is one of these ops and a rule may read past it."""
        node = self.node
        is_needed = node.fed or node.controls or node.checks_sizes
        return node if node.op in op_names and not is_needed else None

    def before(self, *op_names: str) -> Value:
        """Follows first inputs back through any run of these ops."""
        value = self
        while value.node.op in op_names and not value.node.fed:
            value = value.node.inputs[0]
        return value

    def __repr__(self) -> str:
        return f"<{self.node.op} {self.name} {self.shape}>"


class Node:
    def __init__(self, name: str, op: str, attrs: dict[str, Any], device: str = "") -> None:
        self.name = name
        self.op = op
        self.attrs = attrs  # AttrValue messages, shared with the input and never changed in place
        self.device = device
        self.inputs: list[Value] = []
        self.outputs = [Value(self, i, *o) for i, o in enumerate(ops.outputs(op, attrs, name))]
        self.controls: dict[Node, None] = {}
        self.control_readers: dict[Node, None] = {}
        self.proto: Any = None  # the NodeDef it was read from
        self.fed = False  # callers may replace its value
        self.is_weight = False  # computed from constants and variables alone
        self.is_memoized = False  # computed from weights and sizes alone, and about to be kept
        # It may refuse its input at run time, until graph/sizes.py proves that it cannot.
        self.checks_sizes = op in ("Reshape", "Squeeze")
        # It changes gradients, as StopGradient does, or an op that did was dropped before it.
        self.alters_gradient = False
        self.exactness = Exactness(0)
        self.in_training = False  # a gradient flows through it, or it is part of one
        self.generates = False  # it is a layer of a language model
        self.rule = ""  # the rule that made it
        self.users_rules: tuple[str, ...] = ()  # those that made it, or what it stands for
        self.bodies: dict[str, Graph] = {}  # the function that each attribute names
        self.sources: dict[str, None] = {name: None}  # the original nodes it stands for
        self._array: np.ndarray | None = None

    @classmethod
    def constant(cls, name: str, array: np.ndarray, device: str = "") -> Node:
        node = cls(name, "Const", ops.encode("Const", dtype=tf.as_dtype(array.dtype)), device)
        node._array = array
        node.output.shape = array.shape
        node.is_weight = True
        return node

    def copy(self, name: str, device: str) -> Node:
        """Returns a copy of the node that has no edges."""
        node = Node(name, self.op, {k: v for k, v in self.attrs.items() if k != "_class"}, device)
        node.bodies, node._array = self.bodies, self._array
        for old, new in zip(self.outputs, node.outputs, strict=True):
            new.shape = old.shape
        return node

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def is_root(self) -> bool:
        """Whether the node must stay even if nothing reads it."""
        return self.fed or ops.has_effects(self.op)

    @property
    def array(self) -> np.ndarray:
        """A Const's value."""
        if self._array is None:
            try:
                self._array = np.asarray(tf.make_ndarray(self.attrs["value"].tensor))
            except (KeyError, ValueError, TypeError) as error:
                raise Error(f"constant {self.name!r} has no valid value: {error}") from None
        return self._array

    def attr(self, name: str, default: Any = None) -> Any:
        """An attribute as a Python value; if it is not set, the op's default or `default`."""
        value = self.attrs[name] if name in self.attrs else ops.defaults(self.op).get(name)
        return default if value is None else ops.decode(value)

    def succeed(self, nodes: Iterable[Node], rule: str, is_users: bool) -> None:
        """Records that the rule made this node in the place of those."""
        self.rule = rule
        for node in nodes:
            self.exactness |= node.exactness
            self.alters_gradient |= node.alters_gradient
            self.in_training |= node.in_training
            self.generates |= node.generates
            self.users_rules += node.users_rules
        self.users_rules = (*dict.fromkeys([*self.users_rules, *[rule] * is_users]),)

    def add_input(self, value: Value) -> None:
        value.uses[self, len(self.inputs)] = None
        self.inputs.append(value)

    def set_input(self, slot: int, value: Value) -> None:
        del self.inputs[slot].uses[self, slot]
        self.inputs[slot] = value
        value.uses[self, slot] = None

    def add_controls(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self.controls[node] = None
            node.control_readers[self] = None

    def drop_control(self, node: Node) -> None:
        del self.controls[node], node.control_readers[self]

    def producers(self) -> list[Node]:
        return [*(value.node for value in self.inputs), *self.controls]

    def data_producers(self) -> list[Node]:
        return [value.node for value in self.inputs]

    def data_readers(self) -> list[Node]:
        return [reader for value in self.outputs for reader, _ in value.uses]

    def readers(self) -> Iterator[Node]:
        for value in self.outputs:
            yield from (reader for reader, _ in value.uses)
        yield from self.control_readers

    def __repr__(self) -> str:
        return f"<{self.op} {self.name}>"


class Overwritten(NamedTuple):
    """Says that a loop writes the rows of a cache before it reads them, from some row on.

    That row is the first value of the loop's variable number `counter`, plus the offset.
    """

    axis: int
    counter: int
    offset: int


class Graph:
    """A top-level graph or a function's body.

    What callers fetch is the inputs of `sink`, and the nodes they run by name are its controls.
    """

    def __init__(self, name: str = "") -> None:
        self.name = name
        self.nodes: dict[str, Node] = {}
        self.sink = Node("<outputs>", "NoOp", {})
        self.pinned: set[str] = set()  # the names of those nodes
        self.arguments: list[Node] = []  # of a function
        self.is_function = bool(name)  # its callers find results by edges, and not by name
        self.is_loop_body = False
        self.is_rebuilt = False  # the passes made it for one loop, which is to become one program
        self.overwritten: dict[int, Overwritten] = {}  # in a loop's body, by the variable's number
        self.is_fetched_by_name = False  # a session may run any part of it, as of a stored graph
        self.may_span_devices = False  # its variables may lie on devices that no node names
        # For Engine.attempt: the nodes added since it reset these, and whether another one went.
        self.added: dict[Node, None] = {}
        self.lost_nodes = False
        self._suffixes: dict[str, int] = {}

    def __contains__(self, node: Node) -> bool:
        return self.nodes.get(node.name) is node

    def add(self, node: Node) -> Node:
        """Adds a node, with a suffix on its name if that is taken."""
        base = node.name
        while node.name in self.nodes:
            self._suffixes[base] = self._suffixes.get(base, 0) + 1
            node.name = f"{base}_{self._suffixes[base]}"
        self.nodes[node.name] = node
        self.added[node] = None
        return node

    def rename(self, node: Node, name: str) -> None:
        del self.nodes[node.name]
        self.lost_nodes = True
        node.name = name
        self.add(node)

    def remove(self, node: Node) -> None:
        for slot, value in enumerate(node.inputs):
            del value.uses[node, slot]
        for control in list(node.controls):
            node.drop_control(control)
        del self.nodes[node.name]
        self.lost_nodes |= node not in self.added
        self.added.pop(node, None)

    def is_pinned(self, node: Node) -> bool:
        """Whether callers know this node by name."""
        return node.name in self.pinned

    def prune(self, candidates: Iterable[Node]) -> list[Node]:
        """Removes those candidates that nothing needs, and then what only they needed."""
        stack, removed = list(candidates), []
        while stack:
            node = stack.pop()
            if node in self and next(node.readers(), None) is None and not node.is_root:
                stack += node.producers()
                self.remove(node)
                removed.append(node)
        return removed

    def ordered(self) -> list[Node]:
        """Producers before readers, and otherwise as added. A loop's back edge is left out."""
        order: list[Node] = []
        finished: dict[Node, bool] = {}
        for root in self.nodes.values():
            stack = [(root, False)]
            while stack:
                node, expanded = stack.pop()
                if expanded:
                    finished[node] = True
                    order.append(node)
                elif node not in finished:
                    finished[node] = False
                    stack.append((node, True))
                    stack += [
                        (p, False) for p in reversed(node.producers()) if p.op not in BACK_EDGES
                    ]
                elif not finished[node]:
                    raise Error(f"the graph has a cycle through node {node.name!r}")
        return order
