"""The pattern for `tf.repeat` with one count, which Keras uses to upsample and to share heads."""

from collections.abc import Iterator

from ..graph import sizes
from ..rewriting.patterns import ANY, Match, Op, Pattern, constant, op


def repeat(x: Pattern, name: str, *, kept: bool = False) -> Pattern:
    """Binds (axis, count) to `name`."""

    def step(pattern: Op, part: str) -> Pattern:
        return (pattern.kept() if kept else pattern).named(f"{name} {part}")

    def count(found: Match) -> Iterator[Match]:
        source, result = found.bound[f"{name} start"].inputs[0], found.bound[f"{name} end"].output
        times, before = found.bound[f"{name} times"].ravel().tolist(), [*sizes.of(source)]
        axis = found.bound[f"{name} axis"].item() % (len(before) + 1) - 1
        if axis >= 0 and len(times) == len(before) + 1 and (factor := times.pop(axis + 1)) > 0:
            before[axis] *= factor
            if {*times} == {1} and [*sizes.of(result)] == before:
                yield found.bind(**{name: (axis, factor)})

    widened = step(op("ExpandDims", x, constant(f"{name} axis")), "start")
    tiled = step(op("Tile", widened, constant(f"{name} times")), "tile")
    return step(op("Reshape", tiled, ANY), "end").then(count)
