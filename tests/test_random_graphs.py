"""Random graphs against stock TensorFlow. Each comes from its own seed, which a failure names.

TF_MKL_RANDOM_GRAPHS sets how many there are and TF_MKL_RANDOM_SEED the first seed; see `make fuzz`.
"""

import functools
import os
from collections import Counter

import numpy as np
import pytest
import tensorflow as tf
from conftest import NATIVE_ONLY
from helpers import scheduled, v1
from random_layers import CHANNELS, EXACT_LAYERS, LAYERS, Grower, SmoothGrower
from reference import STOCK_ONEDNN, run_here, run_reference

import tf_mkl_passes as mkl
from tf_mkl_passes.verify.difference import difference

COUNT = int(os.environ.get("TF_MKL_RANDOM_GRAPHS", 180))
SEED = int(os.environ.get("TF_MKL_RANDOM_SEED", 0))
# TensorFlow says so where it lacks a kernel, and then the rewritten graph may answer.
LACKS_A_KERNEL = ("UnimplementedError", "do not yet support", "only supports")
BLOCKED_CONFIGS = [
    mkl.Config(),
    mkl.Config(layout="channel_blocked"),
    mkl.Config(algorithm="winograd"),
    mkl.Config(algorithm="onednn"),
    "strict",
]
FIRST_CONFIGS = [
    *BLOCKED_CONFIGS,
    "recommender",
    *(mkl.Config(remove_ops=[op]) for op in ("Conv2D", "MaxPool", "Mul", "AddV2", "Relu")),
]


