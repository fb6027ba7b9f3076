"""Makes one pass of an optimizer's step on a variable and its slots, whichever optimizer it is.

A *group* is some writes to variables of one shape, with the reads and the element-wise ops that
only they need. Its kernel runs those in an order that TensorFlow allows, a block at a time.
"""

import functools
from collections.abc import Collection, Hashable, Iterator, Sequence

import tensorflow as tf

from ...graph import sizes
from ...graph.families import ACTIVATION_GRADIENTS
from ...graph.ir import Exactness, Node, Shape, Value
from ...graph.walks import reach
from ...kernels.loader import op_library
from ...rewriting.builder import Builder
from ...rewriting.engine import Replacement
from ...targets.gates import reason_to_stay_stock
from ..elementwise.steps import CURVES, STEPS, Step
from ..family import Run
from . import lowering

_READ, _ASSIGN = "ReadVariableOp", "AssignVariableOp"
_COPY = "None"  # the activation that changes nothing
WRITES = {"AssignAddVariableOp": "AddV2", "AssignSubVariableOp": "Sub", _ASSIGN: _COPY}
_SWITCHES = ("Switch", "RefSwitch", "_SwitchN")
# These refuse operands of different shapes, which the kernel would broadcast.
_STRICT = ("AddN", "BiasAdd", *ACTIVATION_GRADIENTS)
_MOST_NODES = 128


def may_fuse_write(run: Run, write: Node) -> bool:
    is_wanted = write.in_training and run.gates.allows(write) and op_library().reaches_variables
    return is_wanted and not reason_to_stay_stock(write)


def _variable_shape(write: Node) -> Shape | None:
    """The shape, if it is static. An assignment can change one that is not."""
    reads = (node.output for node, _ in write.inputs[0].uses if node.op == _READ)
    known = reads if write.op == _ASSIGN else (*reads, write.inputs[1])
    return next((value.shape for value in known if value.is_static), None)


def _is_candidate(run: Run, write: Node) -> bool:
    if write.op not in WRITES or write.attr("dtype") != tf.float32:
        return False
    shape = _variable_shape(write)
    keeps_shape = write.op != _ASSIGN or (shape is not None and write.inputs[1].shape == shape)
    return keeps_shape and shape != () and may_fuse_write(run, write)


class _Grouper:
    def __init__(self, run: Run) -> None:
        self._run = run
        nodes = run.graph.ordered()
        self._position = {node: i for i, node in enumerate(nodes)}
        ends = ("Merge", "Exit")
        switches = (node for node in nodes if node.op in _SWITCHES)
        self._conditional = reach(switches, lambda n: (r for r in n.readers() if r.op not in ends))

    def _is_step(self, node: Node, shape: Hashable) -> bool:
        """A scalar, such as the learning rate, is an input of the kernel."""
        if node.op not in STEPS or node.attr("T") != tf.float32 or node.output.rank == 0:
            return False
        if node.op in _STRICT and not all(sizes.same(node.output, v) for v in node.inputs):
            return False
        if node.op in CURVES and Exactness.VALUES in node.exactness:
            return False
        is_smaller = (
            isinstance(shape, tuple) and node.output.is_static and node.output.shape != shape
        )
        return not is_smaller and self._run.gates.allows(node) and not reason_to_stay_stock(node)

    def groups(self, writes: Collection[Node]) -> Iterator[list[Node]]:
        """Yields the nodes of each group, in order of execution."""
        # A write whose shape is not known shares nothing with another.
        shapes: dict[Node, Hashable] = {w: _variable_shape(w) or w for w in writes}
        written = {(write.inputs[0], shapes[write]) for write in writes}
        earlier = reach(
            writes, lambda n: (p for p in n.data_producers() if p.op in (*STEPS, _READ))
        )
        for node in sorted(earlier.keys() - writes, key=self._position.__getitem__, reverse=True):
            if node.fed:
                continue
            wanted = {shapes.get(reader) for reader in node.data_readers()}
            if len(wanted) != 1 or (shape := wanted.pop()) is None:
                continue
            is_own_read = node.op == _READ and (node.inputs[0], shape) in written
            if is_own_read or self._is_step(node, shape):
                shapes[node] = shape

        def neighbours(node: Node) -> Iterator[Node]:
            near = [*node.data_producers(), *node.data_readers()]
            if node.op in (_READ, *WRITES):
                near += [user for user, _ in node.inputs[0].uses]
            return (other for other in near if shapes.get(other) == shapes[node])

        left = dict.fromkeys(writes)
        while left:
            group = reach([next(iter(left))], neighbours)
            left = {write: None for write in left if write not in group}
            yield sorted(group, key=self._position.__getitem__)

    def _run_together(self, writes: Sequence[Node], group: Sequence[Node]) -> bool:
        """Whether each of the writes is sure to run if another does, and on one device."""
        graph = self._run.graph
        if graph.is_fetched_by_name or graph.may_span_devices:
            return False
        handles = [write.inputs[0].before("Identity") for write in writes]
        branches = {
            (h.node.inputs[1], h.index) if h.node.op in _SWITCHES else None for h in handles
        }
        return len(branches) == 1 and (
            None not in branches or self._conditional.keys().isdisjoint(group)
        )

    def fuse(self, group: Sequence[Node]) -> bool:
        writes = [node for node in group if node.op in WRITES]
        if len(group) > _MOST_NODES or (len(writes) > 1 and not self._run_together(writes, group)):
            return False
        if not any(node.op in STEPS for node in group) or _initialises(group):
            return False
        inside = {*group}
        read = (v for node in group for v in node.inputs if v.node not in inside)
        terms = {v: _parts(v, inside) for v in read if v.dtype != tf.resource}
        sums = [value.node for value, parts in terms.items() if parts != [value]]
        # A NoOp may order two of the writes.
        waiting = reach(group, lambda n: (r for r in n.control_readers if r.op == "NoOp"))
        awaited = reach(group, lambda n: (c for c in n.controls if c.op == "NoOp"))
        between = [node for node in waiting if node in awaited and node not in inside]
        build = functools.partial(_build, _depth_first(group), terms)
        return bool(self._run.engine.replace("update", [*sums, *between, *group], build))


