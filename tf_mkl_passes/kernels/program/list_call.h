// A call whose inputs and outputs are lists of tensors, for running a program outside an op.
#pragma once

#include "ops/op.h"

namespace mkl {

class ListCall : public Call {
 public:
  // If there is an `outer` call, its inputs have the same numbers, and it reaches the variables.
  ListCall(const Context& context, const std::vector<Tensor>& inputs, std::vector<Tensor>& outputs,
           const Call* outer = nullptr)
      : Call(context), inputs_(inputs), outputs_(outputs), outer_(outer) {}

  int input_count() const override { return inputs_.size(); }
  int output_count() const override { return outputs_.size(); }
  Tensor Input(int index) const override { return inputs_.at(index); }
  bool InputIs(int, const Tensor&) const override { return false; }
  void SetOutput(int index, const Tensor& tensor) const override { outputs_.at(index) = tensor; }

  void WithVariables(const std::vector<int>& indices, Access access,
                     const UseBuffers& body) const override {
    MKL_REQUIRE(outer_, "A direct call takes no variable");
    outer_->WithVariables(indices, access, body);
  }

 private:
  const std::vector<Tensor>& inputs_;
  std::vector<Tensor>& outputs_;
  const Call* const outer_;
};

}  // namespace mkl
