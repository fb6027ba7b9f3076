"""Gradients that do not exist: through a stored rewritten model, and for a frozen variable.

The tape gets a stand-in, which raises only if it is used. So a new head trains on such a model,
and asking for one of the missing gradients is an error, never None.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import tensorflow as tf
import wrapt

from .modules import concrete_function, default_graph, func_graph, function_cache, record, tape

_STORED = (
    "No gradient is defined through a model that tf_mkl_passes has rewritten. Ask only for the "
    "gradients of what comes after it, or load the original model to fine-tune it."
)
_FROZEN = (
    "No gradient is defined for a variable that freeze=True has made a constant. Leave it out of "
    "the sources, or decorate the function without freeze."
)


class _RefusedGradient(tf.IndexedSlices):
    """A tape asks only for the size of a gradient's values, until it needs the gradient itself."""

    def __init__(self, message: str) -> None:
        self._message = message
        with tf.init_scope():
            super().__init__(tf.zeros([0]), None)

    def _refuse(self) -> NoReturn:
        raise LookupError(self._message)

    indices = dense_shape = property(_refuse)


def _refuse(outputs: Sequence[Any], inputs: Sequence[Any], message: str) -> None:
    # A tape adds up the gradients of a tensor only when it needs them. With each input listed
    # twice, it has to do that for any that is a source or leads to one.
    twice = [*inputs] * 2
    record.record_operation(
        "RewrittenFunction", outputs, twice, lambda *_: [_RefusedGradient(message)] * len(twice)
    )


def frozen_inside(graph: Any) -> list[Any]:
    """The variables of the frozen functions that this graph calls."""
    return [*getattr(graph, "_mkl_frozen", {}).values()]


def _note_frozen(variables: Sequence[Any]) -> None:
    """A tape around a function that is being traced must learn of the frozen variables too."""
    _tie_callers()
    graph = default_graph()
    while isinstance(graph, func_graph.FuncGraph):
        graph._mkl_frozen = {id(v): v for v in [*frozen_inside(graph), *variables]}
        graph = graph.outer_graph


@functools.cache
def _tie_callers() -> None:
    def call_flat(call: Callable[..., Any], concrete: Any, args: Any, kwargs: Any) -> Any:
        outputs, variables = call(*args, **kwargs), frozen_inside(concrete.graph)
        return tied_to_frozen(outputs, variables) if variables else outputs

    wrapt.wrap_function_wrapper(concrete_function.ConcreteFunction, "_call_flat", call_flat)


def tied_to_frozen(outputs: Any, variables: Sequence[Any]) -> Any:
    """The same outputs, which a tape that watches these variables sees as depending on them."""
    if variables and not tf.executing_eagerly():
        _note_frozen(variables)
    for variable in variables:
        if variable.trainable:
            tape.variable_accessed(variable)
    handles = [variable.handle for variable in variables]
    if not record.should_record_backprop(handles):
        return outputs

    def tied(y: Any) -> Any:
        if not isinstance(y, tf.Tensor) or not y.dtype.is_floating:
            return y
        zero = tf.identity(tf.zeros((), y.dtype))  # a tensor of its own
        _refuse([zero], handles, _FROZEN)
        return y - zero

    return tf.nest.map_structure(tied, outputs, expand_composites=True)


class _Call:
    """Stands for the forward and backward functions that TensorFlow builds as soon as a tape
    watches one of a function's variables. Our kernels have no gradients to build them from."""

    def __init__(self, function: Any, arguments: Sequence[Any]) -> None:
        self._function, self._arguments = function, [*arguments]

    def forward(self) -> tuple[Any, list[Any]]:
        return self._function, self._arguments

    def record(self, outputs: Any) -> None:
        if isinstance(outputs, Sequence) and outputs:
            _refuse(outputs, self._arguments, _STORED)


def allow_under_tape(concrete: Any) -> None:
    function = concrete._inference_function
    # An attribute of the object, since the loader copies those into a wrapper of its own class.
    concrete._select_forward_and_backward_functions = lambda arguments, *_: _Call(
        function, arguments
    )


def is_allowed_under_tape(concrete: Any) -> bool:
    return "_select_forward_and_backward_functions" in vars(concrete)


class _WrapperCache(function_cache.FunctionCache):
    def add(self, fn: Any, context: Any = None) -> None:
        allow_under_tape(fn)
        super().add(fn, context)


def allow_traces_under_tape(function: Any) -> None:
    """A loaded tf.function traces a wrapper around whichever stored function fits its arguments."""
    function._function_cache = _WrapperCache()
