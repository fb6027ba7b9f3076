// The attributes that convolutions and pools share, and TensorFlow's output size arithmetic.
#pragma once

#include <algorithm>

#include "compute/shapes.h"
#include "ops/op.h"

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

  explicit Window(const Attributes& attributes, int axes = 2)
      : strides_(attributes.Ints("strides", axes, 1)),
        pads_(attributes.Ints("pads", 2 * axes, 0)),
        same_(attributes.String("padding") == "SAME") {}

  int64_t zeros_before(int axis) const { return pads_[2 * axis]; }
  int64_t zeros_after(int axis) const { return pads_[2 * axis + 1]; }

  // `axis` counts the spatial ones.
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

  // The largest input that gives `out` positions.
  int64_t InputFor(int axis, int64_t out, int64_t span) const {
    const int64_t padded = (out - 1) * strides_[axis] + (same_ ? 1 : span);
    return padded + strides_[axis] - 1 - zeros_before(axis) - zeros_after(axis);
  }

 private:
  const Dims strides_, pads_;
  const bool same_;
};

// A sequence is an image of one row, without that axis.
inline Dims AsImage(Dims dims, bool sequence) {
  MKL_REQUIRE(!sequence || dims.size() == 3, "A sequence has 3 dimensions, not " + Show(dims));
  if (sequence) dims.insert(dims.begin() + 1, 1);
  return dims;
}

inline Dims OutputOf(const ConvShape& s, bool sequence) {
  MKL_REQUIRE(!sequence || s.y.out == 1, "A sequence must stay one row high");
  return sequence ? Dims{s.batch, s.x.out, s.out_channels} : s.output();
}

// The attributes that give a convolution its shape.
class ConvWindow {
 public:
  static OpDefinition Declare(OpDefinition definition) {
    definition.attributes.insert(definition.attributes.end(),
                                 {"dilations: list(int) = [1, 1]", "depthwise: bool = false"});
    return Window::Declare(definition);
  }

  explicit ConvWindow(const Attributes& attributes)
      : window_(attributes),
        dilations_(attributes.Ints("dilations", 2, 1)),
        depthwise_(attributes.Bool("depthwise")) {}

  ConvShape ShapeOf(const Dims& in, const Dims& filter) const {
    auto mismatch = [&] { return "Input " + Show(in) + " does not fit filter " + Show(filter); };
    MKL_REQUIRE(in.size() == 4 && filter.size() == 4 && Count(filter) > 0, mismatch());
    const int64_t groups = depthwise_ ? filter[2] : in[3] / filter[2];
    const int64_t out_channels = depthwise_ ? filter[2] * filter[3] : filter[3];
    MKL_REQUIRE(
        groups > 0 && in[3] == groups * (depthwise_ ? 1 : filter[2]) && out_channels % groups == 0,
        mismatch());
    return {in[0],
            window_.Slide(0, in[1], filter[0], dilations_[0]),
            window_.Slide(1, in[2], filter[1], dilations_[1]),
            in[3],
            out_channels,
            groups};
  }

  // Works as ShapeOf does, with guesses for the sizes that are not known.
  ConvShape Guessed(Guess& guess, const Dims& known_in, const Dims& filter) const {
    const Dims in = guess.Image(known_in, filter, depthwise_);
    Count(in);  // throws on a size that is out of range
    const ConvShape s = ShapeOf(in, guess.Filter(filter, in[3], depthwise_));
    Count(s.output());
    return s;
  }

  // Returns the shape of an input gradient or a transposed convolution, whose result has these
  // sizes.
  ConvShape Reversed(Dims sizes, const Dims& filter, const Dims& given) const {
    if (sizes.size() == 2 && filter.size() == 4 && given.size() == 4) {
      sizes = {given[0], sizes[0], sizes[1], filter[2]};  // as in TensorFlow
    }
    return Checked(sizes, filter, given);
  }

  // As ShapeOf, for a gradient.
  ConvShape Checked(const Dims& in, const Dims& filter, const Dims& out_gradient) const {
    Count(in);  // throws on a negative size
    const ConvShape s = ShapeOf(in, filter);
    MKL_REQUIRE(s.groups == 1 || s.depthwise(),
                "No gradient kernel for input " + Show(in) + " and filter " + Show(filter));
    MKL_REQUIRE(out_gradient == s.output(),
                "The gradient must be " + Show(s.output()) + ", not " + Show(out_gradient));
    return s;
  }

  // The largest input that gives this output. Sizes may be unknown.
  Dims InputFor(const Dims& out, const Dims& filter) const {
    MKL_REQUIRE(out.size() == 4 && filter.size() == 4,
                "Output " + Show(out) + " does not fit filter " + Show(filter));
    Dims in = {out[0], KnownShapes::kUnknown, KnownShapes::kUnknown, filter[2]};
    for (int axis : {0, 1}) {
      if (out[1 + axis] < 0 || filter[axis] < 1) continue;
      const int64_t span = Count({filter[axis] - 1, dilations_[axis]}) + 1;
      in[1 + axis] = std::max<int64_t>(0, window_.InputFor(axis, Count({out[1 + axis]}), span));
    }
    return in;
  }

 private:
  const Window window_;
  const Dims dilations_;
  const bool depthwise_;
};

}  // namespace mkl
