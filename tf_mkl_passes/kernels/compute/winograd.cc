// Stride-1 convolution with fewer multiplications: transform tiles of the image, do one matrix
// product for each position in the tile, and transform back.
#include <atomic>

#include "compute/convolution.h"

namespace mkl {
namespace {

constexpr int kMostPositions = 36;

// For each position in the tile, a matrix with a row for each of some tiles.
template <typename T>
struct Planes {
  Planes(int64_t tiles, int64_t row_pitch) : pitch(row_pitch) {
    // The odd cache line keeps the planes out of each other's cache sets.
    constexpr int64_t kLine = kCacheLine / sizeof(T);
    stride = RoundUp(tiles * pitch, 2 * kLine) + kLine;
  }

  // The same planes in `memory`, starting with this tile and channel.
  Planes In(T* memory, int64_t tile = 0, int64_t channel = 0) const {
    Planes placed = *this;
    placed.data = memory, placed.first_tile = tile, placed.first_channel = channel;
    return placed;
  }

  T* At(int64_t position, int64_t tile, int64_t channel) const {
    return data + position * stride + (tile - first_tile) * pitch + (channel - first_channel);
  }

  int64_t pitch, stride;
  T* data = nullptr;
  int64_t first_tile = 0, first_channel = 0;
};

// Where the image comes from and where the result goes. `pitch` counts the numbers of a pixel.
template <typename T>
struct PlainEnds {
  using Pixel = T;
  const T* in;
  int64_t pitch;
  Epilogue<T> epilogue;
  T* out;
};

struct BfloatEnds {
  using Pixel = uint16_t;
  const Pixel* in;
  int64_t pitch;
  Requantization finish;
};

// The three steps, each on any part of the problem, and the schedules that order them.
template <typename T, typename Ends>
class Steps {
  using Pixel = typename Ends::Pixel;
  static constexpr bool kIsNarrow = std::is_same_v<Ends, BfloatEnds>;

 public:
  Steps(const Context& context, const WinogradPlan& plan, const ConvShape& shape,
        const Weights<T>& weights, const Ends& ends)
      : context_(context),
        kernels_(context.kernels<T>()),
        transforms_(kernels_.winograd[plan.map.index]),
        plan_(plan),
        map_(plan.map),
        s_(shape),
        ends_(ends),
        filter_(weights.matrix),
        zeros_(shape.in_channels),
        packed_(weights.Packed(context, {Form::kWinograd, {map_.index}},
                               Whole(shape.out_channels) * shape.in_channels * map_.positions,
                               [&](T* packed) { Pack(weights.matrix, packed); })) {}

  bool Run() {
    const bool by_tiles = plan_.schedule == WinogradPlan::kByTiles;
    by_tiles ? ByTiles() : InRounds();
    return finite_;
  }

 private:
  void ByTiles() {
    const int64_t height = plan_.products.rows.largest();
    const Planes<T> inputs(height, Whole(s_.in_channels)), sums(height, kWinogradChunk);
    context_.ParallelFor(plan_.products, [&](const Grid::Task& task) {
      T* const memory = context_.Scratch<T>(Size(inputs) + Size(sums));
      const Planes<T> own = inputs.In(memory, task.rows.begin);
      TransformInput(task.rows, {0, s_.in_channels}, own);
      Finish(task, own, sums, memory + Size(inputs));
    });
  }

