"""TensorFlow's own quantized ops."""

from ..family import Family, Stage
from . import lowering, rules

FAMILY = Family(
    "Quantized ops",
    lowering.ROWS,
    rules={Stage.CANONICAL: [rules.own_summand], Stage.SINGLE_OPS: [rules.quantized]},
)
