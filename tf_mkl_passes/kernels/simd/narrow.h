// Single-threaded loops on tensors of bytes or bfloat16: one table for each instruction set.
#pragma once

#include "simd/weight_formats.h"

namespace mkl {

// Stored metadata holds the first three. kSum is the int32 that a product of bytes gives.
enum class Element { kFloat, kByte, kBfloat, kSum };

constexpr int64_t BytesOf(Element element) {
  return element == Element::kByte ? 1 : element == Element::kBfloat ? 2 : 4;
}

// A product takes its terms in groups of this size: four bytes, or two bfloat16.
constexpr int64_t kGroupBytes = 4;

// Counts, for each image of a tensor of bytes, what was clipped as it was written.
struct Clipping {
  // An image's count is the sum of the squared excesses, in scales, with these bits on top.
  static constexpr uint64_t kFarOutside = uint64_t{1} << 62;  // by 16 times the whole range
  static constexpr uint64_t kInvalid = uint64_t{1} << 63;     // NaN, Inf or beyond 32 bits

  const char* origin;
  int64_t image_bytes;
  uint64_t* counts;
};

// A matrix of any element. An entry x of column c stands for (x - zero_points[c]) * scales[c].
struct TypedMatrix {
  void* data = nullptr;
  Element element = Element::kFloat;
  int64_t stride = 0;  // in bytes
  const float* scales = nullptr;
  const float* zero_points = nullptr;  // null if they are all 0
  const float* inverses = nullptr;     // of the scales
  const Clipping* clipping = nullptr;  // for bytes that are being written

  __attribute__((always_inline)) TypedMatrix At(int64_t row, int64_t c) const {
    return {data ? static_cast<char*>(data) + row * stride + c * BytesOf(element) : nullptr,
            element,
            stride,
            scales ? scales + c : nullptr,
            zero_points ? zero_points + c : nullptr,
            inverses ? inverses + c : nullptr,
            clipping};
  }
};

// The scale and zero point that one row was given at run time.
struct RowQuantization {
  float scale, zero_point;
};

// out = activation(in * scale + bias + offsets + addend), with one of each vector's values a
// column. Any may be null. Bytes saturate.
struct Requantization {
  TypedMatrix in, addend, out;
  int64_t rows, columns;
  const float* scale = nullptr;
  const float* bias = nullptr;
  Activation activation = {};
  const float* offsets = nullptr;
  // For sums of rows that have ranges: the weights' total in each column, times its scale.
  const RowQuantization* ranges = nullptr;
  const float* totals = nullptr;
  // Those sums are then divided by their row's scale times their column's, and have no zero points.
  bool divides = false;

  __attribute__((always_inline)) Requantization Part(int64_t row, int64_t height, int64_t c,
                                                     int64_t width) const {
    return {in.At(row, c),
            addend.At(row, c),
            out.At(row, c),
            height,
            width,
            scale ? scale + c : nullptr,
            bias ? bias + c : nullptr,
            activation,
            offsets ? offsets + c : nullptr,
            ranges ? ranges + row : nullptr,
            totals ? totals + c : nullptr,
            divides};
  }
};

// How a group of inputs meets a group of weights. All that take bytes give the same, exact sums.
enum class Dot {
  kPairs,    // through 16 bits, which is exact if no two neighbouring weights sum past kPairLimit
  kSingles,  // twice the steps, for any weights
  kVnni,
  kWidened,  // bfloat16 as float32
  kBfloat,
};
constexpr int kPairLimit = 128;

// The rows count bytes, in whole groups. The panels are those of a float32 product, with a group in
// the place of each number. `finish` starts at `first_column`, and its input is the sums.
struct NarrowProduct {
  Dot dot;
  MatrixRows<uint8_t> in;
  Panels<uint32_t> weights;
  const int32_t* starts;  // what the sums start from, for whole vectors of all the columns
  int64_t first_column;
  Requantization finish;
};

// Some rows of one image's output, for finish.columns channels. Each pointer is at the first of
// those.
struct NarrowDepthwise {
  TypedMatrix image;  // a row for each pixel
  Axis y, x;
  int64_t first_row, end_row;
  const float* weights;  // [h][w][channels]
  int64_t channels;
  // For an average, a factor for each row and each column of the output; or null.
  const float *down, *across;
  Requantization finish;
};

// The maximum of each channel over a rectangle, and over `initial` unless that is null.
struct NarrowMaximum {
  Element element;
  const uint8_t* in;
  int64_t rows, columns, row_stride, bytes;
  const uint8_t* initial;
  uint8_t* out;
};

// The numbers in * inverses + zero points. Without inverses, just `in`.
struct ScaledValues {
  const float *in, *inverses, *zero_points;
  int64_t size;
};

// The range includes 0. Both ends are NaN if a number is not finite.
struct Extent {
  float low, high;
};

// The one of kWinogradTilings that saves more than a product of bfloat16 does.
constexpr int kBfloatTiling = 0;

struct NarrowKernels {
  void (*requantize)(const Requantization&);
  Extent (*extent)(const ScaledValues&);
  // round(number * factor) + zero
  void (*quantize)(const ScaledValues&, float factor, float zero, uint8_t* out);
  void (*product)(const NarrowProduct&);
  void (*depthwise)(const NarrowDepthwise&);
  void (*maximum)(const NarrowMaximum&);
  // Rounds two rows to bfloat16, and writes a group for each column.
  void (*pair_up)(const float* first, const float* second, int64_t columns, uint32_t* out);
  // As Winograd::input, for that tiling.
  void (*winograd_input)(const uint16_t* const* pixels, int64_t channels, float* planes,
                         int64_t plane_stride);
  const BlockKernels* blocks;  // in the order of WeightFormat
};

template <Isa isa>
struct CompiledNarrow {
  static const NarrowKernels kKernels;  // defined by one compilation of narrow.cc
};

template <int I = kIsaCount - 1>
const NarrowKernels& NarrowKernelsFor(Isa isa) {
  if constexpr (I > 0) {
    if (static_cast<int>(isa) < I) return NarrowKernelsFor<I - 1>(isa);
  }
  return CompiledNarrow<static_cast<Isa>(I)>::kKernels;
}

}  // namespace mkl