def seeds(count):
    """Parametrizes a test by ranges of seeds, so that a long run is shared among processes."""
    shards = np.array_split(range(SEED, SEED + count), max(1, count // 400))
    return pytest.mark.parametrize("seeds", [s.tolist() for s in shards], ids=lambda s: s[0])


def refuses_alike(refusal, answer):
    is_same = isinstance(answer, str) and answer.partition(":")[0] == refusal.partition(":")[0]
    return is_same or any(words in refusal for words in LACKS_A_KERNEL)


def in_float64(original):
    """None if an op has no such form."""
    graph_def = v1.GraphDef()
    graph_def.CopyFrom(original)
    single, double = tf.float32.as_datatype_enum, tf.float64.as_datatype_enum
    for node in graph_def.node:
        for attr in node.attr.values():
            if attr.type == single:
                attr.type = double
            if single in attr.list.type:
                attr.list.type[:] = [double if t == single else t for t in attr.list.type]
            if attr.tensor.dtype == single:
                attr.tensor.CopyFrom(tf.make_tensor_proto(tf.make_ndarray(attr.tensor), double))
    try:
        with tf.Graph().as_default():
            tf.import_graph_def(graph_def)
    except (ValueError, tf.errors.OpError):
        return None
    return graph_def


class Trial:
    """One graph, three sets of inputs, and stock TensorFlow's answers."""

    def __init__(self, seed, training):
        self.seed = seed
        self.random = random = np.random.default_rng([seed, training])
        shapes = np.stack(
            [
                random.choice([1, 2, 3, 0][: 4 - training], 3),
                *random.choice([9, 26, 7, 4, 2, 1], (2, 3)),
                [random.choice(CHANNELS)] * 3,
            ],
            axis=1,
        )
        unknown = random.choice([0, 1, 3])  # how many leading sizes are
        shapes[:, unknown:] = shapes[0, unknown:]
        declared = [None] * unknown + shapes[0, unknown:].tolist()
        self.stale = bool(unknown and not training and random.integers(4) == 0)
        with tf.Graph().as_default() as graph:
            x, counts = (
                v1.placeholder(tf.float32, shapes[0] if self.stale else declared, name)
                for name in ("x", "counts")
            )
            live = bool(not training and random.integers(5) == 0)
            self.grower = grower = (SmoothGrower if training else Grower)(random, x, counts, live)
            for _ in range(random.integers(3, 13)):
                grower.grow()
            self.setup = [v1.global_variables_initializer().name] if live else []
        self.feeds = [self._feeds(shape) for shape in (shapes if unknown else shapes[:1])]
        fetched = [grower.values[-1], *(grower.other() for _ in range(random.integers(3)))]
        if training:
            fetched += self._gradients(graph, fetched[0])
        self.outputs, self.graph_def = (
            [t.name for t in fetched],
            graph.as_graph_def(add_shapes=True),
        )
        for node in self.graph_def.node[:2] if self.stale else ():
            node.attr["shape"].shape.CopyFrom(tf.TensorShape(declared).as_proto())
            node.attr["_output_shapes"].list.shape[0].CopyFrom(node.attr["shape"].shape)
        # Every value is fetched, to see how large they get and where they are not finite.
        needed = v1.graph_util.extract_sub_graph(self.graph_def, [t.op.name for t in fetched])
        names = {node.name for node in needed.node}
        self.inner = [t.name for t in [*grower.values, *fetched] if t.op.name in names]
        self.feeds += [] if training else self._unusual_feeds(shapes, unknown)
        self.stock = self._reference(self.feeds)

    def _unusual_feeds(self, shapes, unknown):
        """One with NaN or Inf, and where sizes are open one whose two inputs do not go together."""
        spoilt = self._feeds(shapes[0])
        for value in self.grower.pick([np.nan], [np.inf], [-np.inf, np.nan, np.inf]):
            if (x := spoilt["x:0"]).size:
                x.flat[self.random.integers(x.size)] = value
        misfit = self._feeds(shapes[0]) | {"counts:0": self._feeds(shapes[1])["counts:0"]}
        return [spoilt, *[misfit] * bool(unknown)]

    def _feeds(self, shape):
        x, counts = self.grower.numbers(*shape), self.random.integers(0, 4, shape)
        counts[:, :, shape[2] // 2 :] *= self.random.integers(2)
        return {"x:0": x, "counts:0": counts.astype(np.float32)}

    def _reference(self, feeds):
        return run_reference(self.graph_def, [self.outputs, self.inner], feeds, self.setup)

    def _gradients(self, graph, y):
        # Stock TensorFlow's gradients crash on some empty tensors.
        names = [t.name for t in self.grower.values]
        forward = run_reference(graph.as_graph_def(), names, self.feeds)
        self.feeds = [
            feeds
            for feeds, values in zip(self.feeds, forward, strict=True)
            if isinstance(values, list) and all(t.size for t in values)
        ]
        constants = [op.outputs[0] for op in graph.get_operations() if op.type == "Const"]
        sources = [t for t in constants if t.dtype == tf.float32 and t.shape.rank]
        with graph.as_default():
            gradients = v1.gradients(y, [self.grower.values[0], *sources], tf.sin(y))
        return [gradient for gradient in gradients if gradient is not None]

    def settings(self):
        """For each target, the rewrites to apply in turn."""
        pick = self.grower.pick
        targets = ["blocked", "native"][NATIVE_ONLY:]
        for target in targets:
            config = pick(*BLOCKED_CONFIGS) if target == "blocked" else pick(None, None, "strict")
            first = [(pick(*targets), pick(*FIRST_CONFIGS))] * pick(0, 0, 0, 1)
            yield [*first, (target, config)]

    def cases(self):
        """Each set of feeds, with stock's outputs and inner values, or its error."""
        # Stock TensorFlow's oneDNN mode aborts on some of the empty tensors that are left to it.
        return [
            (feeds, stock)
            for feeds, stock in zip(self.feeds, self.stock, strict=True)
            if not STOCK_ONEDNN or (isinstance(stock, list) and all(t.size for t in stock[1]))
        ]

    def problems(self, rewrites, seen):
        graph_def = self.graph_def
        for target, config in rewrites:
            rewrite = scheduled if self.seed % 4 else mkl.rewrite
            result = rewrite(graph_def, [*self.outputs, *self.setup], target, config)
            seen["program"] += len(result.report.programs)
            graph_def = result.graph_def
            seen.update(rewrite.rule for rewrite in result.report.rewrites)
        # Grappler itself aborts on some stock convolutions of unknown size before a Mul.
        grappler = not result.report.ops_after["Conv2D"]
        cases = self.cases()
        answers = run_here(graph_def, self.outputs, [c[0] for c in cases], grappler, self.setup)
        for (feeds, stock), actual in zip(cases, answers, strict=True):
            if isinstance(stock, list):
                seen["compared"] += 1
                seen["not finite"] += not all(np.isfinite(t).all() for t in stock[0])
                problem = self._problem(graph_def, feeds, stock, actual, seen)
            else:
                seen["refused"] += 1
                problem = self._refusal_problem(graph_def, feeds, stock, actual)
            if problem:
                sizes = [x.shape for x in feeds.values()]
                targets = [target for target, _ in rewrites]
                yield f"{targets} on {sizes}: {' '.join(problem.split())}"

    def _refusal_problem(self, graph_def, feeds, refusal, actual):
        # Grappler drops some checks of what is left stock, as it does without the rewrite.
        if refuses_alike(refusal, actual) or refuses_alike(
            refusal, self._run(graph_def, feeds, False)
        ):
            return None
        outcome = f"raises {actual[:30]}" if isinstance(actual, str) else "answers"
        return f"this {outcome}, but stock raises {refusal[-200:]}"

    def _run(self, graph_def, feeds, grappler):
        return run_here(graph_def, self.outputs, [feeds], grappler, self.setup)[0]

    def _nudged(self, feeds):
        x, counts = feeds["x:0"], feeds["counts:0"]
        noise = 3e-7 * self.grower.numbers(*x.shape)
        if not {*self.grower.used} & {*EXACT_LAYERS}:
            counts = counts * (1 + abs(noise))  # upwards, so that they remain the same ids
        return {"x:0": x * (1 + noise), "counts:0": counts}

    def _with_nudged_weights(self):
        graph_def = v1.GraphDef.FromString(self.graph_def.SerializeToString())
        for tensor in (node.attr["value"].tensor for node in graph_def.node if node.op == "Const"):
            if tensor.dtype == tf.float32 and len(tensor.tensor_shape.dim) > 1:
                array = tf.make_ndarray(tensor)
                noise = 1e-7 * np.random.default_rng(self.seed).standard_normal(array.shape)
                tensor.CopyFrom(tf.make_tensor_proto(np.float32(array * (1 + noise))))
        return graph_def

    def _problem(self, graph_def, feeds, stock, actual, seen):
        expected, inner = stock

        def first(answers, slack):
            if isinstance(answers, str):
                return answers
            pairs = zip(self.outputs, expected, answers, slack, strict=True)
            found = ((name, difference(a, b, atol=atol).problem) for name, a, b, atol in pairs)
            return next((f"{name}: {problem}" for name, problem in found if problem), None)

        # An output that cancels to nearly nothing keeps the rounding of what went in.
        noise = 2e-6 * max(np.abs(t[np.isfinite(t)]).max(initial=0) for t in inner)
        slack = [noise] * len(expected)
        if not (problem := first(actual, slack)):
            return None
        # Stock's max pool makes the least float of a window of NaN. A sum of those overflows or
        # not, depending on its order.
        if "NaN or Inf" in problem and self.pools_only_nan(feeds):
            return None
        # A max pool sends its gradient to the largest value, which rounding picks in a near tie.
        if problem.startswith("gradients/") and self._pools_a_near_tie(feeds):
            print(f"seed {self.seed}: a near tie in a max pool; {problem}")
            return None
        if cause := self._fault_of_tensorflow(graph_def, feeds, lambda ys: not first(ys, slack)):
            seen[cause] += 1
            print(f"seed {self.seed}: {cause}; {problem}")
            return None
        # A badly conditioned graph is judged by stock's own error, where it runs in float64, and by
        # how far stock moves with the last bits of its inputs.
        answers = [
            outputs for outputs, _ in self._reference([self._nudged(feeds) for _ in range(4)])
        ]
        # What follows a lookup does not depend on those, so the last bits of the weights move too.
        answers += run_reference(self._with_nudged_weights(), self.outputs, [feeds], self.setup)
        if wide := in_float64(self.graph_def):
            (exact,) = run_reference(wide, self.outputs, [feeds], self.setup)
            answers += [[t.astype(np.float32) for t in exact]] if isinstance(exact, list) else []
        for outputs in answers:
            moved = (difference(a, b).largest_error for a, b in zip(expected, outputs, strict=True))
            slack = [max(old, noise + 10 * new) for old, new in zip(slack, moved, strict=True)]
        seen["badly conditioned"] += 1
        print(f"seed {self.seed}: badly conditioned; {problem}")
        return first(actual, slack) and problem

    def _pools_a_near_tie(self, feeds):
        """Whether, in stock, a window's runner-up is just a last bit or two below its maximum."""
        for pool in [node for node in self.graph_def.node if node.op == "MaxPool"]:
            ((x,),) = run_reference(self.graph_def, [f"{pool.input[0]}:0"], [feeds], self.setup)
            window = ([*pool.attr[name].list.i] for name in ("ksize", "strides"))
            patches = tf.image.extract_patches(x, *window, [1] * 4, pool.attr["padding"].s)
            values = patches.numpy().reshape(*patches.shape[:3], -1, x.shape[3])
            gaps = (largest := values.max(3, keepdims=True)) - values
            if ((gaps > 0) & (gaps <= 2 * np.spacing(np.abs(largest)))).any():
                return True
        return False

    def pools_only_nan(self, feeds):
        needed = v1.graph_util.extract_sub_graph(
            self.graph_def, [n.split(":")[0] for n in self.outputs]
        )
        pools = [f"{node.name}:0" for node in needed.node if node.op in ("MaxPool", "MaxPool3D")]
        (pooled,) = run_reference(self.graph_def, pools, [feeds], self.setup)
        return any((t == np.finfo(np.float32).min).any() for t in pooled)

    def _fault_of_tensorflow(self, graph_def, feeds, is_right):
        """The part of TensorFlow without which the same rewritten graph is right.

        That part must also get the original wrong, with one exception. Grappler turns a count's
        division by 41 into a product, and in the original may then hit the whole number by luck.
        """
        stock_is_wrong = not is_right(self._run(self.graph_def, feeds, True))
        regroups = {*self.grower.used} & {*EXACT_LAYERS}
        if (stock_is_wrong or regroups) and is_right(self._run(graph_def, feeds, False)):
            return "Grappler regroups constants, or moves a Relu past a pool that ignores NaN"
        in_plain_mode = functools.partial(
            run_reference, graph_def, self.outputs, [feeds], self.setup
        )
        if STOCK_ONEDNN and stock_is_wrong and is_right(in_plain_mode()[0]):
            return "TensorFlow's oneDNN mode has a wrong kernel for an op that is left stock"
        return None


def compare_with_stock(seeds, training, wanted):
    seen, failures = Counter(), []
    for seed in seeds:
        trial = Trial(seed, training)
        seen.update({*trial.grower.used, *["stale"] * trial.stale})
        for rewrites in trial.settings():
            seen["second rewrite"] += len(rewrites) > 1
            failures += [f"seed {seed}, {problem}" for problem in trial.problems(rewrites, seen)]
    assert not failures, "\n".join(failures)
    assert seen["compared"] > 1.5 * len(seeds) / (1 + NATIVE_ONLY)
    wanted = [*wanted, "second rewrite", *["formula", "program"] * (not NATIVE_ONLY)]
    assert [name for name in wanted if not seen[name]] == []


@seeds(COUNT - COUNT // 4)
def test_random_graphs(seeds):
    wanted = ["convolution", "dense", "pool", "pointwise", "stale", "refused", "not finite"]
    fused = "separable recurrence group-norm attention projections resize transposed-convolution"
    fused += " lookup pairwise-dots factorization siblings fusion memo"
    compare_with_stock(seeds, False, [*wanted, *LAYERS, *([] if NATIVE_ONLY else fused.split())])


@seeds(COUNT // 4)
def test_random_gradients(seeds):
    compare_with_stock(seeds, True, ["convolution-gradient"])
