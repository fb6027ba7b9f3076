#include "compute/elementwise.h"

namespace mkl {
namespace {

// One axis of a broadcast, after neighbours that broadcast alike are merged.
struct Run {
  int64_t size, x_stride, y_stride;
};

// Returns the merged axes, innermost first. There are at least two.
std::vector<Run> Runs(const Dims& x_dims, const Dims& y_dims, const Dims& dims) {
  const Dims x = WithRank(x_dims, dims.size()), y = WithRank(y_dims, dims.size());
  std::vector<Run> runs;
  int64_t x_size = 1, y_size = 1;
  for (size_t i = dims.size(); i-- > 0; x_size *= x[i], y_size *= y[i]) {
    if (dims[i] == 1) continue;
    const Run run = {dims[i], x[i] == 1 ? 0 : x_size, y[i] == 1 ? 0 : y_size};
    if (!runs.empty() && !runs.back().x_stride == !run.x_stride &&
        !runs.back().y_stride == !run.y_stride) {
      runs.back().size *= run.size;
    } else {
      runs.push_back(run);
    }
  }
  while (runs.size() < 2) runs.push_back({1, 0, 0});
  return runs;
}

}  // namespace

template <typename T>
void MapChannels(const Context& context, const Layout& layout, const T* in,
                 const ChannelMap<T>& map, T* out) {
  if (Count(layout.dims) == 0) return;
  constexpr int64_t kShortRow = 16;
  const Kernels<T>& kernels = context.kernels<T>();
  const T *scale = map.scale, *bias = map.bias;
  const int64_t total = Count(layout.stored());
  const int64_t channels = Channels(layout.dims);
  auto rows = [&](int64_t start, int64_t count, int64_t stride, int64_t first, int64_t columns) {
    kernels.affine({in + start, stride, out + start, stride, count, columns,
                    scale ? scale + first : nullptr, bias ? bias + first : nullptr,
                    map.activation});
  };
  if (!scale && !bias) {
    context.ParallelRanges(total, 2,
                           [&](int64_t begin, int64_t end) { rows(begin, 1, 0, 0, end - begin); });
  } else if (layout.block == 0 && channels < kShortRow && total > 4 * kShortRow * channels) {
    // Rows such as RGB pixels do not fill a vector, so take many at a time.
    const int64_t wide = channels * kShortRow;
    std::vector<T> repeated(2 * wide);
    for (int64_t i = 0; i < wide; ++i) {
      repeated[i] = scale ? scale[i % channels] : 1;
      repeated[wide + i] = bias ? bias[i % channels] : T{};
    }
    scale = repeated.data(), bias = scale + wide;
    context.ParallelRanges(total / wide, wide, [&](int64_t begin, int64_t end) {
      rows(begin * wide, end - begin, wide, 0, wide);
    });
    rows(total / wide * wide, 1, 0, 0, total % wide);
  } else if (layout.block == 0) {
    context.ParallelRanges(total / channels, channels, [&](int64_t begin, int64_t end) {
      rows(begin * channels, end - begin, channels, 0, channels);
    });
  } else {
    const int64_t blocks = DivUp(channels, layout.block), pixels = layout.dims[1] * layout.dims[2];
    context.ParallelRanges(layout.dims[0] * blocks, pixels * layout.block,
                           [&](int64_t begin, int64_t end) {
                             for (int64_t plane = begin; plane < end; ++plane) {
                               const int64_t first = plane % blocks * layout.block;
                               rows(plane * pixels * layout.block, pixels, layout.block, first,
                                    std::min<int64_t>(layout.block, channels - first));
                             }
                           });
  }
  ClearPadding(layout, out);
}

template <typename T>
void ClearPadding(const Layout& layout, T* data) {
  const auto& [dims, block] = layout;
  if (block == 0 || dims[3] % block == 0) return;
  const int64_t used = dims[3] % block, blocks = DivUp(dims[3], block), pixels = dims[1] * dims[2];
  for (int64_t image = 0; image < dims[0]; ++image) {
    T* last = data + ((image + 1) * blocks - 1) * pixels * block;
    for (int64_t p = 0; p < pixels; ++p) std::fill_n(last + p * block + used, block - used, T{});
  }
}

template <typename T>
void Combine(const Context& context, BinaryKind kind, Shaped<T> x, Shaped<T> y, const Dims& dims,
             T* out) {
  const Kernels<T>& kernels = context.kernels<T>();
  const std::vector<Run> runs = Runs(x.dims, y.dims, dims);
  const int64_t size = Count(dims);
  const Run inner = runs[0];
  auto combine = [&](int64_t x_at, int64_t y_at, int64_t out_at, int64_t rows, int64_t columns) {
    kernels.binary({kind,
                    {x.data + x_at, runs[1].x_stride, inner.x_stride == 0},
                    {y.data + y_at, runs[1].y_stride, inner.y_stride == 0},
                    out + out_at,
                    rows,
                    columns});
  };
  if (inner.size == size) {
    return context.ParallelRanges(inner.size, 1, [&](int64_t begin, int64_t end) {
      combine(begin * inner.x_stride, begin * inner.y_stride, begin, 1, end - begin);
    });
  }
  context.ParallelRanges(size / inner.size, inner.size, [&](int64_t row, int64_t end) {
    while (row < end) {
      int64_t x_at = 0, y_at = 0, rest = row;
      for (size_t i = 1; i < runs.size(); rest /= runs[i++].size) {
        x_at += rest % runs[i].size * runs[i].x_stride;
        y_at += rest % runs[i].size * runs[i].y_stride;
      }
      const int64_t rows = std::min(end - row, runs[1].size - row % runs[1].size);
      combine(x_at, y_at, row * inner.size, rows, inner.size);
      row += rows;
    }
  });
}

template <typename T>
void Repeat(Shaped<T> in, const Dims& dims, Range part, T* out) {
  const int64_t width = dims.back(), own = in.dims.back();
  for (int64_t row = part.begin / width, at = part.begin; at < part.end; ++row) {
    const T* from = in.data;
    int64_t stride = own, rest = row;
    for (size_t i = dims.size() - 1; i-- > 0; stride *= in.dims[i], rest /= dims[i]) {
      if (in.dims[i] > 1) from += rest % dims[i] % in.dims[i] * stride;
    }
    for (const int64_t end = std::min(part.end, (row + 1) * width); at < end;) {
      const int64_t skipped = (at - row * width) % own;
      const int64_t count = own == 1 ? end - at : std::min(own - skipped, end - at);
      out = own == 1 ? std::fill_n(out, count, *from) : std::copy_n(from + skipped, count, out);
      at += count;
    }
  }
}

template <typename T>
void Join(const Context& context, const std::vector<Shaped<T>>& parts, int axis,
          const ChannelMap<T>& map, const Dims& dims, T* out) {
  if (Count(dims) == 0) return;
  const Kernels<T>& kernels = context.kernels<T>();
  const int64_t rows = Count({dims.begin(), dims.begin() + axis}), row_size = Count(dims) / rows;
  Dims widths;
  for (const Shaped<T>& part : parts) widths.push_back(Count(part.dims) / rows);
  // Each pass takes enough rows to half fill L1, so that the output is written nearly in order.
  const int64_t step = std::max<int64_t>(1, context.machine.caches.l1 / 2 / sizeof(T) / row_size);
  context.ParallelRanges(rows, row_size, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; row += step) {
      int64_t column = 0;
      for (size_t i = 0; i < parts.size(); column += widths[i++]) {
        kernels.affine({parts[i].data + row * widths[i], widths[i], out + row * row_size + column,
                        row_size, std::min(step, end - row), widths[i],
                        map.scale ? map.scale + column : nullptr,
                        map.bias ? map.bias + column : nullptr, map.activation});
      }
    }
  });
}

