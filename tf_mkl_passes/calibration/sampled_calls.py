"""Calibrates a decorated function: fits the samples to a trace, and runs trial bodies on them."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from ..base.errors import CalibrationError, first_line
from ..targets.target import Target
from ..tf_private import functions, runtime, tracing
from ..tf_private.modules import nest
from . import trials
from .samples import Spool

MakeBody = Callable[[Any, Target], functions.Body | None]


class SampledCalls:
    def __init__(self, samples: Spool) -> None:
        self._samples = samples
        self._done: list[tuple[Any, Target]] = []  # by the function and its signature

    def calibrated(self, owner: Any, concrete: Any, target: Target, make: MakeBody) -> Target:
        """Returns the target with its calibration. Samples of other sizes get their own trace."""
        args, kwargs = concrete.structured_input_signature
        with tf.init_scope():
            specs = self._specs(args, kwargs)
            key = weakref.ref(owner), specs
            if known := next((result for each, result in self._done if each == key), None):
                return known
            try:
                function = tracing.stock_function(owner)
                stock = function.get_concrete_function(*specs[0], **specs[1])
            except (ValueError, TypeError, tf.errors.OpError) as error:
                shapes = [s.shape for s in tf.nest.flatten(specs) if isinstance(s, tf.TensorSpec)]
                raise CalibrationError(
                    f"the function does not take the calibration samples, of shapes "
                    f"{', '.join(map(str, shapes))}: {first_line(error)}"
                ) from None
            start = functools.partial(_start, stock, make)
            self._done.append((key, trials.calibrated(target, self._samples, start)))
        return self._done[-1][1]

    def _specs(self, args: Any, kwargs: Any) -> Any:
        wanted = [s for s in tf.nest.flatten((args, kwargs)) if isinstance(s, tf.TypeSpec)]
        common: list[Any] = []
        for number, sample in enumerate(self._samples, 1):
            try:
                given = [*map(tf.type_spec_from_value, _tensors((args, kwargs), sample))]
            except (ValueError, TypeError) as error:
                raise CalibrationError(
                    f"calibration sample {number} does not fit the arguments: {first_line(error)}"
                ) from None
            common = [
                a.most_specific_common_supertype([b])
                for a, b in zip(given, common or given, strict=True)
            ]
            if None in common:
                raise CalibrationError(f"calibration sample {number} is unlike those before it")
        if all(a.is_subtype_of(_unnamed(b)) for a, b in zip(common, wanted, strict=True)):
            return args, kwargs
        others = iter(common)
        return tf.nest.map_structure(
            lambda spec: next(others) if isinstance(spec, tf.TypeSpec) else spec, (args, kwargs)
        )


def _unnamed(spec: Any) -> Any:
    return tf.TensorSpec(spec.shape, spec.dtype) if isinstance(spec, tf.TensorSpec) else spec


def _tensors(signature: Any, sample: Any) -> list[Any]:
    """A sample is a tuple of positional arguments, or the only one. It may lack Python values."""
    args, kwargs = signature
    given = sample if isinstance(sample, tuple) else (sample,)
    flat = [tf.nest.flatten(arg) for arg in (*args, kwargs)]
    takes = [any(isinstance(spec, tf.TypeSpec) for spec in specs) for specs in flat]
    if len(given) > len(args) or any(takes[len(given) :]):
        raise ValueError(f"it has {len(given)} of them, and the function takes {sum(takes)}")
    tensors = []
    for arg, value, specs, is_tensor in zip(args, given, flat, takes, strict=False):
        leaves = nest.flatten_up_to(arg, value, check_types=False) if is_tensor else specs
        for spec, leaf in zip(specs, leaves, strict=True):
            if isinstance(spec, tf.TensorSpec):
                tensors.append(_like(spec, tf.convert_to_tensor(leaf)))
            elif isinstance(spec, tf.TypeSpec):
                tensors.append(leaf)
    return tensors


def _like(spec: Any, tensor: Any) -> Any:
    if spec.shape.rank not in (None, tensor.shape.rank):
        raise ValueError(
            f"an input has shape {tensor.shape}, not one like {spec.shape}; a sample is a batch"
        )
    if tensor.dtype.is_floating and not spec.dtype.is_floating:
        raise ValueError(f"an input is {tensor.dtype.name}, not {spec.dtype.name}")
    return tf.cast(tensor, spec.dtype)


@contextlib.contextmanager
def _start(stock: Any, make: MakeBody, target: Target) -> Iterator[Callable[[Any], Any]]:
    body = make(stock, target)
    function = functions.standalone(stock, body) if body else stock
    # A function that updates its variables must not do so for a trial.
    copies = {id(v.handle): runtime.new_handle(v.read_value()) for v in stock.variables}
    captures = [copies.get(id(tensor), tensor) for tensor in function.captured_inputs]

    def call(sample: Any) -> list[Any]:
        tensors = _tensors(stock.structured_input_signature, sample)
        result = functions.call_flat(
            function, tf.nest.flatten(tensors, expand_composites=True), captures
        )
        return [t.numpy() for t in tf.nest.flatten(result, expand_composites=True) if t is not None]

    yield call
