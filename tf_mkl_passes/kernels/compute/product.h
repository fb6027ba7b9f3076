// The matrix product on many threads.
#pragma once

#include "compute/plan.h"
#include "compute/weights.h"

namespace mkl {

// Writes the offsets of these rows of a left matrix.
using LocateRows = std::function<void(Range rows, int64_t* offsets)>;

// out = epilogue(in * weights). Rows are in.stride apart, unless `locate` is set.
template <typename T>
void Multiply(const Context&, const ProductPlan&, const MatrixRows<T>& in, const LocateRows& locate,
              const Weights<T>&, const Epilogue<T>&, T* out);

// A dense layer: `in` and `out` are stored row by row.
template <typename T>
void Dense(const Context&, const ProductPlan&, const T* in, const Weights<T>&, const Epilogue<T>&,
           T* out);

template <typename T>
struct DenseLayer {
  ProductPlan plan;
  const Weights<T>& weights;
  Epilogue<T> epilogue;
  T* out;
  const T* in = nullptr;
};

// Runs all the layers in one parallel loop.
template <typename T>
void DenseLayers(const Context&, const std::vector<DenseLayer<T>>&);

}  // namespace mkl
