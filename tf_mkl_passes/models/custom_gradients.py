"""Keeps a SavedModel loadable whose custom gradients capture tensors that a rewrite removed."""

from typing import Any

from ..graph.protos import split_name


def _first_outputs(function: Any) -> set[tuple[str, int]]:
    names = [each.name for each in (*function.signature.input_arg, *function.node_def)]
    return {(name, 0) for name in names}


def drop_broken(old: Any, new: Any) -> None:
    """Takes such gradients out of the MetaGraphDef `new`. Asking for one raises LookupError.

    The loader looks up each tensor that a gradient captures, even if nobody differentiates.
    """
    objects, library = new.object_graph_def, new.graph_def.library
    before = {function.signature.name: function for function in old.graph_def.library.function}
    owners = {node.captured_tensor.concrete_function for node in objects.nodes}
    changed = {
        function.signature.name: _first_outputs(function)
        for function in library.function
        if function.signature.name in owners and function != before[function.signature.name]
    }
    lost = set()
    for index, node in enumerate(objects.nodes):
        left = changed.get(node.captured_tensor.concrete_function)
        if left is not None and split_name(node.captured_tensor.name) not in left:
            lost.add(index)
            node.user_object.identifier = "_generic_user_object"  # other nodes keep their numbers
    for entry in [*library.registered_gradients]:
        saved = objects.concrete_functions.get(entry.gradient_func)
        if saved and lost.intersection(saved.bound_inputs):
            del objects.concrete_functions[entry.gradient_func]
            library.registered_gradients.remove(entry)
