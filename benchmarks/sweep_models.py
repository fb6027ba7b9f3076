"""Every model of `keras.applications`, and every TensorFlow architecture of `transformers`."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf
from workload import Workload

from tf_mkl_passes.verify.sample_models import sample_input, sample_model

_BATCH, _LENGTH, _IMAGE, _WIDTH = 2, 32, 64, 128
# A config that has one of these settings gets this value.
_SMALL: dict[str, Any] = {
    **dict.fromkeys("hidden_size d_model n_embd emb_dim d_embed".split(), _WIDTH),
    **dict.fromkeys("embedding_size word_embed_proj_dim true_hidden_size".split(), _WIDTH),
    **dict.fromkeys("intermediate_size hidden_dim d_ff d_inner dff ffn_dim".split(), 4 * _WIDTH),
    **dict.fromkeys("encoder_ffn_dim decoder_ffn_dim mlp_dim".split(), 4 * _WIDTH),
    **dict.fromkeys(
        "num_hidden_layers encoder_layers decoder_layers num_decoder_layers".split(), 2
    ),
    **dict.fromkeys(
        "num_attention_heads encoder_attention_heads decoder_attention_heads".split(), 4
    ),
    **dict.fromkeys("d_kv d_head head_dim".split(), _WIDTH // 4),
    **dict.fromkeys("bos_token_id eos_token_id decoder_start_token_id".split(), 2),
    "pad_token_id": 1,
    "vocab_size": 1000,
    "num_key_value_heads": 2,
    "image_size": _IMAGE,
    "rotary_dim": 16,
    "attention_window": 16,
    "use_cache": False,
}
_STAGES = {"depths": [1, 2, 1, 1], "hidden_sizes": [32, 64, 96, 128]}
_AUDIO = {"conv_dim": [64] * 7, "num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 4}
_TWO_TOWERS = {"text_config": {}, "vision_config": {"patch_size": 16, "num_channels": 3}}
# What some architectures need besides. A dict is for a config inside the config.
_SPECIAL: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("convnext", "convnextv2", "resnet"), _STAGES),
    **dict.fromkeys(("hubert", "wav2vec2"), _AUDIO),
    **dict.fromkeys(("blip", "clip"), _TWO_TOWERS),
    "regnet": _STAGES | {"groups_width": 16},
    "cvt": {"depth": [1, 2, 3], "image_size": _IMAGE},
    "data2vec-vision": {"use_relative_position_bias": True},
    "efficientformer": {"depths": [1, 1, 1, 2], "image_size": 224},
    "esm": {"position_embedding_type": "rotary", "mask_token_id": 3},
    "funnel": {"block_sizes": [1, 1, 1], "block_repeats": [1, 1, 1]},
    "groupvit": {
        "text_config": {},
        "vision_config": {"depths": [1, 1, 1], "num_hidden_layers": 3, "patch_size": 8},
    },
    "idefics": {
        "vision_config": {"embed_dim": _WIDTH, "patch_size": 16},
        "perceiver_config": {},
    },
    "layoutlmv3": {"coordinate_size": 24, "shape_size": 16, "input_size": _IMAGE},
    "lxmert": {"l_layers": 1, "x_layers": 1, "r_layers": 1, "visual_feat_dim": _WIDTH},
    "mobilevit": {"image_size": 128, "initializer_range": 0.15},
    "sam": {
        "vision_config": {
            "global_attn_indexes": [1],
            "window_size": 2,
            "output_channels": 128,
            "num_pos_feats": 64,
        },
        "prompt_encoder_config": {"image_embedding_size": 4},
        "mask_decoder_config": {},
    },
    "swiftformer": {"depths": [1, 1, 1, 1]},
    "swin": {
        "depths": [2, 2],
        "num_heads": [3, 6],
        "num_layers": 2,
        "hidden_size": 192,
        "image_size": 56,
    },
    "transfo-xl": {"cutoffs": [100, 500], "mem_len": 16},
    "whisper": {"max_source_positions": 100},
}


def application_names() -> list[str]:
    import keras

    return [name for name in dir(keras.applications) if name[0].isupper()]


def application(name: str) -> Workload:
    model = sample_model(name, input_shape=(96, 96, 3), classes=30)
    if not any(weight.name == "gamma" for weight in model.weights):
        # Without norms, each ReLU would halve the signal's variance until only the biases show.
        for kernel in [weight for weight in model.weights if weight.name == "kernel"]:
            kernel.assign(kernel * 2**0.5)
    signature = [tf.TensorSpec((None, 96, 96, 3), name="x")]
    return Workload(lambda x: model(x), signature, [[sample_input(model, _BATCH)]])


def transformer_names() -> list[str]:
    from transformers.models.auto.modeling_tf_auto import TF_MODEL_MAPPING_NAMES

    return [*TF_MODEL_MAPPING_NAMES]


def _shrink(config: Any, special: Mapping[str, Any]) -> Any:
    for name, value in _SMALL.items():
        own = config.attribute_map.get(name, name)
        if own in vars(config) and not isinstance(getattr(config, own), list):
            setattr(config, own, value)
    for name, value in special.items():
        _shrink(getattr(config, name), value) if isinstance(value, dict) else setattr(
            config, name, value
        )
    return config


def _small_model(kind: str) -> Any:
    import transformers

    def config(kind: str, special: Mapping[str, Any]) -> Any:
        return _shrink(transformers.AutoConfig.for_model(kind), special)

    if kind == "vision-text-dual-encoder":
        towers = config("vit", {}), config("bert", {})
        chosen = transformers.VisionTextDualEncoderConfig.from_vision_text_configs(*towers)
    else:
        chosen = config(kind, _SPECIAL.get(kind, {}))
    chosen.architectures = ["FunnelModel"] if kind == "funnel" else None  # it has two classes
    return transformers.TFAutoModel.from_config(chosen)


def _inputs(model: Any, random: np.random.Generator) -> dict[str, np.ndarray]:
    """The second text of the batch is padded."""
    ids, mask = random.integers(5, 900, (_BATCH, _LENGTH)), np.arange(_LENGTH) < [[_LENGTH], [20]]
    image = getattr(getattr(model.config, "vision_config", model.config), "image_size", _IMAGE)
    shapes = {
        "pixel_values": (3, image, image),
        "input_values": (4000,),
        "visual_feats": (10, _WIDTH),
        "visual_pos": (10, 4),
        "input_features": (80, 200) if model.config.model_type == "whisper" else (100, 80),
    }
    names = {*model.input_signature, model.main_input_name}
    found = {name: random.standard_normal((_BATCH, *shapes[name])) for name in names & {*shapes}}
    found |= dict.fromkeys(names & {"input_ids", "decoder_input_ids"}, ids)
    found |= {"attention_mask": mask} if {"input_ids", "attention_mask"} <= names else {}
    if model.config.model_type == "vit_mae":  # without this, each call hides other patches
        found["noise"] = random.random((_BATCH, (image // model.config.patch_size) ** 2))
    if model.config.model_type == "layoutlmv3":
        found["bbox"] = np.sort(random.integers(0, 900, (_BATCH, _LENGTH, 4)))
    if model.config.model_type == "idefics":
        found["pixel_values"] = found["pixel_values"][:, None]
        found["image_attention_mask"] = np.ones((_BATCH, _LENGTH, 1), int)
    return {k: v.astype("f" if v.dtype.kind == "f" else "i") for k, v in sorted(found.items())}


def _fit_batch_norms(model: Any, run: Callable[[], object]) -> None:
    """Gives each batch norm the statistics of what it gets in one run, with a floor under the
    variance. With fresh ones, activations vanish within a few layers."""

    def fitted(norm: Any, x: Any, **_: Any) -> Any:
        mean, variance = tf.nn.moments(x, [*range(x.shape.rank - 1)])
        norm.moving_mean.assign(mean)
        norm.moving_variance.assign(variance + 0.1 * tf.reduce_mean(variance))
        return type(norm).call(norm, x, training=False)

    with contextlib.ExitStack() as stack:
        for norm in [layer for layer in model.submodules if hasattr(layer, "moving_variance")]:
            stack.enter_context(mock.patch.object(norm, "call", functools.partial(fitted, norm)))
        run()


def transformer(kind: str) -> Workload:
    """Only the batch is unknown, since many of these cannot be traced for an unknown length."""
    model, random = _small_model(kind), np.random.default_rng(0)
    inputs = _inputs(model, random)

    def call(*tensors: Any) -> Any:
        named = dict(zip(inputs, tensors, strict=True))
        outputs = tf.nest.flatten([*model(**named).values()])
        return next(y for y in outputs if y is not None and y.dtype == tf.float32)

    call(*map(tf.constant, inputs.values()))  # this makes the weights
    # Biases start as zeros and matrices as nearly nothing, which would hide many mistakes.
    for weight in [w for w in model.trainable_weights if w.dtype == tf.float32]:
        fan_in = math.prod(weight.shape[:-1]) if weight.shape.rank > 1 else 100
        weight.assign_add(np.float32(random.standard_normal(weight.shape) * 0.5 / fan_in**0.5))
    _fit_batch_norms(model, lambda: call(*map(tf.constant, inputs.values())))
    signature = [tf.TensorSpec((None, *x.shape[1:]), x.dtype, name) for name, x in inputs.items()]
    return Workload(call, signature, [[*inputs.values()]])
