"""Hooks into tf.function's tracing and dispatch."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from .direct_calls import DirectCalls
from .modules import (
    function_cache,
    polymorphic_function,
    tracing_compilation,
)


class _NotifyingCache(function_cache.FunctionCache):
    """tf.function returns the object that it puts here, so a change made here is a change of it."""

    def __init__(self, owner: TracingFunction) -> None:
        super().__init__()
        self._owner = weakref.ref(owner)
        self.direct_calls = DirectCalls()

    def add(self, fn: Any, context: Any = None) -> None:
        owner = self._owner()
        assert owner is not None
        # A trace that creates variables is thrown away once they are initialised.
        creating = context.scope_type == tracing_compilation.ScopeType.VARIABLE_CREATION
        if not (creating and owner._created_variables):
            owner._on_trace(owner, fn)
        super().add(fn, context)


class TracingFunction(polymorphic_function.Function):
    """A tf.function that hands itself and each new concrete function to `_on_trace`."""

    _on_trace: Callable[[Any, Any], None]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._function_cache = _NotifyingCache(self)

    @classmethod
    def adopt(cls, function: Any, on_trace: Callable[[Any, Any], None]) -> Any:
        """Turns a tf.function that has not been called into one of these."""
        function.__class__ = cls
        function._function_cache = _NotifyingCache(function)
        function._on_trace = on_trace
        return function

    def forget_traces(self) -> None:
        self._function_cache.clear()
        self._function_cache.direct_calls.clear()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_function_cache": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._function_cache = _NotifyingCache(self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        dispatch = polymorphic_function.Function.__call__
        return self._function_cache.direct_calls.call(self, dispatch, args, kwargs)

    def __get__(self, instance: Any, owner: Any) -> Any:
        bound = super().__get__(instance, owner)
        if isinstance(bound, TracingFunction):
            bound._on_trace = self._on_trace
        return bound


@functools.cache
def watch_calls(count_rewrites: Callable[[], int], on_compiled: Callable[[str], None]) -> None:
    """Gives direct calls to each plain tf.function whose graph Grappler has us rewrite.

    Grappler never sees a function that XLA compiles, so `on_compiled` gets the name of such a one
    whenever it is called eagerly.

    Grappler does not say which function a graph belongs to, but it runs during that function's
    call. A function that is picked by chance, on another thread, only gets faster too.
    """
    dispatch = polymorphic_function.Function._call

    @functools.wraps(dispatch)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if direct_calls := vars(self).get("_mkl_direct_calls"):
            return direct_calls.call(self, dispatch, args, kwargs)
        if self._jit_compile and tf.executing_eagerly() and not isinstance(self, TracingFunction):
            on_compiled(self._name)
        before = count_rewrites()
        result = dispatch(self, *args, **kwargs)
        if count_rewrites() != before and not (
            self._jit_compile or isinstance(self, TracingFunction)
        ):
            self._mkl_direct_calls = DirectCalls()
        return result

    polymorphic_function.Function._call = call


def stock_function(owner: TracingFunction) -> Any:
    """A plain tf.function of the same Python function, without its input signature."""
    return tf.function(owner.python_function, autograph=owner._autograph)
