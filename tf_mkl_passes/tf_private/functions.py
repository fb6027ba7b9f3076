"""Gives a concrete function a new body, and keeps the original for gradients and for XLA."""

from __future__ import annotations

import copy
import dataclasses
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from . import runtime
from .modules import (
    atomic_function,
    concrete_function,
    context,
    control_flow_util,
    func_graph,
    handle_data_util,
    is_nothing_recording,
)
from .runtime import plain_runtime
from .tapes import frozen_inside, tied_to_frozen


def is_compiled(concrete: Any) -> bool:
    return "_XlaMustCompile" in concrete._attrs and concrete._attrs["_XlaMustCompile"].b


def captures(concrete: Any) -> list[tuple[Any, Any]]:
    """Returns each tensor that the function closes over, with its placeholder."""
    graph = concrete.graph
    return list(zip(graph.external_captures, graph.internal_captures, strict=True))


@dataclasses.dataclass
class Body:
    """A new body for a concrete function. Its arguments and outputs have their old names."""

    graph_def: Any
    control_outputs: Sequence[str]
    new_names: Mapping[str, str]  # of the library functions that changed
    weights: Mapping[str, Any]  # more placeholders, and the eager tensors that they capture
    frozen: Mapping[str, Any]  # captured variables that it no longer reads, and their values
    dropped: Sequence[str]  # those of them whose placeholders are gone
    # Makes a faster way to run the concrete function in plain eager calls, if there is one.
    eager_runner: Callable[[Any], Any] | None = None
    # Says whether a call on these tensors has to run the original. None stands for a trace.
    needs_stock: Callable[[Sequence[Any] | None], bool] = lambda tensors: False


def replace_body(concrete: Any, body: Body) -> None:
    """Makes `concrete` run `body`, except where it is differentiated or compiled by XLA."""
    stock = copy.copy(concrete)
    stock._garbage_collector.release()
    graph = _import(stock, body)
    name = concrete_function._inference_name(graph.name)
    atomic = atomic_function.from_func_graph(name, graph, stock._attrs, stock.function_type)
    concrete.__class__ = _RewrittenFunction
    concrete.__init__(atomic, shared_func_graph=False)
    concrete._arg_keywords = stock._arg_keywords
    concrete._num_positional_args = stock._num_positional_args
    concrete._make_runner, concrete._needs_stock = body.eager_runner, body.needs_stock
    original = concrete._original = _Original(stock, graph.inputs, body)
    # Differentiating a graph swaps the call's function for one that also returns what the
    # gradient needs. That one is made from the original ops.
    concrete._delayed_rewrite_functions._rewrite_forward_and_call_backward = lambda *args: (
        original.twin._get_gradient_function()(*args)
    )


def call_flat(concrete: Any, tensors: Sequence[Any], captures: Sequence[Any]) -> Any:
    return concrete._call_flat(tensors, captures)


def standalone(stock: Any, body: Body) -> Any:
    """A concrete function that runs `body`, and leaves `stock` as it is."""
    graph = _import(stock, body)
    return concrete_function.ConcreteFunction.from_func_graph(
        graph, stock.function_type, stock._attrs
    )


class _RewrittenFunction(concrete_function.ConcreteFunction):
    _original: _Original
    _make_runner: Callable[[Any], Any] | None
    _needs_stock: Callable[[Sequence[Any] | None], bool]

    @functools.cached_property
    def _eager_body(self) -> Any:
        handles = (tf.resource, tf.variant)
        signature = [*self.inputs[: len(self.inputs) - len(self.captured_inputs)], *self.outputs]
        if self.graph.deferred_external_captures or any(t.dtype in handles for t in signature):
            return None
        return self._make_runner(self) if self._make_runner and self.outputs else None

    def _call_flat(self, tensor_inputs: Any, captured_inputs: Any) -> Any:
        outputs = self._run(tensor_inputs, captured_inputs)
        if is_nothing_recording() and context.executing_eagerly():
            return outputs
        return tied_to_frozen(outputs, self._original.frozen_variables())

    def _run(self, tensor_inputs: Any, captured_inputs: Any) -> Any:
        if runtime.cluster():
            tensors = [*tensor_inputs, *captured_inputs]
            if self._needs_stock(tensors if context.executing_eagerly() else None):
                return self._original.call(tensors, self._original.snapshots)
        # A loaded or exported function may be given other captures than its own.
        body = self._eager_body if plain_runtime() else None
        if body and [*map(id, captured_inputs)] == [*map(id, body.captures)]:
            return self.function_type.pack_output(body.run(tensor_inputs))
        if not context.executing_eagerly() and _needs_stock_ops(tf.compat.v1.get_default_graph()):
            return self._original.call([*tensor_inputs, *captured_inputs], self._original.snapshots)
        return super()._call_flat(tensor_inputs, captured_inputs)

    def _select_forward_and_backward_functions(self, *args: Any) -> Any:
        call = super()._select_forward_and_backward_functions(*args)
        if call._functions is self._delayed_rewrite_functions:
            return call
        return self._original.twin._select_forward_and_backward_functions(*args)


