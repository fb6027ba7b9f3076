// Single element-wise steps, and copies that change a shape.
#pragma once

#include "compute/context.h"
#include "compute/shapes.h"

namespace mkl {

// activation(x * scale + bias), with one scale and bias a channel. Either may be null.
template <typename T>
struct ChannelMap {
  const T* scale = nullptr;
  const T* bias = nullptr;
  Activation activation = {};
};

// `out` may be `in`.
template <typename T>
void MapChannels(const Context&, const Layout&, const T* in, const ChannelMap<T>&, T* out);

// Restores the zeros past the last channel of a blocked tensor, after a kernel wrote there.
template <typename T>
void ClearPadding(const Layout&, T* data);

template <typename T>
struct Shaped {
  const T* data;
  const Dims& dims;
};

// Applies a binary op with NumPy's broadcasting. The result's shape `dims` is not empty.
template <typename T>
void Combine(const Context&, BinaryKind, Shaped<T> x, Shaped<T> y, const Dims& dims, T* out);

// Repeats `in` along each axis until it has shape `dims`, of the same rank, and writes that `part`
// of the elements.
template <typename T>
void Repeat(Shaped<T> in, const Dims& dims, Range part, T* out);

// Joins the parts along `axis`, into shape `dims`. The map runs along a row of the result, which
// is everything from that axis on.
template <typename T>
void Join(const Context&, const std::vector<Shaped<T>>& parts, int axis, const ChannelMap<T>&,
          const Dims& dims, T* out);

// out = the sum of shift * scale over the shifts, plus bias. Either of those may be null. Returns
// whether no term is above `largest`: a larger one would be rounded before it cancels.
template <typename T>
bool FoldShifts(const Context&, const std::vector<const T*>& shifts, const T* scale, const T* bias,
                int64_t channels, T largest, T* out);

}  // namespace mkl
