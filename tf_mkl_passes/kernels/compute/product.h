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

// The same, and then finish(rows) on each range of the output's rows. Where there are enough rows
// to go round the threads, that happens while they are still in the cache.
template <typename T>
void DenseThenRows(const Context&, const T* in, int64_t rows, const Weights<T>&, const Epilogue<T>&,
                   T* out, const std::function<void(Range)>& finish);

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
