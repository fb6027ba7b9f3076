// The formats in which a decoder's weights are kept, and the loops that pack and multiply them.
//
// A matrix is cut into panels of 16 columns, and a panel into blocks of 32 rows. A block is `bits`
// lines of sixteen 32-bit words, each of which has several rows of one column. The columns' scales
// and zero points follow. The layout is the same on every CPU, so stored models hold it as it is.
#pragma once

#include "simd/kernels.h"

namespace mkl {

constexpr int64_t kBlockDepth = 32, kBlockColumns = 16;

// Stored models hold these numbers.
enum class WeightFormat { kInt4, kInt8, kLevels4, kBfloat16, kFloat32 };

struct FormatTraits {
  const char* name;
  int bits;                     // of a weight
  int scale_bytes, zero_bytes;  // for each column of a block, where 2 means bfloat16
  // A product rounds each block of its input to integers of this size. 4 means float32.
  int input_bytes;

  // The other formats hold a matrix only if that loses nothing.
  constexpr bool rounds() const { return input_bytes < 4; }
  constexpr int64_t block_bytes() const {
    return kBlockColumns * (4 * bits + scale_bytes + zero_bytes);
  }
  // A block of one row of the input has its values, then its scale and its sum as floats.
  constexpr int64_t input_block_bytes() const { return kBlockDepth * input_bytes + 8; }
  // The row that this field of a word holds, counted from the word's first. Even fields come
  // first, since a mask or a shift takes all of those at once.
  constexpr int RowOf(int field) const { return field % 2 * (16 / bits) + field / 2; }
};

// In the order of WeightFormat.
constexpr FormatTraits kWeightFormats[] = {
    {"int4", 4, 2, 0, 1},      {"int8", 8, 2, 0, 2},
    {"levels4", 4, 4, 2, 4},  // weights that were rounded to 16 levels before they came
    {"bfloat16", 16, 0, 0, 4}, {"float32", 32, 0, 0, 4},
};
constexpr int kWeightFormatCount = sizeof kWeightFormats / sizeof *kWeightFormats;

// Some rows of the input times some whole panels. The last of those may have spare columns.
struct BlockProduct {
  const uint8_t* in;  // as `prepare` wrote it
  int64_t rows, blocks;
  const uint8_t* panels;
  int64_t columns;
  const float* scale;  // of each column, or null
  Epilogue<float> epilogue;
  float* out;
  int64_t out_stride;
  bool vnni;
};

struct BlockKernels {
  // Packs 32 rows of 16 floats. Returns false if the format cannot hold them.
  bool (*pack)(const float* weights, uint8_t* block);
  // Cuts a row of the input into blocks, and fills the last one with zeros.
  void (*prepare)(const float* in, int64_t size, uint8_t* out);
  void (*product)(const BlockProduct&);
};

}  // namespace mkl
