"""Small decoders in plain TensorFlow, with a choice of spellings for each part."""

import dataclasses

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python.xla import dynamic_update_slice

WORDS = 37
CHOICES = {
    "cache": ["stacked", "apart", "appended", "grown", "grown by head"],
    "norm": ["rms", "layer", "one plus", None],
    "rotation": ["halves", "alternating", None],
    "mask": ["where", "both", "added"],
    "gated": [True, False],
    "live": [True, False],
    "tied": [True, False],
    "in_bfloat16": [True, False],
    "group": [1, 3],
    "heads": [1, 2],
    "size": [2, 8, 22],
    "cap": [0, 0, 3.0],
    "length": [5, 9, 70],
    "beams": [1, 1, 3],
}


@dataclasses.dataclass
class Decoder:
    """One layer. A call gives the tokens, and the sum of all logits that chose one."""

    cache: str = "stacked"
    norm: str | None = "rms"
    rotation: str | None = "halves"
    mask: str = "both"
    gated: bool = True
    live: bool = True
    tied: bool = False
    in_bfloat16: bool = False  # the weights are float32, but have only 8 bits of precision
    group: int = 2
    heads: int = 2  # of the keys
    size: int = 8
    cap: float = 0
    length: int = 9
    beams: int = 1  # each row goes on with the cache of one in its group, which its token picks
    seed: int = 0

    def __post_init__(self):
        random, width, inner = np.random.default_rng(self.seed), 24, 40
        keys = self.heads * self.size
        shapes = {"table": (WORDS, width), "head": (width, WORDS), "scale": (width,)}
        shapes |= {"q": (width, keys * self.group), "k": (width, keys), "v": (width, keys)}
        shapes |= {"o": (keys * self.group, width), "bias": (inner,)}
        shapes |= {"up": (width, inner), "gate": (width, inner), "down": (inner, width)}
        self.w = {}
        for name, shape in shapes.items():
            array = random.standard_normal(shape, "f") / np.float32(
                shape[0] ** 0.5 if name != "table" else 1
            )
            array = np.float32(tf.cast(array, tf.bfloat16)) if self.in_bfloat16 else array
            self.w[name] = tf.Variable(array) if self.live else array

    def normed(self, x):
        if self.norm == "layer":
            x -= tf.reduce_mean(x, -1, keepdims=True)
        scale = 1 + self.w["scale"] if self.norm == "one plus" else self.w["scale"] * 5
        return (
            x * tf.math.rsqrt(tf.reduce_mean(tf.square(x), -1, True) + 1e-6) * scale
            if self.norm
            else x
        )

    def in_heads(self, x, name, positions=None):
        y = x @ self.w[name]
        y = tf.reshape(y, [tf.shape(x)[0], x.shape[1], y.shape[-1] // self.size, self.size])
        if positions is None or not self.rotation:
            return y
        rates = np.tile(0.5 ** np.arange(self.size // 2, dtype="f"), 2)
        angles = tf.cast(positions, tf.float32)[:, None, None] * rates
        first, second = tf.split(y, 2, -1)
        y = y * tf.cos(angles) + tf.concat([-second, first], -1) * tf.sin(angles)
        return (
            y
            if self.rotation == "halves"
            else tf.reshape(tf.stack(tf.split(y, 2, -1), -1), tf.shape(y))
        )

    def attend(self, q, k, v, visible):
        k, v = (tf.repeat(each, self.group, 2) for each in (k, v))
        scores = tf.einsum("bqhd,bkhd->bhqk", q, k) * self.size**-0.5
        scores = tf.tanh(scores / self.cap) * self.cap if self.cap else scores
        ones = tf.cast(visible, tf.float32)
        scores = (
            scores + (1 - ones) * -1e9 if self.mask == "added" else tf.where(visible, scores, -1e9)
        )
        weights = tf.nn.softmax(scores) * ones if self.mask == "both" else tf.nn.softmax(scores)
        return tf.einsum("bhqk,bkhd->bqhd", weights, v)

    def visible(self, positions):
        return positions[:, None] >= tf.range(self.length)

    def layer(self, ids, caches, start):
        x, rows = tf.gather(self.w["table"], ids), ids.shape[1]
        y, positions = self.normed(x), start + tf.range(rows)
        new = [self.in_heads(y, "k", positions), self.in_heads(y, "v")]
        olds, visible = (
            [caches[:, 0], caches[:, 1]] if self.cache == "stacked" else caches,
            self.visible(positions),
        )
        if self.cache.startswith("grown"):
            axis = 2 if self.cache == "grown by head" else 1
            order = [0, axis, 3 - axis, 3]
            caches = [
                tf.concat([c, tf.transpose(n, order)], axis) for c, n in zip(olds, new, strict=True)
            ]
            seen = [tf.transpose(each, order) for each in caches]
            visible = positions[:, None] >= tf.range(tf.shape(seen[0])[1])
        elif self.cache == "appended" and rows == 1:
            seen = [tf.concat(pair, 1) for pair in zip(olds, new, strict=True)]
            visible = tf.concat([self.visible(positions - 1), [[True]]], 1)
            caches = [dynamic_update_slice(c[:, :-1], c[:, -1:], [0, start, 0, 0]) for c in seen]
        else:
            seen = [
                dynamic_update_slice(*pair, [0, start, 0, 0])
                for pair in zip(olds, new, strict=True)
            ]
            caches = tf.stack(seen, 1) if self.cache == "stacked" else seen
        mixed = self.attend(self.in_heads(y, "q", positions), *seen, visible)
        x += tf.reshape(mixed, [tf.shape(x)[0], rows, self.w["o"].shape[0]]) @ self.w["o"]
        y = self.normed(x)
        hidden = y @ self.w["up"] + self.w["bias"]
        x += (
            tf.nn.silu(y @ self.w["gate"]) * hidden if self.gated else tf.nn.gelu(hidden)
        ) @ self.w["down"]
        return self.normed(x) @ (
            tf.transpose(self.w["table"]) / 5 if self.tied else self.w["head"]
        ), caches

    def watch(self, position, logits):
        """A subclass puts its side effects here."""
        return logits

    def run(self, ids, known):
        """The first `known` columns of the ids are the prompt."""
        batch = ids.shape[0] if ids.shape[0] is not None else tf.shape(ids)[0]
        empty = tf.zeros([batch, self.length, self.heads, self.size])
        caches = tf.stack([empty, empty], 1) if self.cache == "stacked" else [empty, empty]
        shapes = tf.nest.map_structure(lambda x: x.shape, caches)
        if self.cache.startswith("grown"):
            axis = 2 if self.cache == "grown by head" else 1
            caches = [tf.transpose(x[:, :0], [0, axis, 3 - axis, 3]) for x in caches]
            shapes = [
                tf.TensorShape([None if i == axis else n for i, n in enumerate(x.shape)])
                for x in caches
            ]
        _, caches = self.layer(ids, caches, 0)
        if self.cache.startswith("grown"):
            caches = [
                tf.gather(x, tf.range(tf.minimum(known - 1, self.length)), axis=axis)
                for x in caches
            ]

        def step(i, ids, caches, total):
            logits, caches = self.layer(tf.gather(ids, [i - 1], axis=1), caches, i - 1)
            logits = self.watch(i, logits)
            token = tf.argmax(tf.nn.softmax(logits), -1, tf.int32)
            if self.beams > 1:
                sources = tf.range(batch) // self.beams * self.beams + token[:, 0] % self.beams
                sources = tf.minimum(sources, batch - 1)
                caches = tf.nest.map_structure(lambda x: tf.gather(x, sources), caches)
            return i + 1, dynamic_update_slice(ids, token, [0, i]), caches, total + logits[:, 0]

        first = (known, ids, caches, tf.zeros([batch, WORDS]))
        invariants = (known.shape, ids.shape, shapes, first[3].shape)
        return tf.while_loop(lambda i, *_: i < self.length, step, first, invariants)[1:]

    def __call__(self, ids, known):
        ids, _, total = self.run(ids, known)
        return ids, total

    def inputs(self, batch=2, known=3):
        ids = np.random.default_rng(batch).integers(0, WORDS, (batch, self.length), np.int32)
        return tf.constant(ids), tf.constant(known)
