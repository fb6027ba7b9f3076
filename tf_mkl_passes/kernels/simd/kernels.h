// Single-threaded vector loops: one table for each instruction set and element type. Sizes,
// strides and offsets count elements.
#pragma once

#include "simd/tiles.h"

namespace mkl {

struct Activation {
  enum Kind {
    kNone,
    kRelu,
    kRelu6,
    kLeakyRelu,
    kElu,
    kTanh,
    kSigmoid,
    kSwish,
    kHardSwish,
    kHardSigmoid,
    kGeluErf,
    kGeluTanh,
  };
  Kind kind = kNone;
  float alpha = 0;  // LeakyRelu's slope
};

// The epilogue of a product: activation(product + bias + addend). Either pointer may be null.
// The addend is laid out like the output.
template <typename T>
struct Epilogue {
  const T* bias = nullptr;
  const T* addend = nullptr;
  Activation activation;

  // For the part of the output that starts `offset` elements in, at channel `channel`.
  __attribute__((always_inline)) Epilogue At(int64_t offset, int64_t channel) const {
    return {bias ? bias + channel : nullptr, addend ? addend + offset : nullptr, activation};
  }
};

// out = activation((in - centre) * scale + bias), with one of each a column. Any may be null.
template <typename T>
struct AffineRows {
  const T* in;
  int64_t in_stride;
  T* out;
  int64_t out_stride;
  int64_t rows, columns;
  const T* scale;
  const T* bias;
  Activation activation;
  const T* centre = nullptr;
};

enum class UnaryKind { kNeg, kReciprocal, kRsqrt, kSqrt, kAbs, kExp, kLog, kErf, kErfc };

// A gradient takes its operands in the order of TensorFlow's op.
enum class BinaryKind {
  kAdd,
  kSub,
  kMul,
  kMaximum,
  kMinimum,
  kSquaredDifference,
  kDiv,
  kReluGrad,
  kRelu6Grad,
  kTanhGrad,
  kSigmoidGrad,
  // A comparison gives 1 or 0.
  kEqual,
  kNotEqual,
  kLess,
  kLessEqual,
  kGreater,
  kGreaterEqual,
};

// One instruction of a machine with a single register, which holds kArithmeticVectors vectors. That
// is the first operand and the result, and `operand` points at the second.
template <typename T>
struct ArithmeticStep {
  enum Kind : uint8_t {
    kLoad,
    kStore,
    kAdd,
    kMultiply,
    kSubtract,
    kSubtractFrom,
    kDivide,
    kDivideInto,
    kSquare,
    kNegate,
    kRoot,
    kRectify,
  };
  Kind kind;
  bool is_number;  // one value stands for all elements
  T* operand;
};
constexpr int kArithmeticVectors = 8;

enum class Reduction { kSum, kMax, kMin };

// A matrix whose elements lie at any distances. A stride of 0 broadcasts.
template <typename T>
struct Strided {
  T* data;
  int64_t row_stride, column_stride;

