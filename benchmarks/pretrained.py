"""Models with their published weights, which need the `hf` extra.

Their inputs come with packages: crops of scikit-image's photographs, and sentences of Python's own
documentation. Calibration and checking share no photograph or topic.
"""

import re
import textwrap
from collections.abc import Iterator, Sequence
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import tensorflow as tf
import transformers
from served import noise
from workload import Example, Workload

_PHOTOGRAPHS = (
    "astronaut coffee brick hubble_deep_field camera retina grass clock".split(),
    "chelsea rocket immunohistochemistry coins gravel moon stereo_motorcycle page".split(),
)


def _crops(names: Sequence[str], each: int) -> Iterator[Example]:
    import skimage.data

    random = np.random.default_rng(0)
    for name in names:
        image = getattr(skimage.data, name)()
        image = np.atleast_3d(image[0] if isinstance(image, tuple) else image) * np.ones(3) / 255
        for _ in range(each):
            size = int(min(image.shape[:2]) * random.uniform(0.5, 1))
            y, x = (random.integers(n - size + 1) for n in image.shape[:2])
            crop = tf.image.resize(image[y : y + size, x : x + size], (224, 224), antialias=True)
            normed = (crop.numpy() - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
            yield [np.float32([normed.transpose(2, 0, 1)]).copy()]


def resnet() -> Workload:
    model = transformers.TFResNetForImageClassification.from_pretrained("microsoft/resnet-50")

    def centred_logits(x: Any) -> Any:
        logits = model(x).logits
        return logits - tf.reduce_mean(logits, -1, keepdims=True)

    calibration, unseen = [*_crops(_PHOTOGRAPHS[0], 4)], [*_crops(_PHOTOGRAPHS[1], 8)]
    signature = [tf.TensorSpec(unseen[0][0].shape, name="x")]
    return Workload(centred_logits, signature, unseen[:1], calibration, unseen)


def _sentences() -> list[str]:
    """Of different lengths, so that a batch has padding."""
    lines = textwrap.wrap(tf.function.__doc__ or "", 50)
    return [" ".join(lines[i : 2 * i + 2]) for i in range(8)]


def embedder(name: str) -> Workload:
    encoder = transformers.TFAutoModel.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def mean_of_tokens(ids: Any, mask: Any) -> Any:
        tokens = encoder(input_ids=ids, attention_mask=mask).last_hidden_state
        counted = tf.expand_dims(tf.cast(mask, tf.float32), -1)
        mean = tf.reduce_sum(tokens * counted, axis=1) / tf.reduce_sum(counted, axis=1)
        return tf.math.l2_normalize(mean, axis=-1)

    examples = []
    for batch, length in ((1, 16), (8, 64)):
        fit = {"max_length": length, "padding": "max_length", "truncation": True}
        encoded = tokenizer(_sentences()[:batch], **fit)
        examples.append([np.int32(encoded.input_ids), np.int32(encoded.attention_mask)])
    signature = [tf.TensorSpec([None, None], tf.int32, name) for name in ("ids", "mask")]

    def sentences(keys: Sequence[str], count: int) -> list[Example]:
        text = " ".join(" ".join(topics[key] for key in keys).split())
        found = re.findall(r"(?<=\. )[A-Z][\w ,'-]{40,300}\.", text)
        encoded = [tokenizer([each]) for each in found[:: len(found) // count][:count]]
        return [[np.int32(e.input_ids), np.int32(e.attention_mask)] for e in encoded]

    keys = sorted(topics)
    calibration, unseen = sentences(keys[::2], 32), sentences(keys[1::2], 64)
    return Workload(mean_of_tokens, signature, examples, calibration, unseen, True)


def whisper_encoder() -> Workload:
    encoder = transformers.TFWhisperModel.from_pretrained("openai/whisper-tiny").model.encoder
    signature = [tf.TensorSpec([None, 80, 3000], name="x")]
    examples = [[0.3 * noise((1, 80, 3000))]]
    return Workload(lambda x: encoder(x).last_hidden_state, signature, examples)


def t5_generate() -> Workload:
    model = transformers.TFT5ForConditionalGeneration.from_pretrained("google-t5/t5-small")
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    prompt = f"translate English to German: {_sentences()[3]}"
    ids = np.int32(tokenizer([prompt], max_length=32, truncation=True).input_ids)

    def sixteen_tokens(ids: Any) -> Any:
        return model.generate(ids, attention_mask=tf.ones_like(ids), max_new_tokens=16)

    return Workload(sixteen_tokens, [tf.TensorSpec(ids.shape, tf.int32, "ids")], [[ids]])
