// What stands between the brackets of `x[...]`, with a bit of each mask for each entry.
#pragma once

#include <algorithm>

#include "ops/attributes.h"

namespace mkl {

// The indices that are taken along one axis.
struct Cut {
  int64_t first, count, stride;
};

class SliceIndex {
 public:
  explicit SliceIndex(const Attributes& a)
      : begin_mask_(a.Int("begin_mask")),
        end_mask_(a.Int("end_mask")),
        ellipsis_mask_(a.Int("ellipsis_mask")),
        new_axis_mask_(a.Int("new_axis_mask") & ~ellipsis_mask_),
        shrink_mask_(a.Int("shrink_axis_mask")) {
    MKL_REQUIRE((ellipsis_mask_ & (ellipsis_mask_ - 1)) == 0, "A slice has at most one ellipsis");
  }

  // Also appends the result's sizes to `dims`.
  std::vector<Cut> CutsOf(const Dims& begins, const Dims& ends, const Dims& strides,
                          const Dims& sizes, Dims& dims) const {
    const int entries = strides.size();
    MKL_REQUIRE(begins.size() == strides.size() && ends.size() == strides.size() && entries < 32,
                "The bounds and strides of a slice must be vectors of one size");
    size_t named = 0;
    for (int i = 0; i < entries; ++i) named += !((ellipsis_mask_ | new_axis_mask_) >> i & 1);
    MKL_REQUIRE(named <= sizes.size(), "A slice has too many indices for " + Show(sizes));
    std::vector<Cut> cuts;
    auto take_whole = [&](size_t axes) {
      while (axes--) dims.push_back(cuts.emplace_back(Cut{0, sizes[cuts.size()], 1}).count);
    };
    for (int i = 0; i < entries; ++i) {
      if (ellipsis_mask_ >> i & 1) {
        take_whole(sizes.size() - named);
      } else if (new_axis_mask_ >> i & 1) {
        dims.push_back(1);
      } else if (const int64_t size = sizes[cuts.size()]; shrink_mask_ >> i & 1) {
        MKL_REQUIRE(strides[i] > 0 && begins[i] >= -size && begins[i] < size,
                    "slice index " + std::to_string(begins[i]) + " of dimension " +
                        std::to_string(cuts.size()) + " out of bounds");
        cuts.push_back({begins[i] + (begins[i] < 0 ? size : 0), 1, 1});
      } else {
        dims.push_back(cuts.emplace_back(RangeOf(i, begins[i], ends[i], strides[i], size)).count);
      }
    }
    take_whole(sizes.size() - cuts.size());
    return cuts;
  }

 private:
  Cut RangeOf(int entry, int64_t begin, int64_t end, int64_t stride, int64_t size) const {
    MKL_REQUIRE(stride != 0, "A stride must not be zero");
    stride = std::clamp(stride, -size - 1, size + 1);
    const int64_t low = stride > 0 ? 0 : -1, high = stride > 0 ? size : size - 1;
    auto within = [&](int64_t index) { return std::clamp(index + (index < 0) * size, low, high); };
    begin = begin_mask_ >> entry & 1 ? (stride > 0 ? low : high) : within(begin);
    end = end_mask_ >> entry & 1 ? (stride > 0 ? high : low) : within(end);
    const int64_t length = std::max<int64_t>(stride > 0 ? end - begin : begin - end, 0);
    return {begin, DivUp(length, std::abs(stride)), stride};
  }

  const uint64_t begin_mask_, end_mask_, ellipsis_mask_, new_axis_mask_, shrink_mask_;
};

}  // namespace mkl
