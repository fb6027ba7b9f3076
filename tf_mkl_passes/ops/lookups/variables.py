"""Lets a lookup read a live table under its lock, in order with whatever writes that table."""

import functools
from collections.abc import Iterable

import tensorflow as tf

from ...graph import shapes
from ...graph.families import GATHERS, SCATTERS, SPARSE_SUMS
from ...graph.ir import Node, Value
from ...graph.walks import reach
from ...rewriting.editor import Editor
from ...rewriting.refusals import Decline
from .lowering import LOOKUP, READ_TABLES

_ORDERED = Decline("control-edge", "the gather must keep its place among ops that may write tables")
_READS = (
    *"ResourceGather ReadVariableOp VariableShape VarIsInitializedOp DisableCopyOnRead".split(),
    *"Identity Enter Switch LookupTableFindV2 LookupTableSizeV2".split(),
    *(LOOKUP, READ_TABLES),
)
# A table of this many numbers is too large to copy on each call, as a whole read does once another
# function has scattered into it.
_LARGE_TABLE = 64 << 20


class LiveTables:
    """A lookup takes the place of a `ResourceGather`, or of a whole read that only gathers use."""

    def __init__(self, editor: Editor) -> None:
        self._editor, self._graph = editor, editor.graph
        self._lookups: dict[Node, Node] = {}  # the first that replaces each read
        # Decided beforehand, since the readers of a table change as it is fused.
        self._whole_reads = {
            node for node in self._graph.nodes.values() if _can_gather_instead(node)
        }

    def read_behind(self, gather: Node, table: Value) -> Node | None:
        """The read of a variable that a lookup would do itself, if there is one."""
        if gather.op == "ResourceGather":
            return gather
        return table.node if table.node in self._whole_reads else None

    def problem(self, read: Node, root: Node) -> Decline | None:
        """Why the read cannot wait until `root` runs."""
        is_too_late = root in reach(
            [*self._writes_after(read), *read.control_readers], Node.readers
        )
        return _ORDERED if is_too_late or read.controls or read.fed else None

    def replace(self, reads: Iterable[Node], root: Node, lookup: Node) -> None:
        """What came after these reads now waits for the lookup too, unless it will anyway."""
        for read in [read for read in reads if read is not root]:
            self._lookups.setdefault(read, lookup)
            writes = self._writes_after(read)
            later = reach([root], Node.readers) if writes else {}
            for write in [write for write in writes if write not in later]:
                self._editor.wait_for(write, lookup)
            if read.control_readers:
                self._editor.wait_for(self._editor.split_off_controls(read), read, lookup)

    def is_spent(self, read: Node) -> bool:
        """Whether lookups have replaced it, and only control edges keep it in the graph."""
        return read in self._lookups and read in self._graph and not read.output.uses

    def finish(self) -> None:
        for read in [*filter(self.is_spent, self._lookups)]:
            self._editor.release_waiters(read)
            for node in self._editor.prune([read]):
                self._lookups[read].sources |= node.sources if not node.is_weight else {}

    @functools.cached_property
    def _writes(self) -> set[Node]:
        return {
            node
            for node in self._graph.nodes.values()
            if node.op not in _READS and any(value.dtype == tf.resource for value in node.inputs)
        }

    def _writes_after(self, read: Node) -> list[Node]:
        return (
            [node for node in reach([read], Node.readers) if node in self._writes]
            if self._writes
            else []
        )


def _can_gather_instead(read: Node) -> bool:
    """A gather puts a variable into TensorFlow's mode for sparse access, for good. Each whole read
    and each dense update then copies it, so a small table is only gathered from if it is in that
    mode anyway."""
    if read.op != "ReadVariableOp" or not _is_only_gathered(read):
        return False
    users = [node for node, _ in read.inputs[0].uses]
    if any(node.op in ("ResourceGather", *SCATTERS) for node in users):
        return True
    is_only_table = all(node.op == read.op and _is_only_gathered(node) for node in users)
    return is_only_table and (shapes.size(read.output) or 0) >= _LARGE_TABLE


def _is_only_gathered(read: Node) -> bool:
    return all(node.op in (*GATHERS, *SPARSE_SUMS) and not slot for node, slot in read.output.uses)
