"""The layers that random graphs are made of."""

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1
CHANNELS = [1, 3, 8, 11, 16, 19, 35]
KEEP_ZERO = [
    *(tf.identity, tf.nn.relu, tf.abs, tf.tanh, tf.nn.gelu, lambda x: x * 3.0, lambda x: x + x),
    lambda x: tf.nn.max_pool2d(x, 2, 1, "SAME"),
    lambda x: tf.transpose(x, [0, 2, 1, 3]),
    lambda x: tf.cond(tf.size(x) >= 0, lambda: x * 2, lambda: x),
]
READ_ZERO = [
    *(tf.sign, tf.sqrt, tf.function(lambda x: tf.sign(x), autograph=False)),
    lambda x: tf.math.ceil(x * 1e-2),
    lambda x: tf.cast(x > 0, tf.float32),
    lambda x: tf.cast(tf.cast(x, tf.bool), tf.float32),
    lambda x: tf.math.log(x + 1e-8),
    lambda x: x / (x + 1e-8),
    lambda x: tf.math.divide_no_nan(x, x),
    lambda x: tf.math.l2_normalize(x, -1),
    lambda x: tf.minimum(x * 1e8, 1.0),
]
ACTIVATIONS = [
    *(tf.nn.relu, tf.nn.relu6, tf.nn.elu, tf.tanh, tf.sigmoid, tf.nn.silu, tf.nn.gelu),
    lambda x: tf.nn.leaky_relu(x, 0.3),
    lambda x: tf.nn.gelu(x, approximate=True),
    lambda x: x * tf.nn.relu6(x + 3.0) / 6.0,
    lambda x: tf.maximum(x, 1.5 * x),
]


