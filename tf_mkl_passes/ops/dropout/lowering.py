"""The op library's kernel for dropout's mask."""

from ...targets.table import kernel

DROPOUT_MASK = kernel("_MklDropoutMask", "[Dropout's mask](training.md#dropout), from stock's bits")
