// Where a view's elements lie in a buffer, whatever shape the view is given.
#pragma once

#include <optional>

#include "runtime/dims.h"

namespace mkl {

// A run of `size` indices that lie `stride` apart. A stride of 0 broadcasts.
struct Mode {
  int64_t size, stride;
};

// Nested runs, outermost first, that visit a view's elements in row-major order. A reshape does not
// change that order, so it leaves the modes as they are.
using Modes = std::vector<Mode>;

// The same addresses with the fewest modes.
Modes Simplified(const Modes&);

// The modes of a tensor that is stored with its axes in this order, outermost first.
Modes StoredInOrder(const Dims& dims, const Dims& order);
inline Modes Contiguous(int64_t count) { return Simplified({{count, 1}}); }

// The modes of each axis. There are none if a mode straddles two axes and cannot be cut there.
std::optional<std::vector<Modes>> ByAxis(const Modes&, const Dims& dims);
Modes Joined(const std::vector<Modes>& axes);

// The coarsest shape on each of whose axes every one of these views has a single stride.
std::optional<Dims> CommonShape(const std::vector<const Modes*>& views, int64_t count);
// Those strides, for one of the views.
Dims StridesOver(const Modes&, const Dims& common_shape);

}  // namespace mkl
