"""Chooses a tensor's int8 quantization from what the samples showed.

Each channel gets a scale of its own, which the next layer takes into its weights. A scale that just
fitted its channel would move all the imbalance there, and leave no room for other inputs. So it
lies between that and the widest channel's, and the exponents below say how near the first.
"""

import numpy as np

from ...base.calibration_state import ChannelStatistics
from .lowering import Quantization

_BEFORE_PRODUCT, _BEFORE_DEPTHWISE, _BEFORE_DENSE = 0.5, 0.75, 0.5
_QUIETEST = 1 / 256  # a channel counts as no smaller than this share of the largest
_SMALLEST = 1e-20


def _between(sizes: np.ndarray, exponent: float) -> np.ndarray:
    largest = max(sizes.max(), _SMALLEST)
    # The samples say nothing about a channel that they never used, such as a rare symbol's.
    sizes = np.where(sizes > 0, sizes, np.median(sizes[sizes > 0]) if sizes.any() else 0)
    return largest * np.maximum(sizes / largest, _QUIETEST) ** exponent


def fixed(statistics: ChannelStatistics, *, by_channel: bool = False) -> Quantization:
    """Returns scales and zero points that cover all the samples and hold zero exactly.

    `by_channel` is for a tensor that a depthwise convolution reads.
    """
    below, above = (np.maximum(x.astype(np.float64), 0) for x in (-statistics.low, statistics.high))
    widths = _between(below + above, _BEFORE_DEPTHWISE if by_channel else _BEFORE_PRODUCT)
    downwards = below.sum() / max((below + above).sum(), _SMALLEST)
    below = below + (widths - below - above) * downwards
    zero_points = np.clip(np.rint(below / widths * 255), 0, 255)
    return Quantization(
        "int8", (widths / 255).astype(np.float32), zero_points.astype(np.float32), widens=True
    )


def for_rows(statistics: ChannelStatistics) -> Quantization:
    """Returns scales and zero points that centre a dense layer's channels and tame outliers.

    Tokens differ too much for one range, so each row still gets its own at run time.
    """
    scales = _between(statistics.deviation, _BEFORE_DENSE).astype(np.float32)
    if (
        not statistics.deviation.max() > 1e-4 * np.abs(statistics.mean).max()
    ):  # as from a single row
        scales = np.ones_like(scales)
    return Quantization(
        "int8", scales, (-statistics.mean / scales).astype(np.float32), dynamic=True
    )
