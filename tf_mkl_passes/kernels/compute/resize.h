// Resizing NHWC images, as TensorFlow's ops do.
#pragma once

#include "compute/context.h"

namespace mkl {

struct Resampling {
  // kRepeat is for a whole multiple of the size, and has no rounding to go wrong.
  enum Method { kBilinear, kNearest, kRepeat };
  Method method;
  bool align_corners = false, half_pixel_centers = false;
};

// Neither shape is empty, and they differ in height and width alone. The input is of T or bytes.
template <typename T, typename In>
void Resize(const Context&, const Resampling&, const In* in, const Dims& from, const Dims& to,
            T* out);

}  // namespace mkl
