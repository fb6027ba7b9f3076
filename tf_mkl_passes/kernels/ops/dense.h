// The kernel for one or more dense layers, each [..., K] times [K, N] with a fused epilogue.
#pragma once

#include "ops/op.h"

namespace mkl {

// One layer's attributes, and the numbers of its inputs. Layer i gives output i of the op.
struct DenseLayerSpec {
  Attributes attributes;
  int input, weights, first_arg;
};

// The layers of an op whose inputs are `inputs` tensors, each layer's weights, and then `args`.
// `layer_args` says how many of those and of `fused_ops` each layer takes.
class DenseLayerSpecs {
 public:
  static OpDefinition Declare(OpDefinition definition);
  DenseLayerSpecs(const Attributes& attributes, int inputs);

  std::vector<DenseLayerSpec> layers;
  int args = 0;  // of all the layers

 private:
  std::vector<std::shared_ptr<const AttributeSource>> sources_;
};

// Makes the float32 kernel. Small layers share one parallel loop.
Kernel* MakeDense(const std::vector<DenseLayerSpec>& layers);

// Makes the int8 or bfloat16 kernel, as the op's attributes say. The layers have one input, which
// is quantized once.
Kernel* MakeNarrowDense(const Attributes& attributes, const std::vector<DenseLayerSpec>& layers);

}  // namespace mkl
