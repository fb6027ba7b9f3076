"""What nodes do besides giving values: reading and writing variables, and waiting."""

import tensorflow as tf

from . import ops
from .ir import Node

# These pass a variable's handle on as it is.
FORWARDS_HANDLE = ("Identity", "Enter")
# The names that op definitions give to an input that is a variable or a lookup table.
_STATE_INPUTS = ("resource", "resources", "var", "ref", "variable", "table_handle")
_NEVER_WAIT = (
    *"_Arg _Retval Assert CheckNumerics HashTableV2".split(),
    *"VarHandleOp VariableShape Variable VariableV2".split(),
)


def is_write(node: Node) -> bool:
    """Whether the node takes a handle and gives nothing back, which only a write does."""
    takes_handle = any(value.dtype == tf.resource for value in node.inputs)
    is_stateful = (known := ops.definition(node.op)) and known.is_stateful
    return takes_handle and is_stateful and not node.outputs and node.op != "DisableCopyOnRead"


def may_wait(node: Node) -> bool:
    """Whether the node may block until something else has run, as a queue or a collective does."""
    if (known := ops.definition(node.op)) is None:
        return True
    if not known.is_stateful or node.op in _NEVER_WAIT:
        return False
    is_random = any(attr.name == "seed" for attr in known.attr) and not node.bodies
    return not is_random and not any(each.name in _STATE_INPUTS for each in known.input_arg[:1])
