"""The engine's edits that are not the replacement of a match: moving edges, and inlining."""

from collections.abc import Iterable, Sequence

import tensorflow as tf

from ..graph import ops, verifier
from ..graph.ir import Graph, Node, Value
from ..graph.walks import reach
from .builder import Builder

Use = tuple[Node, int]  # a reader and the slot of its input

_STAND_INS = ("NoOp", "Identity", "IdentityN")  # for no value, one, and several


class Editor:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def builder(self, beside: Node, scope: str = "") -> Builder:
        """Makes nodes that are named after this one, and placed on its device."""
        return Builder(self.graph, beside, scope)

    def reroute(self, uses: Iterable[Use], value: Value) -> None:
        """Makes these readers take `value`, which must have the type of what they read now."""
        for reader, slot in list(uses):
            old = reader.inputs[slot].dtype
            if value.node not in self.graph or (
                old and value.dtype and old.base_dtype != value.dtype.base_dtype
            ):
                raise verifier.BrokenGraph(f"{reader} cannot read {value}")
            reader.set_input(slot, value)

    def append_inputs(self, node: Node, values: Iterable[Value]) -> None:
        for value in values:
            node.add_input(value)

    def drop_result(self, index: int) -> None:
        sink, values = self.graph.sink, [*self.graph.sink.inputs]
        for slot, value in enumerate(values):
            del value.uses[sink, slot]
        sink.inputs.clear()
        dropped = values.pop(index)
        self.append_inputs(sink, values)
        self.graph.prune([dropped.node])

    def wait_for(self, node: Node, *earlier: Node) -> None:
        node.add_controls(earlier)

    def stop_waiting(self, node: Node, earlier: Node) -> None:
        node.drop_control(earlier)

    def release_waiters(self, node: Node) -> None:
        """Drops the control edges that start at the node."""
        for reader in list(node.control_readers):
            reader.drop_control(node)

    def move_controls(self, node: Node, earlier: Node) -> None:
        """Makes `earlier`, which the node reads, wait for the control inputs in its place."""
        earlier.add_controls(node.controls)
        for control in list(node.controls):
            node.drop_control(control)

    def prune(self, candidates: Iterable[Node]) -> list[Node]:
        return self.graph.prune(candidates)

    def remove_unread(self, nodes: Iterable[Node]) -> list[Node]:
        """Removes and returns those that nothing reads, even if they are inputs of the graph."""
        unread = [node for node in nodes if next(node.readers(), None) is None]
        for node in unread:
            self.graph.remove(node)
        return unread

    def hand_over_name(self, node: Node, successor: Node) -> None:
        """Callers that know `node` by name get `successor`, which comes after it."""
        if self.graph.is_pinned(node):
            name = node.name
            self.graph.rename(node, f"{name}/{node.op.lstrip('_')}")
            self.graph.rename(successor, name)

    def split_off_controls(self, node: Node) -> Node:
        """What waited for the node now waits for a new NoOp, which as yet waits for nothing."""
        done = self.builder(node).node("NoOp", [], {})
        if self.graph.sink in node.control_readers:
            self.hand_over_name(node, done)
        move_waiters(node, [done])
        return done

    def rename(self, node: Node, name: str) -> None:
        """A stand-in keeps the old name, if callers know it."""
        known_as, is_pinned = node.name, self.graph.is_pinned(node)
        self.graph.rename(node, name)
        if is_pinned:
            self._stand_in(known_as, node, node.outputs, [node])

    def substitute(self, old: Node, new: Node) -> None:
        """`new` takes over the name, the readers and the control edges of `old`."""
        for before, after in zip(old.outputs, new.outputs, strict=False):
            after.shape, after.sizes = before.shape, before.sizes
            self.reroute(before.uses, after)
        new.add_controls(control for control in old.controls if control is not new)
        move_waiters(old, [new])
        orphans = [producer for producer in old.producers() if producer is not new]
        self.graph.remove(old)
        self.graph.rename(new, old.name)
        self.graph.prune(orphans)

    def replace_read(self, read: Node, new: Node) -> None:
        """Puts a node that no write can affect in the place of a variable's read."""
        graph = self.graph
        new.add_controls(read.controls)
        self.reroute(read.output.uses, new.output)
        # Edges that only ordered the read against writes would keep a second copy of the weights.
        move_waiters(read, [new] if read.controls else [])
        if not any(reader is graph.sink for reader in new.readers()):
            graph.pinned.discard(read.name)
        graph.remove(read)
        graph.rename(new, read.name)

    def merge(self, node: Node, twin: Node) -> None:
        """Removes a node in favour of one that does the same, with the same inputs."""
        self._keep_name(node, twin.outputs, [twin])
        for old, new in zip(node.outputs, twin.outputs, strict=True):
            self.reroute(old.uses, new)
        move_waiters(node, [twin])
        twin.exactness |= node.exactness
        twin.in_training |= node.in_training
        twin.alters_gradient |= node.alters_gradient
        orphans = node.producers()
        self.graph.remove(node)
        self.graph.prune(orphans)

    def bypass(self, node: Node) -> None:
        """Removes a node that gives what it gets, and that no caller knows by name."""
        move_waiters(node, [node.inputs[0].node, *node.controls])
        for reader in node.data_readers():
            reader.add_controls(node.controls)
        self.reroute(node.output.uses, node.inputs[0])
        self.graph.remove(node)

    def pass_through(self, node: Node, result: Value, value: Value) -> Node:
        """Replaces a node whose one live result is always this value by an Identity.

        Whatever reads its other results must be removed too.
        """
        same = self._stand_in(f"{node.name}/taken", node, [value], ())
        same.add_controls(node.controls)
        self.reroute(result.uses, same.output)
        move_waiters(node, [same])
        self.graph.remove(node)
        return same

    def remove_all(self, nodes: Iterable[Node]) -> None:
        """Removes nodes that never run, and whose results only they read."""
        for node in nodes:
            self.release_waiters(node)
            self.graph.remove(node)

    def inline(self, call: Node, body: Graph, arguments: Sequence[Value] | None = None) -> None:
        """Puts a copy of a body without effects in the place of a call that is not fetched.

        Its arguments are all of the call's inputs, unless they are given.
        """
        graph, arguments = self.graph, call.inputs if arguments is None else arguments
        values = {n.output: value for n, value in zip(body.arguments, arguments, strict=True)}
        results = [value.before("Identity") for value in body.sink.inputs]
        needed = reach((value.node for value in results), Node.data_producers)
        done = graph.add(Node(call.name, "NoOp", {}, call.device))
        for node in [n for n in body.ordered() if n in needed and n not in body.arguments]:
            copy = graph.add(node.copy(f"{call.name}/{node.name}", node.device or call.device))
            self.append_inputs(copy, (values[value] for value in node.inputs))
            values |= zip(node.outputs, copy.outputs, strict=True)
            if any(value.node in body.arguments for value in node.inputs):
                copy.add_controls(call.controls)
            # Whatever waited for the call may write a variable that it read.
            done.add_controls([copy] * any(value.dtype == tf.resource for value in node.inputs))
        for old, new in zip(call.outputs, results, strict=True):
            self.reroute(old.uses, values[new])
        self.substitute(call, done)

    def unpack(self, holder: Node, steps: Graph) -> None:
        """Moves the nodes of `steps` into the place of the node that holds them."""
        graph = self.graph
        for argument, value in zip(steps.arguments, holder.inputs, strict=True):
            self.reroute(argument.output.uses, value)
        nodes = [node for node in steps.nodes.values() if node not in steps.arguments]
        # A step that callers know by name has left a stand-in, which it now replaces.
        stand_ins = {
            reader.name: reader
            for reader in holder.readers()
            if reader.op in _STAND_INS and {*reader.producers()} == {holder}
        }
        successors = {stand_ins[n.name]: n for n in nodes if n.name in stand_ins}
        for node in nodes:
            node.device = holder.device
            graph.add(node).add_controls(holder.controls)
        for old, new in zip(holder.outputs, steps.sink.inputs, strict=True):
            self.reroute(old.uses, new)
        for slot, value in enumerate(steps.sink.inputs):
            del value.uses[steps.sink, slot]
        for stand_in in [each for each in successors if holder in each.controls]:
            stand_in.drop_control(holder)
        lasts = [node for node in nodes if not {*node.readers()} & {*nodes} or node.is_root]
        self._keep_name(holder, steps.sink.inputs, lasts)
        move_waiters(holder, lasts)
        graph.remove(holder)
        for stand_in, node in successors.items():
            self.substitute(stand_in, node)

    def _keep_name(self, old: Node, values: Sequence[Value], earlier: Sequence[Node]) -> None:
        """Leaves a stand-in for a node that is about to be removed, if callers know it by name."""
        graph, name = self.graph, old.name
        is_run_by_name = graph.sink in old.control_readers
        if not graph.is_pinned(old) or (graph.is_function and not is_run_by_name):
            graph.pinned.discard(name)  # a function's results are found by their edges
            return
        graph.rename(old, f"{name}/replaced")
        stand_in = self._stand_in(name, old, [] if graph.is_function else values, earlier)
        for value, same in zip(values, stand_in.outputs, strict=False):
            self.reroute([use for use in value.uses if use[0] is graph.sink], same)
        if is_run_by_name:
            graph.sink.drop_control(old)
            graph.sink.add_controls([stand_in])

    def _stand_in(
        self, name: str, like: Node, values: Sequence[Value], earlier: Sequence[Node]
    ) -> Node:
        """Adds a node that gives these values again, or if there are none, waits for `earlier`."""
        types = [value.dtype for value in values]
        op = _STAND_INS[min(len(values), 2)]
        attrs = ops.encode(op, T=types if op == "IdentityN" else types[0]) if values else {}
        node = self.graph.add(Node(name, op, attrs, like.device))
        node.sources = {}
        self.append_inputs(node, values)
        node.add_controls(() if values else earlier)
        for value, same in zip(values, node.outputs, strict=True):
            same.shape = value.shape
        return node


def move_waiters(node: Node, successors: Sequence[Node]) -> None:
    for reader in list(node.control_readers):
        reader.drop_control(node)
        reader.add_controls(each for each in successors if each is not reader)
