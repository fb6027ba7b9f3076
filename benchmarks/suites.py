"""The workloads, and the suites that say who runs which and what is compared."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any, NamedTuple

_IMAGES = "ResNet50 MobileNetV2 DenseNet121 InceptionV3 EfficientNetB0 MobileNetV3Small Encoder"
_SERVED = "lstm gru tcn unet atrous_pyramid convnext"
_RANKING = "dlrm deepfm mmoe two_tower"
_TRANSFORMERS = "DebertaV2 XLNet GPTJ Swin MobileViT"
_TRAINING = "transformer_encoder small_gpt lstm mlp unet small_cnn"
_HAND_WRITTEN = "conformer graph_attention diffusion"

# The module, the function and the arguments that build each workload.
WORKLOADS: dict[str, tuple[Any, ...]] = {
    **{name: ("workload", "sample", name) for name in (*_IMAGES.split(), "ResNet50V2")},
    **{name: ("workload", "sample", name, [1]) for name in ("MLP", "Small")},
    **{name: ("served", name) for name in _SERVED.split()},
    **{name: ("ranking", "serving", name) for name in _RANKING.split()},
    **{name: ("architectures", "from_transformers", name) for name in _TRANSFORMERS.split()},
    **{name: ("architectures", name) for name in _HAND_WRITTEN.split()},
    "sparse_dcn": ("ranking", "sparse_dcn"),
    "hf_minilm": ("pretrained", "embedder", "sentence-transformers/all-MiniLM-L6-v2"),
    "hf_distilbert": ("pretrained", "embedder", "distilbert/distilbert-base-uncased"),
    **{f"hf_{name}": ("pretrained", name) for name in ("resnet", "whisper_encoder", "t5_generate")},
    **{f"dlrm_{name}": ("ranking", "training", name) for name in ("sgd", "adagrad", "adam")},
    **{f"train_{n}": ("training", "workload", n) for n in (*_TRAINING.split(), "normed_stack")},
    "train_distilbert": ("fine_tuning", "distilbert", False),
    "train_distilbert_lora": ("fine_tuning", "distilbert", True),
    "fit_ResNet20": ("workload", "fitting", "ResNet20", 32),
    "fit_MobileNetV2": ("workload", "fitting", "MobileNetV2", 32, (96, 96, 3)),
    "fit_MLP": ("workload", "fitting", "MLP", 256),
}


def build(name: str, **options: Any) -> Any:
    """Each process gets the same weights, since they are seeded."""
    import keras

    keras.utils.set_random_seed(0)
    module, function, *arguments = WORKLOADS[name]
    return getattr(import_module(module), function)(*arguments, **options)


class Suite(NamedTuple):
    """The first contender gives the expected outputs, and its time is shown.

    Each column is the speed of a contender over the fastest of some others, which "|" separates.
    Times that "+" separates are added.
    """

    workloads: str
    contenders: Sequence[str]
    columns: Mapping[str, tuple[str, str]]
    most_examples: int = 2


_PEERS = ["OpenVINO", "ONNX Runtime", "LiteRT"]
_TRAINING_PEERS = ["XLA", "JAX", "PyTorch"]
_INT8_PEERS = ["OpenVINO int8", "ONNX Runtime int8"]
_OVER_STOCK = {name: (name, "stock") for name in (*_PEERS, "frozen", "live")}
_OVER_PEERS = {"frozen / best peer": ("frozen", "|".join(_PEERS))}
_AGAINST_PEERS = ["stock", *_OVER_STOCK], _OVER_STOCK | _OVER_PEERS

SUITES = {
    "images": Suite(_IMAGES, *_AGAINST_PEERS),
    "served": Suite(
        f"hf_minilm hf_distilbert hf_whisper_encoder hf_t5_generate {_SERVED}", *_AGAINST_PEERS
    ),
    "architectures": Suite(f"{_TRANSFORMERS} {_HAND_WRITTEN}", *_AGAINST_PEERS),
    "ranking": Suite(f"{_RANKING} sparse_dcn MLP Small", *_AGAINST_PEERS),
    "ways in": Suite(
        "dlrm deepfm mmoe lstm Small",
        "stock,frozen,enable,empty call,stock session,session,empty session".split(","),
        {
            "enable / stock": ("enable", "stock"),
            "enable / decorator": ("enable", "frozen+empty call"),
            "session / stock": ("session", "stock session"),
            "session / decorator": ("session", "frozen+empty session"),
        },
    ),
    "precision": Suite(
        "ResNet50 ResNet50V2 MobileNetV2 InceptionV3 Encoder hf_resnet hf_minilm hf_distilbert",
        ["frozen", "int8", *_INT8_PEERS, "bfloat16", "OpenVINO bfloat16"],
        {
            "int8 / float32": ("int8", "frozen"),
            "int8 / best peer": ("int8", "|".join(_INT8_PEERS)),
            "bfloat16 / float32": ("bfloat16", "frozen"),
            "bfloat16 / OpenVINO": ("bfloat16", "OpenVINO bfloat16"),
        },
        most_examples=1,
    ),
    "training": Suite(
        " ".join(f"train_{name}" for name in (*_TRAINING.split(), "normed_stack")),
        ["stock", *_TRAINING_PEERS, "enable"],
        {
            **{name: (name, "stock") for name in (*_TRAINING_PEERS, "enable")},
            "enable / best peer": ("enable", "|".join(["stock", *_TRAINING_PEERS])),
        },
    ),
    "fine-tuning": Suite(
        "train_distilbert train_distilbert_lora",
        ["stock", "PyTorch", "enable"],
        {
            **{name: (name, "stock") for name in ("PyTorch", "enable")},
            "enable / PyTorch": ("enable", "PyTorch"),
        },
    ),
    "more training": Suite(
        "fit_ResNet20 fit_MobileNetV2 fit_MLP dlrm_sgd dlrm_adagrad dlrm_adam",
        ["stock", "enable", "live"],
        {"enable": ("enable", "stock"), "decorator": ("live", "stock")},
    ),
}