  // These are always inlined, as every function that the vector loops call must be.
  __attribute__((always_inline)) Strided At(int64_t row, int64_t column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
  __attribute__((always_inline)) Strided Transposed() const {
    return {data, column_stride, row_stride};
  }
  __attribute__((always_inline)) operator Strided<const T>() const {
    return {data, row_stride, column_stride};
  }
};

template <typename T>
struct BinaryRows {
  struct Side {
    const T* data;
    int64_t row_stride;
    bool repeats;  // one value stands for the whole row
  };
  BinaryKind kind;
  Side x, y;
  T* out;
  int64_t rows, columns;
};

// The left matrix of a product. Row r starts at data + offsets[r], or without offsets at data + r *
// stride. It is the concatenation, over the taps, of the `run` elements at its start + taps[tap].
template <typename T>
struct MatrixRows {
  const T* data;
  int64_t count, run, stride;
  const int64_t* offsets = nullptr;
  const int64_t* taps = nullptr;
  int64_t tap_count = 1;
};

// The right matrix of a product, cut into panels of Tile::panel columns, each stored row by row.
// The last may be narrower, and is filled with zeros to a whole number of vectors.
template <typename T>
struct Panels {
  const T* data;
  int64_t columns;
};

// After about this many terms, a product puts its sums aside and starts again from zero. Short sums
// cost a few percent, and keep the rounding error at stock TensorFlow's. Long ones have three times
// as much, which a transformer such as Whisper shows and a network of 2-D convolutions does not.
constexpr int64_t kShortSums = 64, kLongSums = int64_t{1} << 40;

// `columns` columns of in * weights from `first_column` on, which starts a vector. `out` and the
// epilogue point at that column.
template <typename T>
struct Product {
  MatrixRows<T> in;
  Panels<T> weights;
  int64_t first_column, columns;
  int64_t depth_block;  // the most rows of a panel that are read between two passes over `in`
  T* out;
  int64_t out_stride;
  Epilogue<T> epilogue;
  int64_t sum_length = kShortSums;
};

// out[r][j] += the sum over pixels p of in[offsets[p] + r] * panel[p][j], for j below `columns`:
// whole vectors, and no more than Tile::panel. If it `starts`, the old values count as zeros.
template <typename T>
struct Correlation {
  const T* in;
  const int64_t* offsets;
  int64_t pixels, rows, columns;
  const T* panel;
  T* out;
  int64_t out_stride;
  bool starts;
};

// out[j] += the sum over rows r of x[r * x_stride + j] * y[r * columns + j].
template <typename T>
struct ColumnDots {
  const T* x;
  int64_t x_stride;
  const T* y;
  int64_t rows, columns;
  T* out;
};

// `count` keys or values of `size` numbers each.
template <typename T>
struct CachedRows {
  const T* data;
  int64_t count, size, stride;
};

// How a window slides along one axis.
struct Axis {
  int64_t in, out, window, stride, dilation, before, after;
};

// One row of output of a depthwise convolution over one NHWC image. Weights are [h][w][channels].
// It does `count` of the channels, and each pointer is at the first of those.
template <typename T>
struct DepthwiseRow {
  const T* image;
  int64_t ring;  // row i of the image is stored as row i % ring
  Axis y, x;
  int64_t channels, count, row;
  const T* weights;
  T* out;
  Epilogue<T> epilogue;
};

// TensorFlow's MaxPool ignores a NaN, while its Max reduction keeps it.
enum class Pooling { kAverage, kMaximum, kMaximumKeepingNan };

// One pixel of a pool: reduces a rectangle, starting from `initial`, and divides a sum.
template <typename T>
struct PoolPixel {
  Pooling kind;
  const T* in;
  int64_t rows, columns, row_stride, channels;
  T initial, divisor;
  T* out;
};

// One pixel of a max pool's gradient, for `count` channels. It is added to `out`, which is laid out
// like `in`, at the first maximum of the rectangle.
template <typename T>
struct MaxPoolGradientPixel {
  const T* in;
  int64_t rows, columns, row_stride, channels, count;
  const T* gradient;
  T* out;
};

// Pixel i of the output is a + (b - a) * weights[i], where a is at first + firsts[i] and b is at
// second + seconds[i].
template <typename T>
struct Blend {
  const T *first, *second;
  const int64_t *firsts, *seconds;
  const T* weights;
  int64_t pixels, channels;
  T* out;
};

// Bag i is the sum of the table's rows that ids[starts[i]] to ids[starts[i + 1] - 1] name, each
// times its factor, over divisors[i]. Each row of the output has `per_row` bags side by side.
template <typename T>
struct Bags {
  const T* table;
  int64_t pitch, width;
  int64_t each;  // ids in a bag, if there are no starts
  int64_t per_row;
  const int64_t* ids = nullptr;  // without them, the rows come in turn
  const int64_t* starts = nullptr;
  const T *factors = nullptr, *divisors = nullptr;
  bool divides_by_zero = false;  // or else gives zeros
  T* out = nullptr;
  int64_t out_stride = 0;
};

// Element i is whether the last 23 bits of Philox's word i are at least `least`. Those bits are the
// fraction of a uniform float.
struct RandomMask {
  static constexpr uint64_t kRange = 1 << 23;
  uint64_t key;
  const uint64_t* counter;  // its lower half, and then its upper half
  uint64_t least;           // up to kRange

