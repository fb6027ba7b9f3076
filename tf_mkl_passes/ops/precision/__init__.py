"""int8 and bfloat16 forms of the layers, and models that arrive in those types."""

from ..decoding import weights
from ..family import Example, Family, Stage, conv
from . import mixed, narrowing, native_bfloat16, prequantized

FAMILY = Family(
    "Lower precisions",
    passes={
        Stage.WIDEN: [mixed.widen],
        Stage.QUANTIZED: [prequantized.take_quantized_ops],
        Stage.PRECISION: [narrowing.apply, weights.keep_exact, weights.pack_kept_weights],
    },
    native_passes={Stage.PRECISION: [native_bfloat16.apply]},
    examples=[Example("_MklNarrowConv _MklDense", lambda x, w: conv(x, w) @ w(8, 5), "int8")],
)
