// Shapes, and arithmetic on sizes.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "runtime/errors.h"
#include "runtime/small_vector.h"

namespace mkl {

using Dims = SmallVector<int64_t, 5>;

constexpr int64_t DivUp(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t a, int64_t b) { return DivUp(a, b) * b; }

std::string Show(const Dims& dims);

// The number of elements. Throws on a negative size, or on a count that could overflow an index.
int64_t Count(const Dims& dims);

// `dims` with leading ones.
Dims WithRank(Dims dims, size_t rank);
// The shape that two shapes broadcast to.
Dims Broadcast(const Dims& x, const Dims& y);
inline int64_t Channels(const Dims& dims) { return dims.empty() ? 1 : dims.back(); }

}  // namespace mkl