  void InRounds() {
    Planes<T> inputs(map_.tiles, Whole(s_.in_channels));
    const Array<T> input_memory = context_.Temporary<T>(Size(inputs));
    inputs = inputs.In(input_memory.get());
    context_.ParallelFor(plan_.inputs, [&](const Grid::Task& task) {
      TransformInput(task.rows, task.columns, inputs);
    });
    if (plan_.schedule == WinogradPlan::kByChannels) {
      const Planes<T> sums(plan_.products.rows.largest(), kWinogradChunk);
      return context_.ParallelFor(plan_.products, [&](const Grid::Task& task) {
        Finish(task, inputs, sums, context_.Scratch<T>(Size(sums)));
      });
    }
    Planes<T> sums(map_.tiles, Whole(s_.out_channels));
    const Array<T> sum_memory = context_.Temporary<T>(Size(sums));
    sums = sums.In(sum_memory.get());
    context_.ParallelFor(plan_.products, [&](const Grid::Task& task) {
      EachChunk(task.columns,
                [&](Range channels) { Multiply(task.layer, task.rows, channels, inputs, sums); });
    });
    context_.ParallelFor(plan_.outputs, [&](const Grid::Task& task) {
      TransformOutput(task.rows, task.columns, sums);
    });
  }

  // The last two steps, a chunk at a time, with the sums in `memory`.
  void Finish(const Grid::Task& task, const Planes<T>& inputs, const Planes<T>& sums, T* memory) {
    EachChunk(task.columns, [&](Range channels) {
      const Planes<T> own = sums.In(memory, task.rows.begin, channels.begin);
      for (int p = 0; p < map_.positions; ++p) Multiply(p, task.rows, channels, inputs, own);
      TransformOutput(task.rows, channels, own);
    });
  }

  // Stored in the order of use: for each chunk and position, the Panels of one matrix.
  void Pack(const Matrix<T>& filter, T* packed) const {
    const int64_t panel = kernels_.tile.panel, c = s_.in_channels, taps = filter.depth / c;
    // Rows of the panels at a time, so that the taps of each are transformed while in cache.
    constexpr int64_t kBand = 32;
    const int64_t bands = DivUp(c, kBand);
    context_.ParallelFor(DivUp(s_.out_channels, panel) * bands, [&](int64_t task) {
      const int64_t first = task / bands * panel, top = task % bands * kBand;
      const int64_t width = std::min(panel, Whole(s_.out_channels - first));
      const int64_t height = std::min(kBand, c - top), size = height * width;
      T* const plain = context_.Scratch<T>(taps * size);
      for (int64_t tap = 0, row = top; tap < taps; ++tap, row += c) {
        filter.ReadPanel(kernels_, {row, row + height}, first, width, plain + tap * size);
      }
      const int64_t chunk = first / kWinogradChunk * kWinogradChunk;
      T* const out = packed + (chunk * map_.positions + first - chunk) * c + top * width;
      transforms_.filter(plain, size, size, out, ChunkWidth(chunk) * c);
    });
  }

  void TransformInput(Range tiles, Range channels, const Planes<T>& planes) const {
    const ConvShape s = s_;
    for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
      const auto [image, top, left] = map_.CornerOf(tile);
      const Pixel* pixels[kMostPositions];
      for (int i = 0; i < map_.size_h; ++i) {
        for (int j = 0; j < map_.size_w; ++j) {
          const int64_t y = top + i * s.y.dilation - s.y.before,
                        x = left + j * s.x.dilation - s.x.before;
          const bool inside = y >= 0 && y < s.y.in && x >= 0 && x < s.x.in;
          const int64_t pixel = (image * s.y.in + y) * s.x.in + x;
          pixels[i * map_.size_w + j] =
              inside ? ends_.in + pixel * ends_.pitch + channels.begin : zeros_.data();
        }
      }
      T* const out = planes.At(0, tile, channels.begin);
      if constexpr (kIsNarrow) {
        NarrowKernelsFor(context_.machine.isa)
            .winograd_input(pixels, channels.size(), out, planes.stride);
      } else {
        transforms_.input(pixels, channels.size(), out, planes.stride);
      }
    }
  }