template <typename T>
bool FoldShifts(const Context& context, const std::vector<const T*>& shifts, const T* scale,
                const T* bias, int64_t channels, T largest, T* out) {
  const Kernels<T>& kernels = context.kernels<T>();
  bool folds = !bias || kernels.within(bias, channels, largest);
  const Array<T> later = shifts.size() > 1 ? context.Temporary<T>(channels) : nullptr;
  for (size_t i = 0; i < shifts.size(); ++i) {
    T* const term = i ? later.get() : out;
    kernels.affine({shifts[i], 0, term, 0, 1, channels, scale, nullptr, {}});
    folds &= kernels.within(term, channels, largest);
    if (const T* more = i ? term : bias) {
      kernels.affine({out, 0, out, 0, 1, channels, nullptr, more, {}});
    }
  }
  return folds;
}

#define MKL_INSTANTIATE(T)                            \
  template decltype(MapChannels<T>) MapChannels<T>;   \
  template decltype(ClearPadding<T>) ClearPadding<T>; \
  template decltype(Combine<T>) Combine<T>;           \
  template decltype(Repeat<T>) Repeat<T>;             \
  template decltype(Join<T>) Join<T>;                 \
  template decltype(FoldShifts<T>) FoldShifts<T>;
MKL_EACH_ELEMENT(MKL_INSTANTIATE)

}  // namespace mkl
