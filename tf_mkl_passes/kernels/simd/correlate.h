// The sums over pixels that make a filter's gradient.
#pragma once

// The product's register tile, with the left matrix read down its columns.
template <int Rows, int Vectors>
struct CorrelationTile {
  static void Run(const Correlation<T>& given, int64_t row) {
    constexpr int kColumns = Vectors * kWidth;
    const Correlation<T> c = given;
    T* const out = c.out + row * c.out_stride;
    Registers<Rows, Vectors> tile;
    tile.EachAt(out, c.out_stride, [&](Vec& sum, T* at, int column) MKL_LAMBDA {
      sum = Vec{};
      if (StartsPairOfLines(column)) __builtin_prefetch(at, 1);
    });
    _Pragma("GCC unroll 4") for (int64_t pixel = 0; pixel < c.pixels; ++pixel) {
      const T* in = c.in + row + c.offsets[pixel];
      tile.Step([&](int r) MKL_LAMBDA { return in[r]; }, c.panel + pixel * kColumns);
    }
    if (!c.starts) {
      tile.EachAt(out, c.out_stride, [&](Vec& sum, T* at, int) MKL_LAMBDA { sum += Load(at); });
    }
    tile.EachAt(out, c.out_stride, [&](Vec& sum, T* at, int) MKL_LAMBDA { Store(at, sum); });
  }
};

void Correlate(const Correlation<T>& c) {
  static constexpr BySize<CorrelationTile> kTiles;
  const int64_t tiles = Parts(c.rows, kTileRows);
  for (int64_t i = 0, row = 0; i < tiles; ++i) {
    const int64_t height = c.rows / tiles + (i < c.rows % tiles);
    kTiles.loops[c.columns / kWidth - 1][height - 1](c, row);
    row += height;
  }
}

template <int Vectors, typename Lanes>
MKL_INLINE void ColumnDotBlock(const ColumnDots<T>& d, int64_t column, Lanes lanes) {
  Vec sums[Vectors] = {};
  for (int64_t row = 0; row < d.rows; ++row) {
    const T *x = d.x + row * d.x_stride + column, *y = d.y + row * d.columns + column;
    MKL_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      sums[v] += Load(x + v * kWidth, lanes) * Load(y + v * kWidth, lanes);
    }
  }
  MKL_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    T* out = d.out + column + v * kWidth;
    Store(out, Load(out, lanes) + sums[v], lanes);
  }
}

void AddColumnDots(const ColumnDots<T>& given) {
  const ColumnDots<T> d = given;
  int64_t column = 0;
  for (; column + 4 * kWidth <= d.columns; column += 4 * kWidth) {
    ColumnDotBlock<4>(d, column, Whole{});
  }
  EachVector(column, d.columns,
             [&](int64_t c, auto lanes) MKL_LAMBDA { ColumnDotBlock<1>(d, c, lanes); });
}
