"""Fails if a C++ file includes from a later layer, or a library that its layer must not see."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

KERNELS = Path(__file__).parents[1] / "tf_mkl_passes" / "kernels"
LAYERS = ["runtime", "simd", "compute", "onednn", "tf_private", "ops", "program", "hook", "preload"]
TENSORFLOW = re.compile(r"(tensorflow|tsl|xla)/")
ONEDNN = re.compile(r"oneapi/|dnnl|onednn/engine\.h")


def problem(layer: str, header: str) -> str | None:
    if TENSORFLOW.match(header):
        is_allowed = LAYERS.index(layer) >= LAYERS.index("tf_private")
        return None if is_allowed else "only the layers from tf_private on may include TensorFlow"
    if ONEDNN.match(header) and layer != "onednn":
        return "only onednn may include oneDNN"
    if ".." in header.split("/"):
        return "an include names its layer, and not a way to it"
    if header.partition("/")[0] in LAYERS[LAYERS.index(layer) + 1 :]:
        return f"that layer comes after {layer}"
    return None


def problems(root: Path) -> Iterator[str]:
    for path in sorted([*root.rglob("*.h"), *root.rglob("*.cc")]):
        name = path.relative_to(root)
        if name.parts[0] not in LAYERS:
            yield f"{name} is in no layer"
            continue
        for header in re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', path.read_text(), re.M):
            if reason := problem(name.parts[0], header):
                yield f"{name} includes {header}: {reason}"


if __name__ == "__main__":
    sys.exit("\n".join(problems(KERNELS)) or None)