def _initialises(group: Sequence[Node]) -> bool:
    """Whether an assignment may be the one that gives a variable its first value."""
    first_uses = {n.inputs[0]: n.op for n in reversed(group) if n.op in (_READ, *WRITES)}
    return _ASSIGN in first_uses.values()


def _parts(value: Value, group: Collection[Node]) -> list[Value]:
    """The inputs of the segment sum that makes a sparse gradient dense, or else the value."""
    node = value.producer("UnsortedSegmentSum")
    is_inner = node and all(reader in group for reader in node.readers())
    is_free = node and not reason_to_stay_stock(node)
    return node.inputs if node and is_inner and is_free and value.rank == 2 else [value]


def _depth_first(group: Sequence[Node]) -> list[Node]:
    """Reads and writes keep their order. Each other op comes just before the one that needs it,
    so that its result can stay in registers."""
    order: dict[Node, None] = {}

    def visit(node: Node) -> None:
        for earlier in node.data_producers():
            if earlier in group and earlier not in order:
                visit(earlier)
        order[node] = None

    for node in group:
        if node.op not in STEPS:
            visit(node)
    return [*order]


def _build(group: Sequence[Node], terms: dict[Value, list[Value]], b: Builder) -> Replacement:
    steps, targets = list[Step](), dict[Step, Value]()
    names: dict[Value, Hashable] = {value: value for value in terms}

    def step(op: str, *operands: Hashable) -> Step:
        steps.append(Step(op, operands))
        return steps[-1]

    for place, node in enumerate(group):
        if node.op == _READ:
            handle = node.inputs[0]
            last_use = max(map(group.index, node.data_readers()))
            is_overwritten = any(
                other.op in WRITES and other.inputs[0] is handle for other in group[place:last_use]
            )
            names[node.output] = step(_COPY, handle) if is_overwritten else handle
        elif node.op in WRITES:
            handle, change = node.inputs[0], names[node.inputs[1]]
            operands = (change,) if node.op == _ASSIGN else (handle, change)
            targets[step(WRITES[node.op], *operands)] = handle
        else:
            result, *others = (names[value] for value in node.inputs)
            for other in others or [result] * (node.op != "AddN"):
                result = step(STEPS[node.op], result, other)
            names[node.output] = result
    handles = [*dict.fromkeys(targets.values())]
    return Replacement(lowering.updates(b, handles, terms, steps, targets))


def fuse(run: Run) -> None:
    """Writes that cannot share a kernel may still get one each."""
    if not (writes := [node for node in run.graph.nodes.values() if _is_candidate(run, node)]):
        return
    grouper = _Grouper(run)
    for group in [*grouper.groups(writes)]:
        own = [node for node in group if node.op in WRITES]
        if not grouper.fuse(group) and len(own) > 1:
            for write in own:
                grouper.fuse(next(grouper.groups([write])))
