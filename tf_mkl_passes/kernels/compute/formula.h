// The element-wise interpreter: many steps in one pass over memory.
#pragma once

#include <functional>
#include <string>
#include <variant>

#include "compute/context.h"

namespace mkl {

Activation::Kind ActivationNamed(const std::string& name);

using ElementwiseOp = std::variant<BinaryKind, UnaryKind, Activation>;

// An operation can be looked up by the name of TensorFlow's op, or of an activation.
ElementwiseOp ElementwiseOpNamed(const std::string& name);

// Applies an operation to one row. An operation of one operand ignores `y`.
template <typename T>
void Apply(const Kernels<T>& kernels, const ElementwiseOp& op, typename BinaryRows<T>::Side x,
           typename BinaryRows<T>::Side y, T* out, int64_t size) {
  if (const auto* binary = std::get_if<BinaryKind>(&op)) {
    kernels.binary({*binary, x, y, out, 1, size});
  } else if (const auto* unary = std::get_if<UnaryKind>(&op)) {
    kernels.unary(*unary, x.data, out, size);
  } else {
    kernels.affine({x.data, 0, out, 0, 1, size, nullptr, nullptr, std::get<Activation>(op)});
  }
}

// Values are numbered: first the inputs, then the result of each step.
class Formula {
 public:
  struct Step {
    ElementwiseOp op;
    int64_t x, y;  // the same, if it takes one value
  };

  // Step i is the op or activation named ops[i], of the values operands[2i] and, if it takes two,
  // operands[2i + 1].
  Formula(int64_t inputs, const std::vector<std::string>& ops, const Dims& operands);

  int64_t inputs() const { return inputs_; }
  int64_t values() const { return inputs_ + steps_.size(); }
  const Step& StepOf(int64_t value) const { return steps_[value - inputs_]; }

  // The size of each value, given the inputs'. A single number stands for a whole vector, and
  // anything repeats to fill one of a `length` that is not 0.
  Dims Sizes(Dims input_sizes, int64_t length = 0) const;

 private:
  int64_t inputs_;
  std::vector<Step> steps_;
};

// The memory of one value.
template <typename T>
struct Value {
  const T* data = nullptr;
  int64_t size = 0;
  T* destination = nullptr;  // of a step whose result is wanted
  // In place of `data`, for a streamed input that is not stored whole: writes a part of it.
  std::function<void(Range, T*)> expand = nullptr;
};

// Computes the steps. `values` has every size, the inputs' data, and any destinations.
//
// Values of `length` elements are streamed through the cache in blocks, on many threads. The
// others are computed once, beforehand. One that a streamed step reads is a number, or a row of
// `period` elements that repeats. Nothing is streamed if `length` is 0.
//
// `sums`, unless it is null, gets the last value's sum over those rows.
template <typename T>
void Evaluate(const Context&, const Formula&, std::vector<Value<T>> values, int64_t length = 0,
              int64_t period = 1, double* sums = nullptr);

}  // namespace mkl
