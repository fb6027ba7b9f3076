// A rotary embedding, alone or after a dense layer.
#pragma once

#include "ops/op.h"

namespace mkl {

// Gives x * cosines + [-second half, first half] * sines along the last axis. The last axis but one
// has the heads, which share the two tables. With `interleaves`, the halves then alternate.
Tensor Rotated(const Context&, const Tensor& x, const Tensor& cosines, const Tensor& sines,
               bool interleaves);

}  // namespace mkl
