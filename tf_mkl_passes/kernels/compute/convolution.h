// Convolutions and their gradients, on NHWC images that are not empty.
#pragma once

#include "compute/plan.h"
#include "compute/weights.h"

namespace mkl {

// Runs a convolution with the library's own loops, by the algorithm that the plan chose.
template <typename T>
void Convolve(const Context&, const ConvPlan&, const ConvShape&, const T* in, const Weights<T>&,
              const Epilogue<T>&, T* out);

// Pixels that Winograd leaves imprecise, such as the neighbours of a fill value and exact zeros,
// are computed again directly. Returns false if it met a NaN, an Inf or a sum whose square
// overflows.
template <typename T>
bool WinogradConv(const Context&, const WinogradPlan&, const ConvShape&, const T* in,
                  const Weights<T>&, const Epilogue<T>&, T* out);

// The same in float32 on an image of bfloat16, by kBfloatTiling. `finish` needs no input.
bool WinogradBfloat(const Context&, const WinogradPlan&, const ConvShape&, const TypedMatrix& in,
                    const Weights<float>&, const Requantization& finish);

// Runs one matrix product for each filter tap, over the pixels at which that tap falls inside the
// image.
template <typename T>
void ConvolveTapByTap(const Context&, const ProductPlan&, const ConvShape&, const T* in,
                      const Weights<T>&, const Epilogue<T>&, T* out);

// Runs a 3-D convolution as one matrix product.
template <typename T>
void ConvolveVolume(const Context&, const ProductPlan&, const VolumeShape&, const T* in,
                    const Weights<T>&, const Epilogue<T>&, T* out);

template <typename T>
struct Stage {
  const ConvShape& shape;
  const Weights<T>& weights;
  Epilogue<T> epilogue;
};

// A depthwise convolution with a 1x1 convolution before it, after it or both, row by row, so that
// the wide tensors between them never leave the cache. Only the last may have an addend.
template <typename T>
void ConvolveRowByRow(const Context&, const RowByRowPlan&, const std::vector<Stage<T>>&,
                      const T* in, T* out);

// The gradients are of convolutions that are ungrouped or depthwise.
template <typename T>
void InputGradient(const Context&, const ConvShape&, Preference, const T* filter,
                   const T* out_gradient, T* result);
// An ungrouped input gradient as a layer. The weights view the filter, whatever their strides, with
// a column for each channel of the result. The epilogue has no addend.
template <typename T>
void ConvolveTransposed(const Context&, const ConvShape&, const T* in, const Weights<T>&,
                        const Epilogue<T>&, T* out);
// Returns the plans of the stride-1 convolutions that make up an input gradient.
std::vector<ConvPlan> PlanInputGradient(const Machine&, ElementType, const ConvShape&, Preference);

// `bias` gets the gradient of a bias after the convolution, unless it is null.
template <typename T>
void FilterGradient(const Context&, const FilterGradientPlan&, const ConvShape&, const T* in,
                    const T* out_gradient, T* filter, T* bias);

}  // namespace mkl