class Grower:
    """Each layer takes an image and gives one whose channel count is static."""

    def __init__(self, random, x, counts, live=False):
        """`counts` is an image of small whole numbers, on which stock TensorFlow is exact."""
        self.random, self.values, self.counts, self.live = random, [x], counts, live
        self.used = []

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def held(self, array):
        array = np.asarray(array, np.float32)
        return tf.convert_to_tensor(tf.Variable(array)) if self.live else array

    def numbers(self, *shape):
        return self.random.standard_normal(shape).astype(np.float32)

    def noise(self, *shape, fan_in=1):
        return self.held(self.numbers(*shape) / fan_in**0.5)

    def vectors(self, count, size):
        return [self.noise(size) for _ in range(count)]

    def weights(self, *shape):
        return self.noise(*shape, fan_in=np.prod(shape[:-1]))

    def other(self):
        return self.pick(*reversed(self.values))

    def conv(self, x):
        window = self.pick((1, 1), (3, 3), (3, 3), (2, 3), (5, 5), (1, 7), (3, 1))
        padding = self.pick("SAME", "SAME", "VALID", [[0, 0], [1, 0], [2, 1], [0, 0]])
        geometry = self.pick({}, {}, {"strides": 2}, {"strides": (1, 3)}, {"dilations": 2})
        w = self.weights(*window, x.shape[3], self.pick(*CHANNELS))
        return tf.nn.conv2d(x, w, padding=padding, **{"strides": 1, **geometry})

    def depthwise(self, x):
        k, stride = self.pick(3, 2, 5), self.pick(1, 2)
        w = self.noise(k, k, x.shape[3], self.pick(1, 1, 2), fan_in=k * k)
        return tf.nn.depthwise_conv2d(x, w, [1, stride, stride, 1], self.pick("SAME", "VALID"))

    def project(self, x, channels=None):
        channels = channels or self.pick(*CHANNELS)
        return tf.nn.conv2d(x, self.weights(1, 1, x.shape[3], channels), 1, "SAME")

    def dense(self, x):
        w = self.weights(x.shape[3], self.pick(*CHANNELS))
        return self.pick(
            tf.matmul,
            lambda x, w: tf.tensordot(x, w, 1),
            lambda x, w: tf.einsum("abcd,de->abce", x, w),
        )(x, w)

    def affine(self, x):
        c = x.shape[3]
        operand = self.noise(*self.pick((c,), (), (1, 1, 1, c), (1,)))
        return self.pick(
            tf.add, tf.subtract, tf.multiply, lambda x, k: k - x, lambda x, k: x / (1 + k * k)
        )(x, operand)

    def batch_norm(self, x):
        scale, offset, mean, variance = self.vectors(4, x.shape[3])
        return v1.nn.fused_batch_norm(x, scale, offset, mean, 0.5 + variance**2, is_training=False)[
            0
        ]

    def activation(self, x):
        return self.pick(*ACTIVATIONS)(x)

    def pad(self, x):
        return tf.pad(
            x, [[0, self.pick(0, 0, 1)], [self.pick(1, 0, 3), 1], [0, self.pick(1, 2)], [0, 0]]
        )

    def pool(self, x):
        pool = self.pick(tf.nn.max_pool2d, tf.nn.avg_pool2d)
        return pool(x, self.pick(2, 3, 1), self.pick(1, 2), self.pick("SAME", "VALID"))

    def binary(self, x):
        y = self.other()
        if y.shape[3] not in (1, x.shape[3]):
            y = self.project(y, x.shape[3])
        y = self.pick(lambda: y, lambda: y, lambda: y[:, :1], lambda: y[:1, :, :1])()
        op = self.pick(
            tf.add, tf.add, tf.subtract, tf.multiply, tf.maximum, tf.math.squared_difference
        )
        return op(*self.pick((x, y), (y, x)))

    def residual(self, x):
        return self.pick(tf.add, lambda a, b: tf.add_n([a, b, b]))(self.project(x, x.shape[3]), x)

    def excite(self, x):
        squeezed = self.pick(tf.reduce_mean, tf.reduce_max)(x, [1, 2], keepdims=True)
        return x * tf.sigmoid(self.project(squeezed, x.shape[3]))

    def concat(self, x):
        axis = self.pick(-1, 3, 1, -2, 0)
        return tf.concat([x, self.project(x) if axis in (-1, 3) else tf.tanh(x)], axis)

    def layer_norm(self, x):
        mean, variance = tf.nn.moments(x, [-1], keepdims=True)
        return tf.nn.batch_normalization(x, mean, variance, *self.vectors(2, x.shape[3]), 0.1)

    def bottleneck(self, x):
        wide = self.activation(self.project(x, self.pick(19, 700)))
        return self.project(self.activation(self.depthwise(wide)))

    def downsample(self, x):
        y = self.activation(self.project(self.conv(x), x.shape[3]))
        if self.pick(True, False):
            return tf.nn.avg_pool2d(self.project(y), 2, 2, self.pick("SAME", "VALID"))
        return tf.nn.conv2d(y, self.weights(1, 1, x.shape[3], 5), 2, self.pick("SAME", "VALID"))

    def attention(self, x):
        scores = (
            tf.einsum("btnh,bsnh->bnts", *(x @ self.weights(x.shape[3], 8) for _ in "qk")) * 0.3
        )
        return tf.einsum("bnts,bsnh->btnh", tf.nn.softmax(scores), x)

    def stock(self, x):
        return self.pick(
            tf.sin, tf.identity, tf.nn.softmax, lambda x: tf.transpose(x, [0, 2, 1, 3])
        )(x)

    def channels_first(self, x):
        y = tf.transpose(self.project(x), [0, 3, 1, 2])
        y = self.activation(y * self.noise(*self.pick((y.shape[1], 1, 1), (), (1,))))
        y = self.pick(lambda: y, lambda: tf.concat([y, y], self.pick(1, -1)), lambda: y + y)()
        return tf.transpose(y, [0, 2, 3, 1])

    def two_transposes(self, x):
        first, second = (self.pick([0, 2, 1, 3], [0, 3, 1, 2], [0, 2, 3, 1]) for _ in range(2))
        moved = tf.transpose(x, first)
        y = tf.transpose(moved, second)
        if [first[axis] for axis in second][
            3
        ] != 3:  # the layers that follow need the channels last
            y = tf.transpose(tf.sin(y), np.argsort([first[axis] for axis in second]))
        return self.pick(lambda: y, lambda: y + tf.transpose(moved, np.argsort(first))[:, :1, :1])()

    def late_bias(self, x):
        y, bias = self.project(x, x.shape[3]), self.noise(x.shape[3])
        return self.pick(lambda: (y + x) + bias, lambda: y + (bias + x))()

    def zeros_read(self, x):
        """A window of zeros must sum to exactly zero, through any ops that keep it so."""
        k, wide = self.pick(3, 3, 5), self.pick(19, 35)
        y = tf.pad(
            tf.square(tf.tanh(self.project(x, wide))) + 0.5, [[0, 0], [0, 2], [7, 0], [0, 0]]
        )
        for _ in range(self.pick(1, 1, 2)):
            w = self.held(np.abs(self.numbers(k, k, wide, wide)) / (k * k * wide))
            y = self.pick(*KEEP_ZERO)(tf.nn.conv2d(tf.identity(y), w, 1, "SAME"))
        return self.pick(*READ_ZERO)(y)

    def counts_read(self, _):
        """Sums of whole numbers are exact, and so is what is decided from them."""
        k, wide = self.pick(3, 3, 5, 1), self.pick(3, 35)
        ones = self.held(np.ones((k, k, self.counts.shape[3], wide)))
        y = self.pick(
            lambda: tf.nn.conv2d(self.counts, ones, 1, "SAME"),
            lambda: tf.nn.conv2d(self.counts, ones, 1, "SAME") / self.held(self.pick(3, 7, 41)),
            lambda: (tf.nn.conv2d(self.counts, ones, 1, "SAME") - self.held(3)) * self.held(0.3),
            lambda: tf.nn.avg_pool2d(self.counts, self.pick(3, 7), 1, "SAME"),
        )()
        return self.pick(
            lambda y: tf.floor(y) / 50,
            lambda y: tf.cast(y >= 1, tf.float32),
            lambda y: tf.cast(tf.equal(y, 0), tf.float32),
            lambda y: tf.cast(tf.cast(y, tf.int32) % 2, tf.float32),
        )(y)

    def epsilon(self, _):
        saturated = self.pick(tf.tanh, lambda y: tf.clip_by_value(y, -1, 1))(self.counts * 20 - 30)
        y = (saturated + self.held(1)) * self.held(self.pick(0.5, 0.3)) + self.held(1e-8)
        return self.pick(tf.math.log, lambda y: 1e-4 * tf.math.rsqrt(y))(y)

    def offset(self, _):
        """A large mean, which stock TensorFlow takes away before it loses anything."""
        size, c = self.pick(1e3, 3e4, 1e6), self.counts.shape[3]
        y, mean = self.counts + size, self.held(np.full(c, size))
        y = self.pick(
            lambda: y,
            lambda: tf.nn.conv2d(y, self.held(np.eye(c)[None, None]), 1, "SAME"),
            lambda: y @ self.held(np.eye(c)),
            lambda: tf.nn.max_pool2d(y, 2, 1, "SAME"),
        )()
        scale, bias, spread = self.vectors(3, c)
        whole = self.held(np.round(2 * self.numbers(c)))  # so that stock's product is exact
        return self.pick(
            lambda: (y - mean) * scale,
            lambda: (y - mean) + bias,
            lambda: (mean - y) * scale + bias,
            lambda: y * whole + (bias - mean * whole),
            lambda: v1.nn.fused_batch_norm(y, scale, bias, mean, 1 + spread**2, is_training=False)[
                0
            ],
        )()

    def masked_attention(self, x):
        """Any of the parts may have a size of 1, and be widened by another."""

        def narrowed(y):
            return self.pick(y, y, y[:1], y[:, :1], y[:, :, :1])

        q, k, v = (self.project(x, 8) for _ in range(3))
        grid = tf.matmul(v, v, transpose_b=True)
        masks = [self.pick(grid, grid[..., :1], narrowed(grid)) for _ in range(3)]
        scores = tf.matmul(narrowed(q), narrowed(k), transpose_b=True) * 0.3
        scores = self.pick(scores, scores + tf.tanh(masks[0]))
        scores = self.pick(scores, tf.where(masks[1] < 1e30, scores, -1e9))
        weights = tf.nn.softmax(scores)
        return tf.matmul(self.pick(weights, weights * tf.tanh(masks[2])), v)

    def high_rank(self, x):
        extra = self.pick(1, 2, 4, 9)
        y = self.project(x)
        channels = y.shape[3]
        for _ in range(extra):
            y = tf.expand_dims(y, 1)
        w = self.weights(channels, channels)
        y = self.pick(
            lambda: tf.nn.softmax(y),
            lambda: tf.matmul(tf.matmul(tf.tanh(y), tf.tanh(y), transpose_b=True), y),
            lambda: tf.einsum("...ab,...cb,...cd->...ad", tf.tanh(y), tf.tanh(y), y),
            lambda: tf.nn.relu(y @ w + self.noise(channels)),
            lambda: tf.einsum("...a,ab->...b", y, w) * self.noise(channels),
            lambda: tf.concat([y * self.noise(channels) + 1, y], -1),
        )()
        return tf.squeeze(y, [*range(1, extra + 1)])

    def volume(self, x):
        w = self.weights(self.pick(1, 2), 3, 3, x.shape[3], 8)
        y = tf.nn.conv3d(x[:, None], w, [1] * 5, "SAME")
        scale, offset, mean, spread = self.vectors(4, 8)
        statistics = {
            "mean": mean,
            "variance": 1 + spread**2,
            "is_training": self.pick(True, False),
        }
        return self.pick(
            lambda: tf.raw_ops.FusedBatchNormV3(
                x=y, scale=scale, offset=offset, epsilon=0.1, data_format="NDHWC", **statistics
            )[0],
            lambda: tf.nn.max_pool3d(tf.nn.relu(y + offset), (1, 2, 2), 1, "VALID"),
        )()[:, 0]

    def sequence(self, x):
        k, rate = self.pick(1, 2, 3), self.pick(1, 2, 5)
        w, y = self.weights(k, x.shape[3], self.pick(*CHANNELS)), x[:, 0]
        y = self.pick(y, tf.pad(y, [[0, 0], [(k - 1) * rate, 0], [0, 0]]))
        y = tf.nn.convolution(y, w, padding=self.pick("SAME", "VALID"), dilations=rate)
        return self.activation(y + self.noise(y.shape[2]))[:, None]

    def atrous(self, x):
        y = self.pick(lambda: x, lambda: self.project(x, 35))()
        w = self.weights(3, self.pick(1, 3), y.shape[3], self.pick(*CHANNELS))
        return tf.nn.atrous_conv2d(y, w, self.pick(2, 6, 11), self.pick("SAME", "SAME", "VALID"))

    def transposed(self, x):
        k, stride, channels = self.pick(1, 2, 3, 4), self.pick(1, 2, 3), self.pick(*CHANNELS)
        size = tf.raw_ops.Shape(input=x)
        shape = [size[0], size[1] * stride, size[2] * stride, channels]
        w = self.noise(k, k, channels, x.shape[3], fan_in=k * x.shape[3])
        return tf.nn.conv2d_transpose(x, w, shape, stride) + self.noise(channels)

    def resize(self, x):
        size = self.pick([3, 5], [1, 1], [12, 9])
        return self.pick(
            lambda: tf.image.resize(x, size, self.pick("bilinear", "nearest")),
            lambda: v1.image.resize_bilinear(x, size, self.pick(True, False)),
            lambda: tf.ensure_shape(
                tf.repeat(tf.repeat(x, 2, 1), self.pick(1, 3), 2), [None] * 3 + x.shape[3:]
            ),
        )()

    def group_norm(self, x):
        y, size = self.project(x, 12), tf.raw_ops.Shape(input=x)
        groups = self.pick((12,), (3, 4), (1, 12))
        grouped = tf.reshape(y, [size[0], size[1], size[2], *groups])
        mean, variance = tf.nn.moments(grouped, [1, 2, 4][: 1 + len(groups)], keepdims=True)
        vectors = self.noise(*groups), self.noise(*self.pick(groups, (1,)))
        normed = tf.nn.batch_normalization(grouped, mean, variance, *vectors, 0.1)
        return self.activation(tf.reshape(normed, tf.raw_ops.Shape(input=y)))

    def rms_norm(self, x):
        return x * tf.math.rsqrt(tf.reduce_mean(x * x, -1, True) + 0.1) * self.noise(x.shape[3])

    def chain(self, x):
        y = self.pick(x[:1], x[..., :1], x[:, :1], tf.sin(x))
        gate = self.pick(lambda y: tf.exp(-tf.abs(y)), lambda y: tf.math.log(y * y + 1), tf.nn.elu)
        return tf.minimum(gate(y) * x, tf.sqrt(x * x + 1)) - tf.tanh(y)

    def folded_heads(self, x):
        batch, heads, length = tf.unstack(tf.raw_ops.Shape(input=x)[:3])
        q, k, v = (tf.reshape(self.project(x, 8), [batch * heads, length, 8]) for _ in range(3))
        scores = tf.matmul(q, k, transpose_b=True) * 0.3
        seen = tf.linalg.band_part(tf.fill(tf.raw_ops.Shape(input=scores)[1:], True), -1, 0)
        weights = tf.nn.softmax(self.pick(scores + 1e-9, tf.where(seen, scores, -1e9)))
        return tf.reshape(weights @ v, [batch, heads, length, 8])

    def grouped_heads(self, x):
        batch, length = tf.unstack(tf.raw_ops.Shape(input=x)[:2])
        q, k, v = (
            tf.reshape(self.project(x[:, :, :1], 4 * n), [batch, length, n, 4]) for n in (6, 2, 2)
        )
        scores = tf.einsum("btkgh,bskh->bkgts", tf.reshape(q, [batch, length, 2, 3, 4]), k) * 0.3
        weights = tf.nn.softmax(self.pick(scores, scores + x[:, None, None, None, :, 0, 0]))
        return tf.reshape(tf.einsum("bkgts,bskh->btkgh", weights, v), [batch, length, 6, 4])

    def recurrent(self, x):
        units, steps = self.pick(*CHANNELS), tf.transpose(x[:, 0], [1, 0, 2])
        w, u = self.weights(x.shape[3], 2 * units), self.weights(units, 2 * units)
        count, batch = tf.unstack(tf.raw_ops.Shape(input=steps)[:2])
        items = tf.TensorArray(tf.float32, count).unstack(self.pick(steps, tf.reverse(steps, [0])))

        def step(i, h, outputs):
            gate, new = tf.split(items.read(i) @ w + h @ u, 2, 1)
            h = tf.sigmoid(gate) * (h - tf.tanh(new)) + tf.tanh(new)
            return i + 1, h, outputs.write(i, h)

        first = tf.zeros([batch, units])
        start = 0, first, tf.TensorArray(tf.float32, count, element_shape=first.shape)
        _, last, outputs = tf.while_loop(lambda i, *_: i < count, step, start)
        return tf.transpose(outputs.stack(), [1, 0, 2])[:, None] + last[:, None, None]

    def lookup(self, x):
        """Features of the whole numbers in `counts`."""
        ids, width = tf.cast(self.counts, self.pick(tf.int32, tf.int64)), self.pick(*CHANNELS)
        table = tf.Variable(self.numbers(5, width)) if self.live else self.numbers(5, width)
        flat = tf.reshape(ids, [-1])

        def bags():
            lengths = tf.fill([tf.size(ids[..., 0])], ids.shape[3])
            splits = tf.concat([[0], tf.cumsum(lengths)], 0)
            ragged = tf.RaggedTensor.from_row_splits(flat, splits, validate=False)
            rows = tf.reduce_mean(tf.nn.embedding_lookup(table, ragged), 1)
            return tf.reshape(rows, tf.concat([tf.shape(ids)[:3], [width]], 0))

        features = [
            lambda: tf.nn.embedding_lookup(table, ids[..., -1], self.pick(None, 1.5)),
            lambda: self.pick(tf.reduce_sum, tf.reduce_mean)(tf.gather(table, ids % 3), 3),
            lambda: tf.gather(table, tf.raw_ops.Bucketize(input=ids[..., 0], boundaries=[1.0])),
            lambda: self.counts,
            bags,
        ]
        y = tf.concat([self.pick(*features)() for _ in range(self.pick(1, 2, 4))], -1)
        return tf.ensure_shape(y, [None, None, None, y.shape[-1]])

    def interact(self, x):
        width, count = self.pick(1, 5, 17), self.pick(1, 3, 6)
        rows = tf.reshape(x, [-1, x.shape[3]])
        towers = [tf.tanh(rows @ self.weights(x.shape[3], width)) for _ in range(count)]
        fields = tf.stack(towers, 1)
        dots = tf.reshape(tf.matmul(fields, fields, transpose_b=True), [-1, count * count])
        y = self.pick(
            tf.gather(dots, self.random.integers(0, count * count, 4), axis=1),
            0.5 * (tf.square(tf.reduce_sum(fields, 1)) - tf.reduce_sum(fields * fields, 1)),
        )
        shaped = tf.reshape(y, tf.concat([tf.shape(x)[:3], y.shape[1:]], 0))
        return tf.ensure_shape(shaped, [None, None, None, y.shape[1]])

    def masked_fill(self, x):
        """Missing cells hold a fill value, and all that they reach is masked or cropped."""
        k, wide = self.pick(3, 3, 5), self.pick(19, 35)
        fill = self.pick(-9999.0, -32768.0, 1e20, -3e38 / 1e3)
        y = tf.pad(tf.tanh(self.project(x, wide)), [[0, 0], [0, k], [0, k], [0, 0]])
        y = tf.pad(y, [[0, 0], [0, 0], [2, 0], [0, 0]], constant_values=fill)
        y = tf.nn.conv2d(y, self.weights(k, k, wide, wide), 1, "SAME")
        reached = 2 + k // 2
        is_kept = tf.range(tf.raw_ops.Shape(input=y)[2])[:, None] >= reached
        return self.pick(lambda: y[:, :, reached:], lambda: tf.where(is_kept, y, 0.0))()

    def checked(self, x):
        """Ops that refuse some sizes, where a rewrite might answer instead."""
        y, size = self.project(x, 6), tf.raw_ops.Shape(input=x)
        width = self.pick(4, 7, 9)
        return self.pick(
            lambda: self.dense(tf.reshape(y, [size[0], 1, 1, self.pick(4, 7, 9) * width * 6])),
            lambda: tf.reshape(tf.reshape(y, [-1, 4]), [size[0], size[1], size[2], 6]),
            lambda: tf.reshape(tf.tanh(y), [size[0], -1, 1, 6]),
            lambda: tf.tanh(tf.add_n([y, self.project(self.counts, 6)])) * y,
            lambda: y * tf.cast(tf.shape(y[..., :1] + self.counts[..., :1])[1], tf.float32),
            lambda: self.dense(tf.squeeze(y, [1])[:, None]),
        )()

    def saturated(self, _):
        """A logarithm of what is left when a curve cancels."""
        z = self.counts @ self.weights(self.counts.shape[3], 8) * 6
        return self.pick(
            lambda: tf.math.log((tf.tanh(z) + 1) * 0.5 + 1e-8),
            lambda: tf.math.log(tf.maximum(tf.sigmoid(z + 0.01) - tf.sigmoid(z - 0.01), 1e-12)),
            lambda: tf.math.log(1 - tf.square(tf.tanh(z)) + 1e-6),
        )()

    def moved(self, x):
        """Views and joins that keep the channels, which a fusion takes."""
        c = x.shape[3]
        halves = tf.reshape(tf.concat([x, -x], -1), [*tf.unstack(tf.shape(x)[:3]), 2, c])
        shuffled = tf.reshape(
            tf.transpose(halves, [0, 1, 2, 4, 3]), [*tf.unstack(tf.shape(x)[:3]), 2 * c]
        )
        return self.pick(
            shuffled[..., c:] * shuffled[..., :c],
            tf.roll(x, [1, -2], [1, 2]) + tf.reverse(x, [3]),
            x - tf.reduce_max(x, self.pick(1, 3), keepdims=True) * 0.5,
        )

    def scored_attention(self, x):
        """Scores that only a fusion can compute: capped, or with a term for each offset."""
        q, k = self.project(x, 8), self.project(x, 8)
        scores = tf.einsum("bhic,bhjc->bhij", q, k) / 3
        places = tf.range(tf.shape(x)[2])
        offsets = tf.clip_by_value(places[:, None] - places, -2, 2) + 2
        by_offset = tf.einsum("bhic,bhrc->bhir", q, k[:, :, :1] * self.noise(5, 8))
        relative = tf.gather(by_offset, tf.broadcast_to(offsets, tf.shape(scores)), batch_dims=3)
        scores = self.pick(2 * tf.tanh(scores / 2), scores + relative)
        return tf.einsum("bhij,bhjc->bhic", tf.nn.softmax(scores), x)

    def messages(self, x):
        """Each example hears from the one before it, and from the first."""
        count = tf.shape(x)[0]
        senders = tf.concat([tf.maximum(tf.range(count) - 1, 0), tf.zeros([count], tf.int32)], 0)
        receivers = tf.tile(tf.range(count), [2])
        return tf.math.unsorted_segment_sum(tf.tanh(tf.gather(x, senders)), receivers, count)

    def known(self, x):
        """A table that follows from a size, and a kernel that follows from weights."""
        c = x.shape[3]
        table = tf.sin(tf.cast(tf.range(tf.shape(x)[2]), tf.float32)[:, None] * self.noise(c))
        return (x + table) @ (self.weights(c, c) + self.weights(c, 2) @ self.weights(2, c))

    def known_condition(self, x):
        is_odd = tf.equal(tf.shape(x)[3] % 2, 1)
        return tf.cond(is_odd, lambda: tf.tanh(x), lambda: tf.concat([x[..., 1:], x[..., :1]], -1))

    def decoded(self, x):
        pixels = tf.cast(self.counts * 80, tf.uint8)
        return tf.image.resize(self.pick(pixels, tf.cast(pixels, tf.float32)), (5, 11)) / 255

    def layers(self):
        return (
            [self.conv] * 3
            + [self.activation, self.affine] * 2
            + [getattr(self, name) for name in LAYERS]
        )

    def grow(self):
        layers = self.layers()
        x = self.pick(self.values[-1], self.values[-1], self.values[-1], self.other())
        after = [self.other()] if self.random.integers(10) == 0 else []
        with tf.control_dependencies(after):
            try:
                y = (layer := self.pick(*layers))(x)
            except ValueError:  # the static shapes do not fit
                return
        if y.shape[3] is not None:
            self.values.append(y)
            self.used.append(layer.__name__)


