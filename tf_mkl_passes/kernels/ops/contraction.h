// What the convolution and dense ops share: weights, an epilogue, and the choice of oneDNN.
#pragma once

#include "compute/plan.h"
#include "onednn/convolution.h"
#include "ops/fusion.h"
#include "ops/weight_cache.h"

namespace mkl {

class Contraction {
 public:
  static OpDefinition Declare(OpDefinition definition);

  Contraction(const Attributes& attributes, bool channel_blocked);

  // The part of the epilogue that the product itself applies.
  struct FusedEpilogue {
    const float* bias;
    const Operand* addend;
    bool activates;
  };

  // Runs the whole op around `multiply`, which returns the product of shape `dims`. It is not
  // called if the input or the result is empty.
  Operand Run(const Context&, const Operand& in, const Fusion::Args& args, const Dims& dims,
              const std::function<Operand(const FusedEpilogue&)>& multiply) const;

  // The two ways to multiply. `loops` gets the input, the epilogue and the output, all plain.
  template <typename Loops>
  Operand ByOwnLoops(const Operand& in, const FusedEpilogue& fused, const Dims& dims,
                     const Loops& loops) const {
    const Operand source = in.In(0), sum = fused.addend ? fused.addend->In(0) : Operand();
    const Operand out = Operand::Allocate(dims, 0);
    const Activation activation = fused.activates ? fusion.activation() : Activation();
    loops(source.data(), Epilogue<float>{fused.bias, sum.data(), activation}, out.data());
    return out;
  }
  // `dims` is the convolution's output shape, or any other with the same order.
  Operand ByOneDnn(const Context&, const ConvShape&, const Operand& in, const Weights<float>&,
                   const FusedEpilogue&, const Dims& dims) const;

  const Fusion fusion;
  const WeightCache cache;
  const Preference preference;

 private:
  const onednn::Convolutions primitives_;
};

// The route of an op that has nothing to multiply.
inline Route EmptyRoute() { return Route::Own("the epilogue alone, since a tensor is empty"); }

}  // namespace mkl
