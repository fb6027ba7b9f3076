// Takes the long values of a formula through its steps, a block at a time.
#pragma once

#include "compute/formula.h"

namespace mkl {

// Does this for `range`, and adds the last value of each block to `sums` unless that is null. The
// short values must have been computed.
template <typename T>
void Stream(const Context&, const Formula&, const std::vector<Value<T>>& values, const Split& plan,
            Range range, T* sums);

}  // namespace mkl
