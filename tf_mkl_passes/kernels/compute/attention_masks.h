// What attention's two algorithms share: applying the masks, and finding the keys that they hide.
#pragma once

#include <limits>

#include "compute/attention.h"

namespace mkl {

// The masks of one row of scores.
template <typename T>
class RowMasks {
 public:
  // A mask hides a key if it takes the score at least this low.
  static constexpr T kHiding = -1e4;
  // A score that lies this far below the largest has a weight of exactly 0, also in double.
  static constexpr T kVanishes = 800;

  RowMasks(const Kernels<T>& kernels, const Attention<T>& a, int64_t batch, int64_t head,
           int64_t row)
      : kernels_(kernels), a_(a), batch_(batch), head_(head), row_(row) {}

  // Scales and masks the scores of these keys.
  void BeforeSoftmax(Range keys, T* scores) const {
    if (a_.cap != 0) {
      Combine(BinaryKind::kMul, a_.scale / a_.cap, keys, scores);
      kernels_.affine(
          {scores, 0, scores, 0, 1, keys.size(), nullptr, nullptr, {Activation::kTanh}});
    }
    if (const T factor = a_.cap != 0 ? a_.cap : a_.scale; factor != 1) {
      Combine(BinaryKind::kMul, factor, keys, scores);
    }
    for (const Mask<T>& mask : a_.masks) {
      if (mask.kind == Mask<T>::kAdd) Combine(BinaryKind::kAdd, mask.values, keys, scores);
      if (mask.kind == Mask<T>::kSub) Combine(BinaryKind::kSub, mask.values, keys, scores);
      if (mask.kind == Mask<T>::kScale) Combine(BinaryKind::kMul, mask.values, keys, scores);
      if (mask.kind == Mask<T>::kSelect) Overwrite(mask.values, a_.fill, keys, scores);
      if (mask.kind == Mask<T>::kCausal) {
        const int64_t shown = std::clamp<int64_t>(CausalEnd(mask) - keys.begin, 0, keys.size());
        std::fill(scores + shown, scores + keys.size(), a_.fill);
      }
    }
  }

  void AfterSoftmax(Range keys, T* weights) const {
    if (!a_.multiply.data) return;
    Combine(BinaryKind::kMul, a_.multiply, keys, weights);
    // A row that was masked whole with -Inf is NaN by now.
    if (a_.multiply_selects) Overwrite(a_.multiply, 0, keys, weights);
  }

  // Drops the keys at the end of the range that are hidden, and raises `ceiling` to the most that
  // their scores can be. No score's magnitude is above `bound`, which may be NaN.
  Range Shown(Range keys, T bound, T& ceiling) const {
    const int64_t end = keys.end;
    for (auto mask = a_.masks.rbegin(); mask != a_.masks.rend() && a_.fill <= kHiding; ++mask) {
      if (mask->kind == Mask<T>::kCausal) {
        keys.end = std::clamp(CausalEnd(*mask), keys.begin, keys.end);
      } else if (mask->kind == Mask<T>::kSelect) {
        keys.end = EndOfNonZeros(mask->values, keys);
      } else {
        break;
      }
    }
    if (keys.end < end) ceiling = std::max(ceiling, a_.fill);
    if (a_.masks.size() == 1 && a_.masks[0].kind == Mask<T>::kAdd && bound < -kHiding) {
      keys.end = EndOf(a_.masks[0].values, keys, [&](T value) {
        if (value <= kHiding) ceiling = std::max(ceiling, value + bound);
        return value <= kHiding;
      });
    }
    return keys;
  }

  // Whether the weights that were skipped stay 0 under the mask that follows the softmax.
  bool KeepsZeros(Range skipped) const {
    const int64_t stride = a_.multiply.column_stride;
    return !a_.multiply.data || a_.multiply_selects || skipped.size() == 0 ||
           kernels_.within(ValuesOf(a_.multiply) + skipped.begin * stride,
                           stride ? skipped.size() : 1, std::numeric_limits<T>::max());
  }

  void Combine(BinaryKind kind, T number, Range keys, T* scores) const {
    Combine(kind, Heads<const T>{&number}, keys, scores);
  }

 private:
  const T* ValuesOf(const Heads<const T>& mask) const { return mask.At(batch_, head_, row_); }

  int64_t CausalEnd(const Mask<T>& mask) const {
    return mask.has_one_key ? std::numeric_limits<int32_t>::max() : mask.has_one_row ? 1 : row_ + 1;
  }

  template <typename Hides>
  int64_t EndOf(const Heads<const T>& mask, Range keys, const Hides& hides) const {
    const T* const values = ValuesOf(mask);
    while (keys.size() > 0 && hides(values[(keys.end - 1) * mask.column_stride])) --keys.end;
    return keys.end;
  }

  int64_t EndOfNonZeros(const Heads<const T>& mask, Range keys) const {
    for (int64_t step = keys.size(); mask.column_stride && step >= 16; step /= 4) {
      while (keys.size() >= step && kernels_.within(ValuesOf(mask) + keys.end - step, step, 0)) {
        keys.end -= step;
      }
    }
    return EndOf(mask, keys, [](T value) { return value == 0; });
  }

  void Combine(BinaryKind kind, const Heads<const T>& mask, Range keys, T* scores) const {
    const T* const values = ValuesOf(mask) + keys.begin * mask.column_stride;
    kernels_.binary(
        {kind, {scores, 0, false}, {values, 0, !mask.column_stride}, scores, 1, keys.size()});
  }

  void Overwrite(const Heads<const T>& mask, T fill, Range keys, T* scores) const {
    const T* const values = ValuesOf(mask);
    if (mask.column_stride)
      return kernels_.overwrite(values + keys.begin, fill, scores, keys.size());
    if (*values == 0) std::fill_n(scores, keys.size(), fill);
  }

  const Kernels<T>& kernels_;
  const Attention<T>& a_;
  const int64_t batch_, head_, row_;
};

}  // namespace mkl
