"""Exercises each kernel and each use of TensorFlow's private interface.

`doctor` runs these checks, and so does the first use of an untested TensorFlow. Either gives them a
process of their own, because a private interface that has changed may crash it.
"""

import logging.handlers
import queue
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from ..base.config import Config
from ..base.errors import Error, FallbackWarning, first_line
from ..base.report import Report
from ..frontends import decorator, grappler
from ..ops import FAMILIES, KERNEL_OPS
from ..ops.family import EXAMPLE_SHAPE, Example, conv
from ..tf_private import modules, runtime
from .assertions import assert_same_outputs
from .difference import difference

_INT8_TOLERANCE = 0.1


class _Weights:
    """Makes random variables, and gives the same ones to each trace of a function."""

    def __init__(self) -> None:
        self.variables: list[tf.Variable] = []
        self._random = np.random.default_rng(0)

    def bind(self, function: Callable[..., Any]) -> Callable[[Any], Any]:
        def bound(x: Any) -> Any:
            known = iter([*self.variables])
            return function(x, lambda *shape: self._next(next(known, None), shape))

        return bound

    def _next(self, known: tf.Variable | None, shape: tuple[int, ...]) -> tf.Variable:
        if known is not None:
            return known
        scale = np.float32(np.prod(shape[:-1]) ** -0.5)
        with tf.init_scope():
            self.variables.append(tf.Variable(self._random.standard_normal(shape, "f") * scale))
        return self.variables[-1]


def _images() -> np.ndarray:
    return np.random.default_rng(1).standard_normal(EXAMPLE_SHAPE, np.float32)


def _network(x: Any, weights: Callable[..., Any]) -> Any:
    return tf.nn.max_pool2d(tf.nn.relu(conv(x, weights) + weights(8)) * x, 2, 2, "SAME")


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise Error(problem)


def _require_same(expected: Any, actual: Any) -> None:
    problem = difference(expected, actual).problem
    _require(problem is None, str(problem))


def _require_no_gradient(function: Callable[[Any], Any], variable: Any) -> None:
    with tf.GradientTape() as tape:
        y = function(_images())
    try:
        tape.gradient(y, variable)
    except LookupError:
        return
    raise Error("a gradient that does not exist was not refused")


def run_example(example: Example, target: str = "blocked") -> Report:
    """Raises `AssertionError` unless the example gives stock's numbers."""
    return assert_same_outputs(
        _Weights().bind(example.function),
        tf.constant(_images()),
        rtol=_INT8_TOLERANCE if example.precision == "int8" else None,
        allow_unchanged=True,
        target=target,
        config=Config(precision=example.precision),
    )


def _kernels(target: str) -> None:
    examples = [each for family in FAMILIES for each in family.examples if target == "blocked"]
    for example in examples:
        run_example(example)
    assert_same_outputs(_Weights().bind(_network), _images(), target=target)


def _repeated_calls_and_updates(target: str) -> None:
    """A repeated call bypasses tf.function, and packed weights rely on who owns a buffer."""
    weights = _Weights()
    stock, x = weights.bind(conv), tf.constant(_images())
    rewritten = decorator.function(stock, target)
    for _ in range(3):
        _require_same(rewritten(x), stock(x))
        weights.variables[0].assign_add(weights.variables[0])


def _exported_buffers(target: str) -> None:
    weights = _Weights()
    stock, x = weights.bind(conv), tf.constant(_images())
    rewritten = decorator.function(stock, target)
    rewritten(x)
    capsule = tf.experimental.dlpack.to_dlpack(weights.variables[0].read_value())
    exported = tf.experimental.dlpack.from_dlpack(capsule)
    weights.variables[0].assign(exported * 2)
    _require_same(rewritten(x), stock(x))


def _gradients(target: str) -> None:
    weights = _Weights()
    stock = weights.bind(_network)

    def gradient(function: Callable[[Any], Any]) -> Any:
        with tf.GradientTape() as tape:
            y = function(tf.constant(_images()))
        return tape.gradient(y, weights.variables[0])

    _require_same(gradient(stock), gradient(decorator.function(stock, target)))
    _require_no_gradient(decorator.function(stock, target, freeze=True), weights.variables[0])


def _stored_models(target: str) -> None:
    weights, root = _Weights(), tf.Module()
    stock = weights.bind(_network)
    root.call = decorator.function(stock, target, input_signature=[tf.TensorSpec(EXAMPLE_SHAPE)])
    expected, root.weights = stock(_images()), weights.variables
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(root, folder)
        modules.fingerprint(folder)
        loaded = tf.saved_model.load(folder)
    _require_same(expected, loaded.call(_images()))
    _require_no_gradient(loaded.call, loaded.weights[0])


def _call_stack(subject: str) -> None:
    """The hook tells from the call stack whether a graph is about to run, or to be converted."""
    records: queue.SimpleQueue[Any] = queue.SimpleQueue()
    log, x = logging.getLogger("tf_mkl_passes"), _images()
    log.setLevel(logging.INFO)
    log.addHandler(handler := logging.handlers.QueueHandler(records))
    handler.addFilter(lambda record: record.name == log.name)

    def network(x: Any) -> Any:
        return _network(x, lambda *shape: np.resize(_images(), shape))

    expected = network(x)
    grappler.enable()
    function = tf.function(network)
    for _ in range(3):  # the last call bypasses tf.function's dispatch
        _require_same(expected, function(x))
    _require(records.qsize() == 1, "a tf.function was not rewritten")
    with tf.Graph().as_default() as graph, tf.compat.v1.Session() as session:
        images = tf.compat.v1.placeholder(tf.float32, x.shape)
        y = network(images)
        (actual,) = runtime.session_callable(session, [images.name], [y.name], True)(x)
    _require_same(expected, actual)
    _require(records.qsize() == 2, "a session's graph was not rewritten")
    converted = modules.run_grappler(graph.as_graph_def(), [y.op.name])
    _require(KERNEL_OPS.isdisjoint(n.op for n in converted.node), "a converter got our kernels")


_OF_A_TARGET = {
    "the kernels": _kernels,
    "repeated calls": _repeated_calls_and_updates,
    "DLPack exports": _exported_buffers,
    "gradients": _gradients,
    "stored models": _stored_models,
}


def run(subject: str) -> None:
    """Checks a target, or "enable". Raises `Error` with the name of the first check that fails."""
    warnings.simplefilter("error", FallbackWarning)
    checks = {"the call stack": _call_stack} if subject == "enable" else _OF_A_TARGET
    for name, check in checks.items():
        try:
            check(subject)
        except Exception as error:
            raise Error(f"in checking {name}: {first_line(error)}") from error
