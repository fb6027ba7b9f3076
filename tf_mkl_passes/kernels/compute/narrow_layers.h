// Convolutions, dense layers and pools on bytes or bfloat16. No shape may be empty.
#pragma once

#include "compute/narrow_weights.h"
#include "compute/plan.h"
#include "compute/pool.h"

namespace mkl {

// NHWC images, with a row for each pixel. A dense layer's rows are images of one pixel.
struct NarrowImages {
  TypedMatrix pixels;
  const RowQuantization* ranges = nullptr;  // one an image, if they were taken at run time
};

// Runs an ungrouped convolution. The epilogue `finish` has a row for each output pixel, and needs
// no input.
void ConvolveNarrow(const Context&, const NarrowPlan&, const ConvShape&, const NarrowImages&,
                    const NarrowWeights&, const Requantization& finish);

// Runs a bfloat16 convolution in float32, as PlanWidened chose. Returns false if Winograd met a NaN
// or Inf.
bool ConvolveWidened(const Context&, const ConvPlan&, const ConvShape&, const TypedMatrix& in,
                     const Weights<float>&, const Requantization& finish);

// The gradient of a dense layer's weights in bfloat16: `in` transposed, times `out_gradient`.
void BfloatWeightGradient(const Context&, const ProductShape& layer, const float* in,
                          const float* out_gradient, float* out);

// Returns the epilogue `finish` with the weights' scales and corrections added.
Requantization ForSums(const NarrowWeights&, bool dynamic, Requantization finish);

// What the padding of each image holds: a pixel that stands for zeros.
std::vector<uint8_t> BlankPixels(const ConvShape&, const NarrowImages&);

// Runs a depthwise convolution, whose filter is in TensorFlow's layout.
void DepthwiseNarrow(const Context&, const NarrowPlan&, const ConvShape&, const TypedMatrix& in,
                     const float* filter, const Requantization& finish);

void AveragePoolNarrow(const Context&, const Dims& dims, const TypedMatrix& in, const PoolAxis& y,
                       const PoolAxis& x, const TypedMatrix& out);

// Runs a max pool, whose output has the element format of its input.
void MaxPoolNarrow(const Context&, const Dims& dims, const TypedMatrix& in, const PoolAxis& y,
                   const PoolAxis& x, uint8_t* out);

}  // namespace mkl
