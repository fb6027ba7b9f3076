"""The op library's kernel for a loss."""

from ...targets.table import kernel

CROSS_ENTROPY = kernel("_MklCrossEntropy", "Sparse softmax cross-entropy, and its gradient")
