"""Random chains of the ops that a fusion holds, on tensors of any rank."""

import math

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1
SIZES = [1, 2, 2, 3, 4, 4, 6, 8, 12, 17, 32, 50]
MOST_ELEMENTS = 60_000


class Chain:
    """Each op takes a tensor and the shape that it has in the usual request, and gives a tensor.

    A twin graph with static shapes tells those shapes. In the real one, only the ranks are known.
    """

    def __init__(self, seed, is_static):
        self.random, self.is_static = np.random.default_rng(seed), is_static
        self.feeds, self.used = {}, []

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def axis(self, shape):
        return int(self.random.integers(-len(shape), len(shape)))

    def axes(self, shape):
        count = self.random.integers(1, min(3, len(shape)) + 1)
        return self.random.permutation(len(shape))[:count].tolist()

    def fed(self, array):
        x = v1.placeholder(array.dtype, array.shape if self.is_static else [None] * array.ndim)
        self.feeds[x.name] = array
        return x

    def numbers(self, *shape):
        return self.fed(self.random.standard_normal(shape).astype(np.float32))

    def like(self, shape):
        """Something that broadcasts to the shape, and that may be stored in another order."""
        shape = [self.pick(n, n, 1) for n in shape][self.pick(0, 0, 0, 1) :]
        order = self.pick(np.arange(len(shape)), self.random.permutation(len(shape)))
        return tf.transpose(self.numbers(*(shape[i] for i in order)), np.argsort(order))

    def transpose(self, x, shape):
        return tf.transpose(x, self.random.permutation(len(shape)))

    def reshape(self, x, shape):
        first = self.random.integers(len(shape))
        last = self.random.integers(first, len(shape)) + 1
        count = math.prod(shape[first:last])
        part = self.pick(*(n for n in range(1, 65) if count % n == 0))
        middle = self.pick([count], [part, count // part], [-1, part])
        own = self.pick(tf.shape(x), shape)
        return tf.reshape(x, [*(own[i] for i in range(first)), *middle, *shape[last:]])

    def slice(self, x, shape):
        cuts = [slice(None)] * 3 + [slice(1, None), slice(None, -1), slice(None, None, 2)]
        cuts += [slice(None, None, -1), slice(1, 5), slice(-1, 0, -3), 0, -1]
        return x[(*(self.pick(*cuts) for _ in shape), *[None] * self.pick(0, 0, 1))]

    def window(self, x, shape):
        return tf.slice(
            x, [self.pick(0, n // 2) for n in shape], [self.pick(-1, n // 2) or -1 for n in shape]
        )

    def split(self, x, shape):
        axis = self.axis(shape)
        if shape[axis] % 2:
            return self.pick(tf.unstack(x, shape[axis], axis)[-1], tf.split(x, [1, -1], axis)[1])
        first, second = tf.split(x, 2, axis)
        return self.pick(first * tf.sigmoid(second), tf.concat([-second, first], axis))

    def reverse(self, x, shape):
        return tf.reverse(x, self.axes(shape))

    def tile(self, x, shape):
        return self.pick(
            tf.tile(x, [self.pick(1, 1, 2, 3) for _ in shape]),
            tf.broadcast_to(x, [2, *(3 if n == 1 else n for n in shape)]),
        )

    def join(self, x, shape):
        y, axis = tf.tanh(self.numbers(*shape)), self.axis(shape)
        return self.pick(tf.concat, tf.stack)(self.pick([x, y], [y, x, -x]), axis)

    def pad(self, x, shape):
        paddings = [[self.pick(0, 0, 1), self.pick(0, 0, 2)] for _ in shape]
        return tf.pad(x, paddings, constant_values=self.pick(0, -1.5))

    def roll(self, x, shape):
        axes = self.axes(shape)
        return tf.roll(x, [self.pick(1, -2, 7) for _ in axes], axes)

    def blocks(self, x, shape):
        x = tf.reshape(tf.stack([x, x + 1, x * 2, -x], -1), [1, -1, shape[-1], 4])
        x = tf.nn.depth_to_space(x, 2)
        return self.pick(x, tf.nn.space_to_depth(x * 3, 2))

    def unary(self, x, shape):
        curves = (tf.tanh, tf.nn.relu, tf.abs, tf.sigmoid, tf.nn.leaky_relu, tf.nn.gelu)
        curves += (tf.nn.elu, tf.math.erf, tf.math.erfc, lambda x: x * 0.3 + 1)
        roots = self.pick(tf.sqrt, tf.math.rsqrt, tf.math.reciprocal)
        curves += (lambda x: roots(x * x + 0.5), lambda x: tf.math.divide_no_nan(x, x * x + 1))
        power = self.pick(2, 2, 3)
        return self.pick(*curves, lambda x: tf.tanh(x) ** power)(x)

    def dropout(self, x, shape):
        seed = self.random.integers(1 << 30, size=2)
        return tf.nn.experimental.stateless_dropout(x, self.pick(0.1, 0.5), seed)

    def cross_entropy(self, x, shape):
        if self.pick(True, False, False):
            return tf.nn.softmax_cross_entropy_with_logits(tf.sigmoid(x), x)
        labels = self.fed(self.random.integers(max(shape[-1], 1), size=shape[:-1]).astype("i"))
        if len(shape) > 1 and self.pick(True, False):
            x @= self.random.standard_normal(shape[-1:] * 2, "f")
        return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, x)

    def binary(self, x, shape):
        op = self.pick(tf.add, tf.subtract, tf.multiply, tf.maximum, tf.minimum)
        return op(*self.pick(list, reversed)([x, self.like(shape)]))

    def select(self, x, shape):
        compare = self.pick(tf.less, tf.greater_equal, tf.not_equal)
        mask = compare(self.like(shape), self.pick(0.0, self.like(shape)))
        ones = self.fed(self.random.integers(0, 2, shape[-1:]).astype(self.pick("i1", "i8", "?")))
        mask = self.pick(mask, ~mask | tf.cast(ones, tf.bool), mask & tf.math.is_finite(x))
        return self.pick(
            tf.where(mask, x, self.like(shape)),
            tf.where(mask, -3.0, x),
            x * tf.cast(mask, tf.float32) + tf.cast(ones, tf.float32),
        )

    def reduce(self, x, shape):
        reduce = self.pick(tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_min)
        axes = self.pick([-1], self.axes(shape))
        if self.pick(True, False):
            return x - reduce(x, axes, keepdims=True)
        return reduce(x, axes, keepdims=self.pick(True, False))

    def softmax(self, x, shape):
        def by_hand(x, axis):
            powers = tf.exp(x - tf.reduce_max(x, axis, keepdims=True))
            return powers / tf.reduce_sum(powers, axis, keepdims=True)

        return self.pick(tf.nn.softmax, tf.nn.log_softmax, by_hand)(
            x, self.pick(-1, self.axis(shape))
        )

    def matmul(self, x, shape):
        if len(shape) < 2:
            return x
        flip, width = self.pick(True, False), self.pick(*SIZES)
        batch = [self.pick(n, n, 1) for n in shape[:-2]]
        y = self.numbers(*batch, *[shape[-1], width][:: -1 if flip else 1])
        return tf.matmul(x, y, transpose_b=flip) / max(shape[-1], 1) ** 0.5

    def einsum(self, x, shape):
        own = "abcdefgh"[: len(shape)]
        size = dict(zip(own, shape, strict=True)) | {"x": self.pick(*SIZES), "y": 2}
        roles = {label: self.pick("batch", "own", "own", "summed") for label in own}
        added = self.pick("x", "x", "xy", "")
        other = [*(label for label in own if roles[label] != "own"), *added]
        result = [*(label for label in own if roles[label] != "summed"), *added]
        other, result = ("".join(self.random.permutation(each)) for each in (other, result))
        terms = math.prod(size[label] for label in own if roles[label] == "summed")
        y = self.numbers(*(size[label] for label in other)) / max(terms, 1) ** 0.5
        if self.pick(True, False):
            return tf.einsum(f"{own},{other}->{result}", x, y)
        return tf.einsum(f"{other},{own}->{result}", y, x)

    def attention(self, x, shape):
        if len(shape) < 2:
            return x
        keys = self.pick(9, 17, 40)
        scores = tf.matmul(x, self.numbers(*shape[:-2], keys, shape[-1]), transpose_b=True) / 4
        for _ in range(self.pick(1, 2)):
            scores = self.pick(self.unary, self.binary, self.select)(scores, [*shape[:-1], keys])
        return tf.nn.softmax(scores) @ self.numbers(*shape[:-2], keys, self.pick(*SIZES))

    def gather(self, x, shape):
        axis = self.axis(shape) % len(shape)
        batch = self.pick(0, axis, axis // 2)
        more = self.pick([], [5], [2, 3], [shape[axis]])
        own = [*(self.pick(n, 1) for n in shape[:batch]), *more]
        ids = self.random.integers(0, max(shape[axis], 1), own[::-1]).astype(self.pick("i4", "i8"))
        ids = tf.broadcast_to(
            tf.transpose(self.fed(ids)), tf.constant([*shape[:batch], *more], tf.int32)
        )
        return tf.gather(x, ids, axis=axis, batch_dims=batch)

    def segments(self, x, shape):
        count, rank = self.pick(1, 3, 20), self.pick(1, 1, len(shape))
        ids = self.fed(self.random.integers(-1, count, shape[:rank]).astype(self.pick("i4", "i8")))
        combine = self.pick("sum", "sum", "max", "min")
        result = getattr(tf.math, f"unsorted_segment_{combine}")(x, ids, count)
        return tf.clip_by_value(result, -99.0, 99.0)  # an empty segment has the largest float

    def first(self):
        long = [[self.pick(700, 40_000)], [3, 2500], [1100, 9]]
        usual = [self.pick(*SIZES) for _ in range(self.pick(2, 3, 3, 4))]
        shape = self.pick(*[usual] * 12, *long, [*usual[:-1], 0])
        return self.numbers(*(shape if math.prod(shape) <= MOST_ELEMENTS else shape[:2]))


OPS = [
    *"transpose transpose reshape reshape slice window split reverse tile join pad roll".split(),
    *"blocks unary binary select reduce reduce softmax matmul einsum attention".split(),
    *"gather segments dropout cross_entropy".split(),
]


def _with_gradients(chain, values, shape):
    """Adds the gradient of a loss by each float input, and then all of those as one vector."""
    loss = tf.reduce_sum(values[-1] * chain.numbers(*shape))
    fed = [values[0].graph.get_tensor_by_name(name) for name in chain.feeds]
    found = tf.gradients(loss, [x for x in fed if x.dtype == tf.float32])
    found = [tf.convert_to_tensor(each) for each in found if each is not None]
    return [*values, *found, tf.concat([tf.reshape(each, [-1]) for each in found], 0)]


def random_chain(seed, trains=False):
    """Returns a graph, the names of its values, its feeds, and the ops that it was made of.

    Half of the chains that train have static shapes, since autodiff writes other ops for those.
    """
    shapes, last_shape = [], None
    for is_static in (True, False)[: 1 if trains and seed % 2 else 2]:
        with tf.Graph().as_default() as graph:
            chain = Chain(seed, is_static)
            values = [chain.first()]
            for i in range(chain.pick(2, 4, 6, 9)):
                if is_static:
                    shapes.append(values[-1].shape.as_list())
                shape = shapes[i]
                if None in shape or not 0 < len(shape) <= 6 or math.prod(shape) > 4 * MOST_ELEMENTS:
                    break
                chain.used.append(name := chain.pick(*OPS))
                try:
                    values.append(getattr(chain, name)(values[-1], shape))
                except ValueError:  # the static shapes do not fit
                    return None
            last_shape = values[-1].shape.as_list() if is_static else last_shape
            if trains and None in last_shape:
                return None
            values = _with_gradients(chain, values, last_shape) if trains else values
    return graph.as_graph_def(), [value.name for value in values], chain.feeds, chain.used
