"""Every use of TensorFlow's private Python interface."""

from __future__ import annotations

import copy
import dataclasses
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.function.polymorphism import function_cache
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import (
    atomic_function,
    concrete_function,
    polymorphic_function,
    tracing_compilation,
)
from tensorflow.python.framework import func_graph, kernels, op_def_registry
from tensorflow.python.ops import control_flow_util, handle_data_util


def op_def(op: str) -> Any:
    return op_def_registry.get(op)


def registered_kernels(op: str) -> Any:
    return kernels.get_registered_kernels_for_op(op).kernel


class _NotifyingCache(function_cache.FunctionCache):
    """tf.function returns the object that it puts here, so a change made here is a change of it."""

    def __init__(self, owner: TracingFunction) -> None:
        super().__init__()
        self._owner = weakref.ref(owner)

    def add(self, fn: Any, context: Any = None) -> None:
        owner = self._owner()
        assert owner is not None
        # A trace that creates variables is thrown away once they are initialised.
        creating = context.scope_type == tracing_compilation.ScopeType.VARIABLE_CREATION
        if not (creating and owner._created_variables):
            owner._on_trace(fn)
        super().add(fn, context)


class TracingFunction(polymorphic_function.Function):
    """A tf.function that hands each new concrete function to `_on_trace`."""

    _on_trace: Callable[[Any], None]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._function_cache = _NotifyingCache(self)

    @classmethod
    def adopt(cls, function: Any, on_trace: Callable[[Any], None]) -> Any:
        """Turns a tf.function that has not been called into one of these."""
        function.__class__ = cls
        function._function_cache = _NotifyingCache(function)
        function._on_trace = on_trace
        return function

    def __get__(self, instance: Any, owner: Any) -> Any:
        bound = super().__get__(instance, owner)
        if isinstance(bound, TracingFunction):
            bound._on_trace = self._on_trace
        return bound


def is_compiled(concrete: Any) -> bool:
    return "_XlaMustCompile" in concrete._attrs and concrete._attrs["_XlaMustCompile"].b


def captures(concrete: Any) -> list[tuple[Any, Any]]:
    """Each tensor that the function closes over, and the placeholder that stands for it."""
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
    single_threaded: bool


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
    if body.single_threaded:
        concrete._inference_function = _InlineCall(atomic)
    names = [tensor.op.name for tensor in graph.inputs]
    twin = concrete._twin = functools.cache(lambda: _stock_twin(stock, names, graph.inputs, body))
    # Differentiating a graph swaps the call's function for one that also returns what the
    # gradient needs. That one is made from the original ops.
    concrete._delayed_rewrite_functions._rewrite_forward_and_call_backward = lambda *args: (
        twin()._get_gradient_function()(*args)
    )


class _RewrittenFunction(concrete_function.ConcreteFunction):
    _twin: Callable[[], Any]

    def _select_forward_and_backward_functions(
        self, args: Any, gradient_type: Any, eager: bool
    ) -> Any:
        call = super()._select_forward_and_backward_functions(args, gradient_type, eager)
        in_xla = control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph())
        if call._functions is self._delayed_rewrite_functions and not in_xla:
            return call
        return self._twin()._select_forward_and_backward_functions(args, gradient_type, eager)


class _InlineCall:
    """Runs eager calls on the caller's thread, which saves two hand-overs to the inter-op pool."""

    def __init__(self, atomic: Any) -> None:
        self._atomic = atomic

    def __getattr__(self, name: str) -> Any:
        return getattr(self._atomic, name)

    def call_preflattened(self, args: Any) -> Any:
        options = context.context().function_call_options
        before = options.executor_type
        options.executor_type = before or "SINGLE_THREADED_EXECUTOR"
        try:
            return self._atomic.call_preflattened(args)
        finally:
            options.executor_type = before


def _like(stock: Any) -> Any:
    return func_graph.FuncGraph(
        stock.graph.name,
        structured_input_signature=stock.graph.structured_input_signature,
        structured_outputs=stock.graph.structured_outputs,
    )


def _import(stock: Any, body: Body) -> Any:
    old, graph = stock.graph, _like(stock)
    definitions = {f.signature.name: f for f in body.graph_def.library.function}
    for name, function in old._functions.items():
        if name in body.new_names:
            function = _register(definitions[body.new_names[name]], function)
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


def _register(definition: Any, original: Any) -> Any:
    """The eager context must know each function by name. It forgets one when the last user goes."""
    runtime, name = context.context(), definition.signature.name
    if not runtime.has_function(name):
        runtime.add_function_def(definition)
    function_type = getattr(original, "function_type", None)
    return atomic_function.AtomicFunction(name, runtime, function_type)


def _stock_twin(stock: Any, names: Sequence[str], inputs: Sequence[Any], body: Body) -> Any:
    """The original function behind the signature of the rewritten one."""
    if not body.weights and not body.frozen:
        return stock

    def snapshot(value: Any) -> Any:
        handle = tf.raw_ops.VarHandleOp(
            dtype=value.dtype, shape=value.shape, shared_name=context.anonymous_name()
        )
        tf.raw_ops.AssignVariableOp(resource=handle, value=tf.constant(value.numpy()))
        return handle

    def call(*tensors: Any) -> Any:
        given = dict(zip(names, tensors, strict=True))
        for tensor, like in zip(tensors, inputs, strict=True):
            handle_data_util.copy_handle_data(like, tensor)
        given |= {name: snapshot(value) for name, value in body.frozen.items()}
        outputs = stock._call_flat([given[tensor.op.name] for tensor in stock.graph.inputs], [])
        flat = tf.nest.flatten(outputs, expand_composites=True)
        return [tensor for tensor in flat if tensor is not None]

    specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in inputs]
    with tf.init_scope():
        graph = func_graph.func_graph_from_py_func(stock.graph.name, call, None, {}, specs)
    return concrete_function.ConcreteFunction.from_func_graph(graph, None, stock._attrs)
