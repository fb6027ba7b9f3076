"""Repeats an eager call without tf.function's dispatch, which costs more than a small model."""

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from .arguments import LITERALS, Unusual, take_apart
from .modules import atomic_function, eager_function_run, function_type_utils, tracing_compilation
from .runtime import plain_runtime, run_function

_MOST_CALLS = 256


class DirectCalls:
    """Remembers the calls that one tf.function has made, so as to repeat them without it."""

    def __init__(self) -> None:
        self._by_shapes: dict[Hashable, _DirectCall | None] = {}  # None: it needs tf.function
        self._by_form: dict[Hashable, _DirectCall] = {}  # with an input_signature
        self._traces = 0

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A copy of the function has no traces, so it gets None in place of this."""
        return type(None), ()

    def clear(self) -> None:
        self._by_shapes.clear()
        self._by_form.clear()

    def call(self, owner: Any, dispatch: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Repeats a known call of the tf.function `owner`. Any other goes to `dispatch`."""
        if (traces := len(owner._function_cache)) != self._traces:
            self.clear()  # a new trace may suit the known calls better
            self._traces = traces
        direct, key, tensors = self._find(args, kwargs)
        if direct:
            return direct.run(tensors)
        result = dispatch(owner, *args, **kwargs)
        if key is not None and traces == len(owner._function_cache):
            self._learn(key, owner, args, kwargs)
        return result

    def _find(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any, list[Any]]:
        """Returns the call if it is known, or else a key if it can be learnt; and its tensors."""
        runtime = plain_runtime()
        if not runtime or eager_function_run.RUN_FUNCTIONS_EAGERLY or runtime._server_def:
            return None, None, []
        form: list[Hashable] = [runtime._thread_local_data.device_name, *kwargs]
        shapes: list[Any] = []
        tensors: list[Any] = []
        try:
            take_apart((*args, *kwargs.values()) if kwargs else args, form, shapes, tensors)
        except Unusual:
            return None, None, []
        key = (tuple(form), tuple(shapes))
        call = self._by_shapes.get(key, self)
        if call is not self:
            return call, None, tensors
        if (general := self._by_form.get(key[0])) and general.accepts(shapes):
            if len(self._by_shapes) < _MOST_CALLS:
                self._by_shapes[key] = general
            return general, None, tensors
        return None, key, tensors

    def _learn(self, key: Any, owner: Any, args: Any, kwargs: Any) -> None:
        """Remembers the concrete function to which tf.function has just sent these arguments."""
        bound, options = _bind(owner, args, kwargs), owner._variable_creation_config
        if owner._created_variables:
            options = owner._no_variable_creation_config
        concrete = tracing_compilation.trace_function(bound.args, bound.kwargs, options)
        if len(self._by_shapes) >= _MOST_CALLS:
            self._by_shapes.clear()
        places = _places(owner, concrete, args, kwargs)
        call = self._by_shapes[key] = None if places is None else _DirectCall(concrete, *places)
        if call and owner.input_signature is not None:
            self._by_form[key[0]] = call


def _bind(owner: Any, args: Any, kwargs: Any) -> Any:
    return function_type_utils.canonicalize_function_inputs(
        args, kwargs, owner.function_type, owner._default_values
    )


def flat_inputs(owner: Any, concrete: Any, args: Any, kwargs: Any) -> list[Any] | None:
    """The tensors that a call gives the concrete function, or None if they need a cast."""
    try:
        signature, bound = concrete.function_type, _bind(owner, args, kwargs)
        return signature.unpack_inputs(signature.bind(*bound.args, **bound.kwargs))
    except (TypeError, ValueError):
        return None


def _places(
    owner: Any, concrete: Any, args: Any, kwargs: Any
) -> tuple[list[int], list[Any]] | None:
    """Finds each input among the call's tensors, and the shape that each argument must have.

    Returns None if the call involves a default, a cast, a handle or a late capture.
    """
    graph = concrete.graph
    if graph.deferred_external_captures or not graph.outputs:
        return None
    if not all(type(value) in LITERALS for value in owner._default_values.values()):
        return None

    def stand_in(value: Any) -> Any:
        """An object of its own, even if one tensor is passed twice."""
        is_tensor = isinstance(value, np.ndarray | tf.Tensor)
        return tf.reshape(value, value.shape) if is_tensor else value

    def is_handle(value: Any) -> bool:
        return isinstance(value, tf.Tensor) and value.dtype in (tf.resource, tf.variant)

    if any(map(is_handle, tf.nest.flatten((args, kwargs, graph.outputs), expand_composites=True))):
        return None
    args, values = tf.nest.map_structure(
        stand_in, (args, [*kwargs.values()]), expand_composites=True
    )
    kwargs = dict(zip(kwargs, values, strict=True))
    if (inputs := flat_inputs(owner, concrete, args, kwargs)) is None:
        return None
    tensors: list[Any] = []
    take_apart((*args, *values), [], [], tensors)
    index = {id(tensor): place for place, tensor in enumerate(tensors)}
    if len(inputs) != len(tensors) or not all(id(tensor) in index for tensor in inputs):
        return None
    places = [index[id(tensor)] for tensor in inputs]
    specs = [
        s
        for s in tf.nest.flatten(concrete.structured_input_signature)
        if isinstance(s, tf.TypeSpec)
    ]
    wanted, at = [], 0
    for spec in specs:
        count = len(tf.nest.flatten(spec, expand_composites=True))
        wanted.append((min(places[at : at + count]), spec.shape))
        at += count
    return places, [shape for _, shape in sorted(wanted, key=operator.itemgetter(0))]


def _packer(concrete: Any) -> Callable[[list[Any]], Any]:
    """Returns a function that packs the flat outputs into the call's result."""
    like = concrete.structured_outputs
    if isinstance(like, tf.Tensor):
        return operator.itemgetter(0)
    kind = type(like)
    items = like.values() if kind is dict else like if kind in (list, tuple) else [None]
    if not all(isinstance(item, tf.Tensor) for item in items):
        return concrete.function_type.pack_output
    if kind is not dict:
        return kind
    order = {name: sorted(like).index(name) for name in like}
    return lambda outputs: {name: outputs[place] for name, place in order.items()}


class _DirectCall:
    def __init__(self, concrete: Any, places: list[int], shapes: Sequence[tf.TensorShape]) -> None:
        self._places = None if places == sorted(places) else places
        self._shapes = [None if s.rank is None else tuple(s.as_list()) for s in shapes]
        self._pack = _packer(concrete)
        self._concrete = concrete  # the runtime forgets the function when this goes
        name, count = concrete.name.decode(), len(concrete.function_type.flat_outputs)
        captures = concrete.captured_inputs
        body = getattr(concrete, "_eager_body", None)
        self._run = (
            body.run if body else lambda given: run_function(name, count, [*given, *captures])
        )

    def accepts(self, shapes: Sequence[Sequence[int | None]]) -> bool:
        for shape, wanted in zip(shapes, self._shapes, strict=True):
            if wanted is not None:
                if len(shape) != len(wanted):
                    return False
                for size, each in zip(shape, wanted, strict=False):
                    if each is not None and each != size:
                        return False
        return True

    def run(self, tensors: list[Any]) -> Any:
        if self._places:
            tensors = [tensors[place] for place in self._places]
        try:
            return self._pack(self._run(tensors))
        except tf.errors.OpError:
            # As in tf.function, this adds the line of the user's code that made the failing node.
            with atomic_function.InterpolateRuntimeError(self._concrete._inference_function):
                raise
