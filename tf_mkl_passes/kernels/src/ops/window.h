// The attributes that convolutions and pools share, and TensorFlow's output size arithmetic.
#pragma once

#include <algorithm>

#include "runtime/op.h"
#include "simd/simd.h"

namespace mkl {

class Window {
 public:
  // `pads` (top, bottom, left, right) are zeros added to the image before `padding` applies.
  static OpDefinition Declare(OpDefinition definition) {
    definition.attributes.insert(
        definition.attributes.end(),
        {"strides: list(int) = [1, 1]", "padding: {'SAME', 'VALID'} = 'VALID'",
         "pads: list(int) = [0, 0, 0, 0]", "data_format: {'NHWC'} = 'NHWC'"});
    return definition;
  }

  explicit Window(const Attributes& attributes)
      : strides_(attributes.Ints("strides", 2, 1)),
        pads_(attributes.Ints("pads", 4, 0)),
        same_(attributes.String("padding") == "SAME") {}

  int64_t zeros_before(int axis) const { return pads_[2 * axis]; }
  int64_t zeros_after(int axis) const { return pads_[2 * axis + 1]; }

  // `axis` is 0 for height and 1 for width.
  Axis Slide(int axis, int64_t in, int64_t window, int64_t dilation) const {
    Axis a = {in, 0, window, strides_[axis], dilation, zeros_before(axis), zeros_after(axis)};
    const int64_t padded = in + a.before + a.after, span = (window - 1) * dilation + 1;
    a.out = same_ ? DivUp(padded, a.stride) : (padded - span + a.stride) / a.stride;
    MKL_REQUIRE(a.out >= 0, "Computed output size would be negative: a window of " +
                                std::to_string(span) + " on an input of " + std::to_string(padded));
    const int64_t missing =
        same_ ? std::max<int64_t>(0, (a.out - 1) * a.stride + span - padded) : 0;
    a.before += missing / 2;
    a.after += missing - missing / 2;
    return a;
  }

 private:
  const Dims strides_, pads_;
  const bool same_;
};

}  // namespace mkl
