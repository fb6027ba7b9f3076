// The algorithms that a plan chooses among, and a count of how often each has run.
#pragma once

#include <atomic>
#include <cstdint>
#include <iterator>

namespace mkl {

enum class Algorithm {
  kDepthwise,
  kWinograd,
  kTapByTap,
  kDirect,
  kOneDnn,
  kDirectAfterWinograd,  // never planned: Winograd met a NaN or Inf
  kRowByRow,
  kDense,
  kAttention,
  kFilterGradient,
  kFormula,
  kLookup,
  kRecurrence,
  kByteProduct,
  kBfloatProduct,
  kNarrowDepthwise,
  kPixelAfterWinograd,  // never planned: one pixel that Winograd left imprecise
  kFloatAfterBytes,     // never planned: some images or rows did not fit in int8
  kTileLoop,
  kBlockProduct,
  kAttentionInPlace,
  kCacheCopy,  // never planned: a tensor was shared, and could not be written in place
};

// The algorithms' names, in the order of the enum.
constexpr const char* kAlgorithmNames[] = {"depthwise",
                                           "winograd",
                                           "tap by tap",
                                           "direct",
                                           "onednn",
                                           "direct after winograd",
                                           "row by row",
                                           "dense",
                                           "attention",
                                           "filter gradient",
                                           "formula",
                                           "lookup",
                                           "recurrence",
                                           "int8 product",
                                           "bfloat16 product",
                                           "narrow depthwise",
                                           "pixel after winograd",
                                           "float32 after int8",
                                           "tile loop",
                                           "block product",
                                           "attention in place",
                                           "cache copy"};
constexpr int kAlgorithmCount = std::size(kAlgorithmNames);

// Each algorithm counts itself as it runs. No kernel reads the counts.
class Tally {
 public:
  void Add(Algorithm algorithm) {
    runs_[static_cast<int>(algorithm)].fetch_add(1, std::memory_order_relaxed);
  }
  int64_t operator[](Algorithm algorithm) const { return runs_[static_cast<int>(algorithm)]; }

 private:
  std::atomic<int64_t> runs_[kAlgorithmCount] = {};
};

}  // namespace mkl