def _needs_stock_ops(graph: Any) -> bool:
    """Whether XLA or tf.vectorized_map is about to translate the ops of a call in this graph."""
    if control_flow_util.GraphOrParentsInXlaContext(graph):
        return True
    # tf.vectorized_map traces its function in a scope that starts with the loop's variable.
    scope = re.match(r"(.*/)?loop_body(_\d+)?(?=/|$)", graph.get_name_scope())
    variable = f"{scope[0]}/PlaceholderWithDefault" if scope else None
    return bool(variable) and any(op.name == variable for op in graph.get_operations())


def _like(stock: Any) -> Any:
    return func_graph.FuncGraph(
        stock.graph.name,
        structured_input_signature=stock.graph.structured_input_signature,
        structured_outputs=stock.graph.structured_outputs,
    )


def _import(stock: Any, body: Body) -> Any:
    old, graph = stock.graph, _like(stock)
    definitions = {f.signature.name: f for f in body.graph_def.library.function}
    for name in sorted(body.new_names.keys() - old._functions.keys()):  # those of rebuilt loops
        graph._add_function(runtime.add_function(definitions[body.new_names[name]], None))
    for name, function in old._functions.items():
        if name in body.new_names:
            function = runtime.add_function(
                definitions[body.new_names[name]], getattr(function, "function_type", None)
            )
        graph._add_function(function)
    with graph.as_default():
        nodes = tf.compat.v1.GraphDef(node=body.graph_def.node, versions=body.graph_def.versions)
        tf.import_graph_def(nodes, name="")

    def twin(tensor: Any) -> Any:
        found = graph.get_tensor_by_name(tensor.name)
        found.set_shape(tensor.shape)
        handle_data_util.copy_handle_data(tensor, found)
        return found

    kept = graph.function_captures
    for key, placeholder in old.function_captures.by_val_internal.items():
        if placeholder.op.name not in body.dropped:
            external = old.function_captures.by_val_external[key]
            kept.add_or_replace(key, external, twin(placeholder), is_by_ref=False)
    for name, tensor in body.weights.items():
        kept.add_or_replace(
            id(tensor), tensor, graph.get_tensor_by_name(f"{name}:0"), is_by_ref=False
        )
    for key, placeholder in old.function_captures.by_ref_internal.items():
        internal = tf.nest.map_structure(twin, placeholder, expand_composites=True)
        external = old.function_captures.by_ref_external[key]
        tracetype = old.function_captures.by_ref_tracetype[key]
        kept.add_or_replace(key, external, internal, tracetype, is_by_ref=True)
    kept.control.update(old.function_captures.control)

    def closed_over(g: Any) -> list[Any]:
        both = g.internal_captures + g.deferred_internal_captures
        return tf.nest.flatten(both, expand_composites=True)

    arguments = old.inputs[: len(old.inputs) - len(closed_over(old))]
    graph.inputs = [*map(twin, arguments), *closed_over(graph)]
    graph.outputs = [twin(tensor) for tensor in old.outputs]
    graph.control_outputs = [graph.get_operation_by_name(name) for name in body.control_outputs]
    gone = {id(external) for external, inner in captures(stock) if inner.op.name in body.dropped}
    graph.variables = [v for v in old.variables if not gone or id(v.handle) not in gone]
    graph.collective_manager_ids_used = getattr(old, "collective_manager_ids_used", [])
    if not old.saveable:
        graph.mark_as_unsaveable(old.saving_errors)
    return graph


class _Original:
    """The stock function behind the signature of the rewritten one."""

    def __init__(self, stock: Any, inputs: Sequence[Any], body: Body) -> None:
        self._stock, self._inputs = stock, inputs
        self._body = dataclasses.replace(body, graph_def=None)

    def call(self, tensors: Sequence[Any], frozen_handles: Mapping[str, Any]) -> Any:
        given = {like.op.name: tensor for like, tensor in zip(self._inputs, tensors, strict=True)}
        given.update(frozen_handles)
        return self._stock._call_flat([given[x.op.name] for x in self._stock.graph.inputs], [])

    def frozen_variables(self) -> list[Any]:
        frozen = {id(outer) for outer, x in captures(self._stock) if x.op.name in self._body.frozen}
        own = [v for v in self._stock.graph.variables if id(v.handle) in frozen]
        return [*own, *frozen_inside(self._stock.graph)]

    def _new_handles(self, initial: Callable[[Any], Any]) -> dict[str, Any]:
        return {
            name: runtime.new_handle(initial(value)) for name, value in self._body.frozen.items()
        }

    @functools.cached_property
    def snapshots(self) -> dict[str, Any]:
        """Variables that hold the frozen values."""
        with tf.init_scope():
            return self._new_handles(lambda value: value)

    @functools.cached_property
    def twin(self) -> Any:
        """A concrete function with no further captures, so it can take a call node's place."""
        if not self._body.weights and not self._body.frozen:
            return self._stock

        def call(*tensors: Any) -> Any:
            for tensor, like in zip(tensors, self._inputs, strict=True):
                handle_data_util.copy_handle_data(like, tensor)
            outputs = self.call(tensors, self._new_handles(lambda v: tf.constant(v.numpy())))
            return [t for t in tf.nest.flatten(outputs, expand_composites=True) if t is not None]

        specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in self._inputs]
        with tf.init_scope():
            graph = func_graph.func_graph_from_py_func(
                self._stock.graph.name, call, None, {}, specs
            )
        return concrete_function.ConcreteFunction.from_func_graph(graph, None, self._stock._attrs)
