// The matrix product under convolutions, dense layers, Winograd and attention.
#pragma once

constexpr int kPanel = 2 * kWidth;

// The weights to fetch from main memory while a panel is in use: those of the next one.
struct Lookahead {
  const char* next;
  int64_t step;  // bytes for every two steps of depth
};

// `Rows` rows by `Vectors` vectors of one panel, held in registers.
template <int Rows, int Vectors>
MKL_INLINE void Accumulate(const Product& p, int64_t row, const float* panel, Lookahead& ahead,
                           Vec (&sums)[Rows][Vectors]) {
  const int64_t depth = p.depth, ahead_step = ahead.step;
  const char* next = ahead.next;
  for (int64_t tap = 0; tap < p.taps; ++tap) {
    const float* in[Rows];
    MKL_UNROLL
    for (int r = 0; r < Rows; ++r) in[r] = p.in + p.tap_offsets[tap] + p.row_offsets[row + r];
    auto step = [&](int64_t k) MKL_LAMBDA {
      Vec weights[Vectors];
      MKL_UNROLL
      for (int v = 0; v < Vectors; ++v) weights[v] = Load(panel + v * kWidth);
      panel += kPanel;
      MKL_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Vec x = Splat(in[r][k]);
        MKL_UNROLL
        for (int v = 0; v < Vectors; ++v) AddProduct(sums[r][v], x, weights[v]);
      }
    };
    int64_t k = 0;
    for (; k + 4 <= depth; k += 4) {
      __builtin_prefetch(next, 0, 2);
      step(k), step(k + 1);
      __builtin_prefetch(next + ahead_step, 0, 2);
      step(k + 2), step(k + 3);
      next += 2 * ahead_step;
    }
    for (; k < depth; ++k) step(k);
  }
  ahead.next = next;
}

// `count` tiles of `Rows` rows each, from `row` on.
template <int Rows, int Vectors>
void Tiles(const Product& given, int64_t row, int64_t count, int64_t column, const float* panel,
           Lookahead& ahead) {
  const Product p = given;
  const Finisher finisher(p.epilogue);
  const int64_t columns = Least(p.columns - column, Vectors * kWidth), stride = p.out_stride;
  const bool whole = columns == Vectors * kWidth;
  alignas(Vec) float bias[Vectors * kWidth] = {};
  EachVector(0, finisher.bias ? columns : 0, [&](int64_t c, auto lanes) MKL_LAMBDA {
    Store(bias + c, Load(finisher.bias + column + c, lanes));
  });

  for (; count > 0; --count, row += Rows) {
    Vec sums[Rows][Vectors];
    auto each = [&](auto body) MKL_LAMBDA {
      MKL_UNROLL
      for (int r = 0; r < Rows; ++r) {
        MKL_UNROLL
        for (int v = 0; v < Vectors; ++v) body(sums[r][v], r, v * kWidth);
      }
    };
    float* const out = p.out + row * stride + column;
    const float* const addend = finisher.addend ? finisher.addend + (out - p.out) : nullptr;
    // The rows of the output are far apart, so no hardware prefetcher will fetch them.
    each([&](Vec& sum, int r, int c) MKL_LAMBDA {
      sum = Load(bias + c);
      if (c == 0) __builtin_prefetch(out + r * stride, 1);
    });
    if (addend) {
      each([&](Vec&, int r, int c) MKL_LAMBDA {
        if (c == 0) __builtin_prefetch(addend + r * stride);
      });
    }
    Accumulate(p, row, panel, ahead, sums);
    if (whole) {
      if (addend)
        each([&](Vec& sum, int r, int c) MKL_LAMBDA { sum += Load(addend + r * stride + c); });
      if (finisher.clamps)
        each([&](Vec& sum, int, int) MKL_LAMBDA { sum = finisher.Clamped(sum); });
      each([&](Vec& sum, int r, int c) MKL_LAMBDA { Store(out + r * stride + c, sum); });
      continue;
    }
    float spilled[Rows][Vectors * kWidth];
    each([&](Vec& sum, int r, int c) MKL_LAMBDA { Store(spilled[r] + c, sum); });
    for (int r = 0; r < Rows; ++r) {
      EachVector(0, columns, [&](int64_t c, auto lanes) MKL_LAMBDA {
        const Vec extra = addend ? Load(addend + r * stride + c, lanes) : Vec{};
        Store(out + r * stride + c, finisher.Clamped(Load(spilled[r] + c) + extra), lanes);
      });
    }
  }
}

using TileFunction = decltype(&Tiles<1, 1>);
constexpr TileFunction kTiles[2][kTileRows] = {
    {Tiles<1, 1>, Tiles<2, 1>, Tiles<3, 1>, Tiles<4, 1>, Tiles<5, 1>, Tiles<6, 1>},
    {Tiles<1, 2>, Tiles<2, 2>, Tiles<3, 2>, Tiles<4, 2>, Tiles<5, 2>, Tiles<6, 2>}};

void Multiply(const Product& p) {
  // Rows are shared out evenly: a tile of one or two rows would leave the FMA units idle.
  const int64_t tiles = (p.rows + kTileRows - 1) / kTileRows;
  const int64_t height = p.rows / tiles, taller = p.rows % tiles;
  const int64_t panel_size = p.taps * p.depth * kPanel;
  // Between them, a panel's tiles fetch the next panel, as far as a line every other step allows.
  const int64_t ahead_step = Least(64, 2 * kPanel * sizeof(float) / tiles);
  const float* panel = p.panels;
  for (int64_t column = 0; column < p.columns; column += kPanel, panel += panel_size) {
    const TileFunction* by_rows = kTiles[p.columns - column > kWidth];
    Lookahead ahead = {reinterpret_cast<const char*>(panel + panel_size), ahead_step};
    if (taller) by_rows[height](p, 0, taller, column, panel, ahead);
    by_rows[height - 1](p, taller * (height + 1), tiles - taller, column, panel, ahead);
  }
  Finisher(p.epilogue).Complete(p.out, p.out_stride, p.rows, p.columns);
}
