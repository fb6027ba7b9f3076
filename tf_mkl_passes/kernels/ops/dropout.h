// What dropout's mask asks of its inputs, as a kernel and as a step of a fusion.
#pragma once

#include "ops/tensor.h"

namespace mkl {

// Returns the mask's shape, if the other inputs have the shapes that TensorFlow's ops take.
inline Dims MaskShape(const Tensor& shape, const Dims& key, const Dims& counter, const Dims& rate) {
  MKL_REQUIRE(key == Dims{1}, "key must have shape [1], not " + Show(key));
  MKL_REQUIRE(counter.size() == 1 && counter[0] >= 2,
              "counter must be a vector with length at least 2, not " + Show(counter));
  MKL_REQUIRE(rate.empty(), "The rate must be a scalar, not " + Show(rate));
  MKL_REQUIRE(size_t(shape.size()) <= kMostAxes, "A shape has too many axes");
  return Sizes(shape);
}

}  // namespace mkl