  // `channels` are of one chunk.
  void Multiply(int64_t position, Range tiles, Range channels, const Planes<T>& inputs,
                const Planes<T>& sums) const {
    const int64_t chunk = channels.begin / kWinogradChunk * kWinogradChunk,
                  width = ChunkWidth(chunk);
    const T* panels = packed_.get() + (chunk * map_.positions + position * width) * s_.in_channels;
    kernels_.product(
        {{inputs.At(position, tiles.begin, 0), tiles.size(), s_.in_channels, inputs.pitch},
         {panels, width},
         channels.begin - chunk,
         Whole(channels.size()),
         plan_.depth_block,
         sums.At(position, tiles.begin, channels.begin),
         sums.pitch,
         {},
         kLongSums});
  }

  void TransformOutput(Range tiles, Range channels, const Planes<T>& sums) {
    if constexpr (kIsNarrow) {
      EachChunk(channels, [&](Range chunk) { RecodeOutput(tiles, chunk, sums); });
    } else {
      const int64_t c = s_.out_channels;
      for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
        const auto [image, y, x] = map_.CornerOf(tile);
        const int64_t start = ((image * s_.y.out + y) * s_.x.out + x) * c + channels.begin;
        WriteTile(tile, image, y, x, channels, sums, ends_.out + start, s_.x.out * c * map_.step_h,
                  c * map_.step_w, ends_.epilogue.At(start, channels.begin));
      }
    }
  }

  // Some tiles that lie side by side wait in L1, and then each row of them gets the epilogue.
  void RecodeOutput(Range tiles, Range channels, const Planes<T>& sums) {
    constexpr WinogradTiling t = kWinogradTilings[kBfloatTiling];
    constexpr int64_t kPixels = 6 * t.out_w, kRow = kPixels * kWinogradChunk;
    alignas(kCacheLine) T block[t.out_h][kRow];
    for (int64_t tile = tiles.begin; tile < tiles.end;) {
      const auto [image, top, left] = map_.CornerOf(tile);
      const int64_t count = std::min({kPixels, s_.x.out - left, (tiles.end - tile) * t.out_w});
      for (int64_t x = 0; x < count; x += t.out_w, ++tile) {
        WriteTile(tile, image, top, left + x, channels, sums, block[0] + x * kWinogradChunk, kRow,
                  kWinogradChunk, {});
      }
      for (int64_t y = top; y < std::min(top + t.out_h, s_.y.out); ++y) {
        Requantization row = ends_.finish.Part((image * s_.y.out + y) * s_.x.out + left, count,
                                               channels.begin, channels.size());
        row.in = {block[y - top], Element::kFloat, sizeof(T) * kWinogradChunk};
        NarrowKernelsFor(context_.machine.isa).requantize(row);
      }
    }
  }

  void WriteTile(int64_t tile, int64_t image, int64_t y, int64_t x, Range channels,
                 const Planes<T>& sums, T* out, int64_t row_stride, int64_t pixel_stride,
                 const Epilogue<T>& epilogue) {
    const TileCheck check =
        transforms_.output(sums.At(0, tile, channels.begin), sums.stride, channels.size(),
                           std::min<int64_t>(map_.tiling.out_h, Left(s_.y, y)),
                           std::min<int64_t>(map_.tiling.out_w, Left(s_.x, x)), out, row_stride,
                           pixel_stride, epilogue);
    if (!check.is_finite) finite_ = false;
    for (uint32_t pixels = check.imprecise; pixels && finite_; pixels &= pixels - 1) {
      const int pixel = __builtin_ctz(pixels);
      const int down = pixel / map_.tiling.out_w, across = pixel % map_.tiling.out_w;
      const int64_t at = down * row_stride + across * pixel_stride + check.first_channel;
      WritePixelDirectly(image, y + down * map_.step_h, x + across * map_.step_w,
                         {channels.begin + check.first_channel, channels.begin + check.end_channel},
                         out + at, epilogue.At(at, check.first_channel));
    }
  }

