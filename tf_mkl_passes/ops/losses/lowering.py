"""The op library's kernel for a loss."""

from ...targets.table import RETIRED_OPS, kernel

SOFTMAX_LOSS = kernel(
    "_MklSoftmaxLoss", "Softmax cross-entropy and its gradient, with the dense layer before it"
)
kernel("_MklCrossEntropy", f"An earlier form of `{SOFTMAX_LOSS}`", RETIRED_OPS)
