"""TensorFlow's oneDNN kernels for its quantized ops, which both targets use."""

import functools

from ...graph.families import QUANTIZED_CONVOLUTIONS, QUANTIZED_DEPTHWISE, QUANTIZED_MATMULS
from ...targets.table import EMPTY_UNSAFE, STAYS_STOCK, Row

_TYPES = "Types for which there is a kernel: 8-bit inputs and qint8 weights"
_unsafe = functools.partial(Row, is_heavy=True, native_traits=[EMPTY_UNSAFE])
_stock = functools.partial(Row, is_heavy=True, blocked_note=STAYS_STOCK, native_note=STAYS_STOCK)
ROWS = [
    _unsafe(
        "QuantizeV2",
        None,
        "_Mkl{}",
        "SCALED, half to even, per tensor, ranks 1 to 5, to all of quint8, with a constant "
        "range. In other forms TensorFlow's two kernels give different integers",
    ),
    _unsafe("Dequantize", None, "_Mkl{}", "SCALED, per tensor, ranks 1 to 5, to float32"),
    _unsafe("QuantizedMaxPool", None, "_Mkl{}", "A window and stride of 1 on batch and channels"),
    Row(" ".join(QUANTIZED_CONVOLUTIONS), None, "_Mkl{}", _TYPES, True),
    Row(" ".join(QUANTIZED_MATMULS), None, "_Mkl{}", _TYPES, True),
    _stock("QuantizedAvgPool", None, "_Mkl{}", "TensorFlow's oneDNN kernel rounds differently"),
    _stock(
        " ".join(["QuantizedConcatV2", *QUANTIZED_DEPTHWISE]),
        None,
        "_Mkl{}",
        "The shape function of TensorFlow's oneDNN op is wrong, so a graph that names it cannot "
        "be imported. `TF_ENABLE_ONEDNN_OPTS=1` runs these",
    ),
]
