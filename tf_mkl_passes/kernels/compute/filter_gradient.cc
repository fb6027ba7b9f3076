// The gradient of a convolution by its filter. Tasks sum over their own pixels, and the partial
// sums are added in a fixed order, so results repeat.
#include <cstring>

#include "compute/convolution.h"
#include "compute/patches.h"

namespace mkl {
namespace {

template <typename T>
void AddRows(const Kernels<T>& kernels, const T* rows, int64_t count, int64_t width, T* sums) {
  for (int64_t i = 0; i < count; ++i) {
    kernels.binary(
        {BinaryKind::kAdd, {sums, 0, false}, {rows + i * width, 0, false}, sums, 1, width});
  }
}

// Where a task keeps its panels of sums, each `width` wide. `bias` is null if none is wanted.
template <typename T>
struct Sums {
  T *filter, *bias;
  int64_t width, row_stride, panel_stride;
};

// Adds one block of pixels to the sums, or `starts` them. `gradient` holds their columns, and a row
// for each pixel.
template <typename T>
void AddBlock(const Context& context, const Patches<T>& patches, int64_t pixel,
              const Matrix<T>& gradient, const Sums<T>& sums, bool starts) {
  constexpr int64_t kBandRows = 24;
  const int64_t width = sums.width;
  const Kernels<T>& kernels = context.kernels<T>();
  const MatrixRows<T>& image = patches.rows();
  const int64_t panels = DivUp(gradient.columns, width);
  const int64_t count = gradient.depth, depth = image.tap_count * image.run;
  T* const band = context.Scratch<T>(kBlockPixels * (kBandRows + panels * width));
  auto panel = [&](int64_t i) { return band + kBlockPixels * (kBandRows + i * width); };
  for (int64_t i = 0; i < panels; ++i) {
    gradient.ReadPanel(kernels, {0, count}, i * width, width, panel(i));
    if (!sums.bias) continue;
    if (starts) std::fill_n(sums.bias + i * sums.panel_stride, width, T{});
    AddRows(kernels, panel(i), count, width, sums.bias + i * sums.panel_stride);
  }
  int64_t offsets[kBlockPixels], band_offsets[kBlockPixels];
  patches.Locate({pixel, pixel + count}, offsets);
  for (int64_t i = 0; i < count; ++i) band_offsets[i] = i * kBandRows;
  for (int64_t row = 0, rows; row < depth; row += rows) {
    rows = std::min(kBandRows, image.run - row % image.run);
    const T* in = image.data + image.taps[row / image.run] + row % image.run;
    // Pixels that are far apart compete for a few cache sets, so a copy pays if it is reused.
    const bool copied = panels >= 4 && rows == kBandRows;
    for (int64_t i = 0; copied && i < count; ++i) {
      std::memcpy(band + i * kBandRows, in + offsets[i], kBandRows * sizeof(T));
    }
    for (int64_t i = 0; i < panels; ++i) {
      kernels.correlate({copied ? band : in, copied ? band_offsets : offsets, count, rows, width,
                         panel(i), sums.filter + i * sums.panel_stride + row * sums.row_stride,
                         sums.row_stride, starts});
    }
  }
}

// The partial sums are stored as [parts][panels][depth + 1][width].
template <typename T>
void AddParts(const Context& context, const Grid& grid, T* sums, int64_t depth, T* filter,
              T* bias) {
  const Kernels<T>& kernels = context.kernels<T>();
  const int64_t width = grid.columns.unit, columns = grid.columns.size, parts = grid.rows.parts;
  const int64_t part_size = RoundUp(columns, width) * (depth + 1);
  context.ParallelRanges(part_size, parts - 1, [&](int64_t begin, int64_t end) {
    for (int64_t part = 1; part < parts; ++part) {
      AddRows(kernels, sums + part * part_size + begin, 1, end - begin, sums + begin);
    }
  });
  constexpr int64_t kRows = 8;
  auto copy = [&](int64_t row, int64_t rows, T* out) {
    for (int64_t column = 0; column < columns; column += width) {
      const T* from = sums + column * (depth + 1) + row * width;
      const int64_t count = std::min(width, columns - column);
      kernels.affine({from, width, out + column, columns, rows, count, nullptr, nullptr, {}});
    }
  };
  context.ParallelRanges(DivUp(depth, kRows), kRows * columns, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin * kRows; row < std::min(depth, end * kRows); row += kRows) {
      copy(row, std::min(kRows, depth - row), filter + row * columns);
    }
  });
  if (bias) copy(depth, 1, bias);
}

