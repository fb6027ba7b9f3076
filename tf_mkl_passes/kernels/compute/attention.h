// softmax(Q K' * scale, masked) V for each head, without storing transposes or all the scores.
#pragma once

#include <cmath>

#include "compute/context.h"
#include "compute/plan.h"

namespace mkl {

// Memory seen as [batch, head, row, column]. A stride of 0 broadcasts, and that of the columns is
// otherwise 1.
template <typename T>
struct Heads {
  T* data = nullptr;
  int64_t batch_stride = 0, head_stride = 0, row_stride = 0, column_stride = 0;
  int64_t repeats = 1;  // how many consecutive heads share one stored head

  T* At(int64_t batch, int64_t head, int64_t row) const {
    return data + batch * batch_stride + head / repeats * head_stride + row * row_stride;
  }
};

// A mask or a bias that is applied to the scores before the softmax.
template <typename T>
struct Mask {
  // Scores become `fill` under kSelect where the values are 0. Under kCausal, which has no values,
  // they do where the key comes after the row.
  enum Kind { kAdd, kSub, kScale, kSelect, kCausal };
  Kind kind;
  Heads<const T> values = {};
  // For kCausal: the scores have a single row or key here, which a later mask broadcasts.
  bool has_one_row = false, has_one_key = false;
};

template <typename T>
struct Attention {
  Heads<const T> query, key, value;
  T scale;
  std::vector<Mask<T>> masks;
  Heads<const T> multiply;  // optional, and after the softmax
  T fill;
  bool multiply_selects = true;  // its zeros replace a weight, even a NaN, as tf.where does
  T cap = 0;  // unless it is 0, a scaled score becomes cap * tanh(score / cap) before the masks
  // No key's and no value's magnitude is above these, which are NaN if that is not known.
  T largest_key = NAN, largest_value = NAN;
};

template <typename T>
void Attend(const Context&, const AttentionPlan&, const AttentionShape&, const Attention<T>&,
            const Heads<T>& out);

// The algorithm that Attend tries first. Returns false unless there are few queries, and their
// results are finite.
template <typename T>
bool AttendInPlace(const Context&, const AttentionShape&, const Attention<T>&, const Heads<T>& out);

}  // namespace mkl