  // Keeps the numbers that are at least the rate. No number is at least NaN.
  __attribute__((always_inline)) static uint64_t LeastFor(double rate) {
    return rate <= 0 ? 0 : rate < 1 ? __builtin_ceil(rate * kRange) : kRange;
  }
};

// What Winograd's output transform found out about a tile. Its rounding error scales with the
// largest values in the tile, so a much smaller result has to be computed again directly.
struct TileCheck {
  bool is_finite;
  uint32_t imprecise;                  // a bit for each such pixel, row by row over the whole tile
  int64_t first_channel, end_channel;  // the range in which those pixels are imprecise
};

// The transforms of one WinogradTiling.
template <typename T>
struct Winograd {
  // Each of the three writes or reads one plane for each position in the tile.
  void (*filter)(const T* taps, int64_t tap_stride, int64_t channels, T* planes,
                 int64_t plane_stride);
  void (*input)(const T* const* pixels, int64_t channels, T* planes, int64_t plane_stride);
  // Writes the top left `rows` by `columns` of the tile.
  TileCheck (*output)(const T* planes, int64_t plane_stride, int64_t channels, int rows,
                      int columns, T* out, int64_t row_stride, int64_t pixel_stride,
                      const Epilogue<T>& epilogue);
};

template <typename T>
struct Kernels {
  Tile tile;
  void (*affine)(const AffineRows<T>&);
  void (*unary)(UnaryKind, const T* in, T* out, int64_t size);
  void (*binary)(const BinaryRows<T>&);
  // Whether no magnitude is above `limit`, or NaN.
  bool (*within)(const T* in, int64_t size, T limit);
  void (*product)(const Product<T>&);
  void (*correlate)(const Correlation<T>&);
  void (*column_dots)(const ColumnDots<T>&);
  void (*depthwise)(const DepthwiseRow<T>&);
  void (*pool)(const PoolPixel<T>&);
  void (*max_pool_gradient)(const MaxPoolGradientPixel<T>&);
  void (*blend)(const Blend<T>&);
  // The numerators of softmax(in * scale) for one row. Returns their sum.
  T (*exponentials)(const T* in, T scale, T* out, int64_t size);
  // Puts `fill` where the mask is 0.
  void (*overwrite)(const T* mask, T fill, T* out, int64_t size);
  // Unless it is `centred`, this is an RMS norm.
  void (*layer_norm)(const T* in, bool centred, const T* scale, const T* bias, T epsilon, T* out,
                     int64_t size);
  // The mean of each column, and the sums of the differences from that and of their squares.
  void (*moments)(const T* in, int64_t rows, int64_t columns, T* means, T* sums, T* squares);
  void (*sum_bags)(const Bags<T>&, int64_t begin, int64_t end);
  // One example of Factorization.
  void (*factorize)(const T* in, int64_t fields, int64_t width, T scale, bool sums, T* out);
  // For each row, whether it has a zero or a NaN.
  void (*find_zeros)(const T* in, int64_t rows, int64_t width, bool* found);
  // The two must not overlap.
  void (*copy)(Strided<const T> in, Strided<T> out, int64_t rows, int64_t columns);
  // One result for each row. A NaN anywhere in the row gives NaN.
  void (*reduce_rows)(Reduction, const T* in, int64_t stride, int64_t rows, int64_t columns,
                      T* out);
  // One row: x where the mask is not 0, and y elsewhere. Their column strides are 0 or 1.
  void (*select)(const T* mask, Strided<const T> x, Strided<const T> y, T* out, int64_t size);
  // Runs the instructions on `size` elements, which fill the register a whole number of times.
  void (*arithmetic)(const ArithmeticStep<T>* first, const ArithmeticStep<T>* end, int64_t size);
  // Writes the elements from `begin`, which is a multiple of 4, to `end`.
  void (*draw_mask)(const RandomMask&, int64_t begin, int64_t end, uint8_t* out);
  // Each of `count` queries has a row of scores, or of weights, and those rows are `stride` apart.
  void (*score_keys)(const CachedRows<T>&, const T* const* queries, int64_t count, T* scores,
                     int64_t stride);
  void (*mix_values)(const CachedRows<T>&, const T* weights, int64_t count, int64_t stride, T* out);
  void (*rotate)(const T* in, const T* cosines, const T* sines, int64_t half, T* out);
  const Winograd<T>* winograd;  // in the order of kWinogradTilings
};

template <Isa isa, typename T>
struct Compiled {
  static const Kernels<T> kKernels;  // defined by one compilation of kernels.cc
};

template <typename T, int I = kIsaCount - 1>
const Kernels<T>& KernelsFor(Isa isa) {
  if constexpr (I > 0) {
    if (static_cast<int>(isa) < I) return KernelsFor<T, I - 1>(isa);
  }
  return Compiled<static_cast<Isa>(I), T>::kKernels;
}

}  // namespace mkl