template <typename T>
void Ungrouped(const Context& context, const Grid& grid, const ConvShape& s, const T* in,
               const T* out_gradient, T* filter, T* bias) {
  const Patches<T> patches(context, s, in);
  const int64_t c = s.out_channels, width = grid.columns.unit, height = s.depth() + 1;
  const int64_t part_size = RoundUp(c, width) * height;
  // A single part is summed where it belongs.
  const bool is_in_place = grid.rows.parts == 1 && c % width == 0;
  const Array<T> sums = context.Temporary<T>(is_in_place ? 0 : Count({grid.rows.parts, part_size}));
  context.ParallelFor(grid.tasks(), [&](int64_t task) {
    const int64_t part = task / grid.columns.parts;
    const Range pixels = grid.rows[part], columns = grid.columns[task % grid.columns.parts];
    Sums<T> own = {filter + columns.begin, bias ? bias + columns.begin : nullptr, width, c, width};
    if (!is_in_place) {
      T* const first = sums.get() + part * part_size + columns.begin * height;
      own = {first, bias ? first + s.depth() * width : nullptr, width, width, height * width};
      for (int64_t i = 0; i < DivUp(columns.size(), width); ++i) {
        std::fill_n(first + (i * height + s.depth()) * width, width, T{});
      }
    }
    for (int64_t pixel = pixels.begin; pixel < pixels.end; pixel += kBlockPixels) {
      const Matrix<T> gradient = {out_gradient + pixel * c + columns.begin,
                                  std::min(kBlockPixels, pixels.end - pixel), columns.size(), c, 1};
      AddBlock(context, patches, pixel, gradient, own, pixel == pixels.begin);
    }
  });
  if (!is_in_place) AddParts(context, grid, sums.get(), s.depth(), filter, bias);
}

template <typename T>
void Depthwise(const Context& context, const Grid& grid, const ConvShape& s, const T* in,
               const T* out_gradient, T* filter, T* bias) {
  const Kernels<T>& kernels = context.kernels<T>();
  const int64_t c = s.in_channels, size = s.depth() * c, parts = grid.rows.parts;
  const Array<T> sums = context.Temporary<T>(Count({parts, size + c}));
  context.ParallelFor(parts, [&](int64_t part) {
    T* const out = sums.get() + part * (size + c);
    std::fill_n(out, size + c, T{});
    for (auto [row, last] = grid.rows[part]; row < last; ++row) {
      const T* gradient = out_gradient + row * s.x.out * c;
      for (int64_t tap = 0; tap < s.depth(); ++tap) {
        const int64_t y = row % s.y.out * s.y.stride + tap / s.x.window * s.y.dilation - s.y.before;
        const int64_t left = tap % s.x.window * s.x.dilation - s.x.before;
        const int64_t first = DivUp(std::max<int64_t>(0, -left), s.x.stride);
        const int64_t end =
            std::min(s.x.out, DivUp(std::max<int64_t>(0, s.x.in - left), s.x.stride));
        if (y < 0 || y >= s.y.in || first >= end) continue;
        const int64_t pixel = (row / s.y.out * s.y.in + y) * s.x.in + left + first * s.x.stride;
        kernels.column_dots(
            {in + pixel * c, s.x.stride * c, gradient + first * c, end - first, c, out + tap * c});
      }
      if (bias) AddRows(kernels, gradient, s.x.out, c, out + size);
    }
  });
  AddRows(kernels, sums.get() + size + c, parts - 1, size + c, sums.get());
  std::copy_n(sums.get(), size, filter);
  if (bias) std::copy_n(sums.get() + size, c, bias);
}

}  // namespace

template <typename T>
void FilterGradient(const Context& context, const FilterGradientPlan& plan, const ConvShape& s,
                    const T* in, const T* out_gradient, T* filter, T* bias) {
  context.tally.Add(Algorithm::kFilterGradient);
  (s.groups > 1 ? Depthwise<T> : Ungrouped<T>)(context, plan.grid, s, in, out_gradient, filter,
                                               bias);
}

#define MKL_INSTANTIATE(T) template decltype(FilterGradient<T>) FilterGradient<T>;
MKL_EACH_ELEMENT(MKL_INSTANTIATE)

}  // namespace mkl
