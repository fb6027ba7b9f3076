// Dense layers whose weights are in one of the formats of simd/weight_formats.h.
#pragma once

#include <string>

#include "compute/plan.h"
#include "compute/weights.h"

namespace mkl {

// A view of a packed matrix, which starts with a header that gives its format and its shape.
struct BlockMatrix {
  // Throws BadInput unless these bytes are a whole matrix.
  static BlockMatrix Read(const void* data, int64_t size);
  // For bytes that PackBlocks has written.
  static BlockMatrix At(const void* data);

  WeightFormat format;
  int64_t depth, columns;
  const uint8_t* panels;
};

using WeightFormats = std::vector<WeightFormat>;
// Throws BadInput unless the last of them can hold any matrix.
WeightFormats FormatsNamed(const std::vector<std::string>& names);

// Packs the matrix in the first of the formats that can hold it. `allocate` is called for each
// format that is tried, and its last result has the matrix.
void PackBlocks(const Context&, const Matrix<float>&, const WeightFormats&,
                const std::function<void*(int64_t bytes)>& allocate);
// The same, unless the weights' store has it already.
Storage InBlocks(const Context&, const Weights<float>&, const WeightFormats&);

struct BlockLayer {
  BlockMatrix weights;
  const float* scale;  // of each column, or null
  Epilogue<float> epilogue;
  float* out;
};

// Runs layers of one depth on the same rows, in one parallel loop. No size may be 0.
void BlockLayers(const Context&, const float* in, int64_t rows, const std::vector<BlockLayer>&);

}  // namespace mkl
