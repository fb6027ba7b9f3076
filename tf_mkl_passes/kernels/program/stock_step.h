// What the steps share that stand for TensorFlow's own ops. Each refuses what its op refuses.
#pragma once

#include "ops/op.h"

namespace mkl {

// The element types that a step can move.
constexpr char kMovedTypes[] = "T: {float, int32, int64, bool, uint8, int8}";

// A step whose one result is the value of `kCompute`.
template <Tensor (*kCompute)(const Call&)>
struct SimpleStep : Kernel {
  explicit SimpleStep(const Attributes&) {}
  void Compute(const Call& call) const override { call.SetOutput(0, kCompute(call)); }
  Route Explain(const Question&) const override { return Route::Own("a step of a program"); }
};

// A step that needs its attributes.
struct StockStep : Kernel {
  Route Explain(const Question&) const override { return Route::Own("a step of a program"); }
};

// An axis of a tensor of this rank, counted from the front.
inline int64_t AxisIn(int64_t axis, int64_t rank) {
  MKL_REQUIRE(axis >= -rank && axis < rank, "Axis " + std::to_string(axis) + " is out of range");
  return axis < 0 ? axis + rank : axis;
}

// The one number in an int32 or int64 tensor.
inline int64_t OnlyInteger(const Tensor& tensor) {
  MKL_REQUIRE(tensor.size() == 1, "Expected one number, not " + Show(tensor.dims()));
  return Sizes(tensor.As({1}))[0];
}

// For each axis of a tensor of this rank, whether it is listed. None may be listed twice.
inline std::vector<bool> AxesIn(const Tensor& axes, int64_t rank) {
  std::vector<bool> is_listed(rank);
  for (int64_t axis : Sizes(axes.As({axes.size()}))) {
    MKL_REQUIRE(!is_listed[AxisIn(axis, rank)], "An axis is listed twice");
    is_listed[AxisIn(axis, rank)] = true;
  }
  return is_listed;
}

// A shape, for which TensorFlow also takes a scalar.
inline Dims ShapeIn(const Tensor& tensor) {
  MKL_REQUIRE(size_t(tensor.size()) <= kMostAxes, "A shape has too many axes");
  return Sizes(tensor.dims().empty() ? tensor.As({1}) : tensor);
}

}  // namespace mkl