  // The pixel is a weighted sum of the filter's rows, so this needs no second packed copy of it.
  void WritePixelDirectly(int64_t image, int64_t y, int64_t x, Range channels, T* out,
                          const Epilogue<T>& epilogue) const {
    context_.tally.Add(Algorithm::kPixelAfterWinograd);
    std::vector<int64_t> rows(s_.depth());
    std::vector<T> factors(s_.depth());
    int64_t count = 0;
    for (int64_t tap = 0; tap < s_.y.window * s_.x.window; ++tap) {
      const int64_t row = y + tap / s_.x.window * s_.y.dilation - s_.y.before;
      const int64_t column = x + tap % s_.x.window * s_.x.dilation - s_.x.before;
      if (row < 0 || row >= s_.y.in || column < 0 || column >= s_.x.in) continue;
      const Pixel* const in = ends_.in + ((image * s_.y.in + row) * s_.x.in + column) * ends_.pitch;
      for (int64_t c = 0; c < s_.in_channels; ++c) {
        rows[count] = tap * s_.in_channels + c, factors[count] = Widened(in[c]);
        count += factors[count] != 0;
      }
    }
    const int64_t size = channels.size();
    Bags<T> sum = {
        filter_.data + channels.begin, filter_.depth_stride, size, count, 1, rows.data()};
    sum.factors = factors.data(), sum.out = out;
    kernels_.sum_bags(sum, 0, 1);
    const T* const scale = filter_.scale ? filter_.scale + channels.begin : nullptr;
    kernels_.affine({out, 0, out, 0, 1, size, scale, epilogue.bias, {}});
    kernels_.affine({out, 0, out, 0, 1, size, nullptr, epilogue.addend, epilogue.activation});
  }

  // How many of a tile's pixels from `start` on could lie inside the output.
  static int64_t Left(const Axis& a, int64_t start) {
    return a.dilation == 1 ? a.out - start : DivUp(a.out - start, a.dilation);
  }

  static T Widened(Pixel value) {
    if constexpr (kIsNarrow) return __builtin_bit_cast(float, uint32_t{value} << 16);
    return value;
  }

  template <typename Body>
  void EachChunk(Range channels, const Body& body) const {
    for (int64_t begin = channels.begin, end; begin < channels.end; begin = end) {
      end = std::min(channels.end, RoundUp(begin + 1, kWinogradChunk));
      body(Range{begin, end});
    }
  }

  // The count is rounded up to whole vectors.
  int64_t Whole(int64_t channels) const { return (channels + width_ - 1) & -width_; }
  int64_t ChunkWidth(int64_t first) const {
    return std::min(kWinogradChunk, Whole(s_.out_channels - first));
  }
  int64_t Size(const Planes<T>& planes) const { return map_.positions * planes.stride; }

  const Context& context_;
  const Kernels<T>& kernels_;
  const int64_t width_ = kernels_.tile.width;
  const Winograd<T>& transforms_;
  const WinogradPlan& plan_;
  const TileMap& map_;
  const ConvShape& s_;
  const Ends ends_;
  const Matrix<T>& filter_;
  const std::vector<Pixel> zeros_;
  const Array<const T> packed_;
  std::atomic<bool> finite_{true};
};

}  // namespace

template <typename T>
bool WinogradConv(const Context& context, const WinogradPlan& plan, const ConvShape& s, const T* in,
                  const Weights<T>& weights, const Epilogue<T>& epilogue, T* out) {
  context.tally.Add(Algorithm::kWinograd);
  return Steps(context, plan, s, weights, PlainEnds<T>{in, s.in_channels, epilogue, out}).Run();
}

bool WinogradBfloat(const Context& context, const WinogradPlan& plan, const ConvShape& s,
                    const TypedMatrix& in, const Weights<float>& weights,
                    const Requantization& finish) {
  context.tally.Add(Algorithm::kWinograd);
  const BfloatEnds ends = {static_cast<const uint16_t*>(in.data), in.stride / 2, finish};
  return Steps(context, plan, s, weights, ends).Run();
}

#define MKL_INSTANTIATE(T) template decltype(WinogradConv<T>) WinogradConv<T>;
MKL_EACH_ELEMENT(MKL_INSTANTIATE)

}  // namespace mkl
