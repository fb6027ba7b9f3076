// Softmax, and normalisation by a tensor's own statistics.
#pragma once

#include "compute/elementwise.h"

namespace mkl {

template <typename T>
void Softmax(const Context&, const T* in, int64_t rows, int64_t columns, T* out);

// Normalises each row, and then applies the map. Unless it is `centred`, this is an RMS norm.
template <typename T>
void LayerNorm(const Context&, const T* in, int64_t rows, int64_t columns, T epsilon,
               const ChannelMap<T>&, T* out, bool centred = true);

struct GroupShape {
  int64_t images, pixels, channels, groups;
};

// Normalises each group of neighbouring channels over a whole image, which is not empty.
template <typename T>
void GroupNorm(const Context&, const T* in, const GroupShape&, T epsilon, const ChannelMap<T>&,
               T* out);

}  // namespace mkl