EXACT_LAYERS = ["counts_read", "epsilon", "offset", "saturated"]
LAYERS = [
    *EXACT_LAYERS,
    *"depthwise project dense batch_norm pad pool binary residual excite concat layer_norm".split(),
    *"stock bottleneck downsample attention channels_first late_bias zeros_read".split(),
    *"masked_attention high_rank volume sequence atrous transposed resize group_norm".split(),
    *"rms_norm chain folded_heads grouped_heads recurrent lookup interact".split(),
    *"masked_fill checked two_transposes moved scored_attention messages known".split(),
    *"known_condition decoded".split(),
]


class SmoothGrower(Grower):
    """Without corners, where rounding would decide the gradient."""

    def activation(self, x):
        return self.pick(tf.tanh, tf.sigmoid, tf.nn.silu, tf.nn.gelu, tf.square)(x)

    def moments(self, x):
        mean, variance = tf.nn.moments(x, [0, 1, 2])
        return tf.nn.batch_normalization(x, mean, variance, *self.vectors(2, x.shape[3]), 0.1)

    def bias(self, x):
        y = self.conv(x)
        return tf.nn.bias_add(y, self.noise(y.shape[3]))

    def layers(self):
        names = "conv conv activation affine depthwise dense batch_norm pad residual concat "
        names += "layer_norm bottleneck downsample channels_first moments moments bias "
        names += "pool sequence transposed group_norm rms_norm lookup interact"
        return [getattr(self, name) for name in names.split()]
