// Changing the element type of whole matrices.
#pragma once

#include "compute/context.h"
#include "simd/narrow.h"

namespace mkl {

// An output of bytes counts what does not fit in its Clipping, if it has one.
void Requantize(const Context&, const Requantization&);

// Makes bytes of `count` runs of `rows` rows of floats, with the range that each run needs. The
// scales and zero points of `out` apply first. A run that is not finite gets a NaN for its scale.
//
// With an `epsilon` above 0, it is Keras's range: the zero point is 128, and the RowQuantization
// has the inverse of the scale, 127 / (the largest magnitude + epsilon).
void QuantizeDynamically(const Context&, const float* in, int64_t count, int64_t rows,
                         int64_t columns, const TypedMatrix& out, RowQuantization* ranges,
                         float epsilon = 0);

// Converts signed bytes to unsigned ones, by adding 128 to each.
void OffsetBytes(const Context&, const int8_t* in, int64_t rows, int64_t columns,
                 const TypedMatrix& out);

}  // namespace mkl
