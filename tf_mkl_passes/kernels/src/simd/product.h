// The matrix product under convolutions, dense layers, Winograd and attention.
#pragma once

constexpr int kPanel = 2 * kWidth;

// `Rows` rows by `Vectors` vectors of one panel, held in registers. Meanwhile it fetches a cache
// line from `ahead` every fourth step: at batch 1 each weight comes from main memory.
template <int Rows, int Vectors>
void Tile(const Product& p, int64_t row, int64_t column, const float* panel, const char* ahead,
          int64_t ahead_step) {
  Vec sums[Rows][Vectors] = {};
  for (int64_t tap = 0; tap < p.taps; ++tap) {
    const float* in[Rows];
    MKL_UNROLL
    for (int r = 0; r < Rows; ++r) in[r] = p.in + p.row_offsets[row + r] + p.tap_offsets[tap];
    auto step = [&](int64_t k) MKL_LAMBDA {
      Vec weights[Vectors];
      MKL_UNROLL
      for (int v = 0; v < Vectors; ++v) weights[v] = Load(panel + v * kWidth);
      panel += kPanel;
      MKL_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Vec x = Splat(in[r][k]);
        MKL_UNROLL
        for (int v = 0; v < Vectors; ++v) sums[r][v] += x * weights[v];
      }
    };
    const int64_t depth = p.depth;
    int64_t k = 0;
    for (; k + 4 <= depth; k += 4) {
      __builtin_prefetch(ahead, 0, 2);
      ahead += ahead_step;
      step(k), step(k + 1), step(k + 2), step(k + 3);
    }
    for (; k < depth; ++k) step(k);
  }
  const Finisher finisher(p.epilogue);
  float* const out = p.out;
  const int64_t stride = p.out_stride;
  if (column + Vectors * kWidth <= p.columns) {
    MKL_UNROLL
    for (int r = 0; r < Rows; ++r) {
      MKL_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const int64_t c = column + v * kWidth;
        finisher.Put(sums[r][v], out, (row + r) * stride + c, c, Whole{});
      }
    }
    return;
  }
  float spilled[Rows][Vectors * kWidth];
  MKL_UNROLL
  for (int r = 0; r < Rows; ++r) {
    MKL_UNROLL
    for (int v = 0; v < Vectors; ++v) Store(spilled[r] + v * kWidth, sums[r][v]);
  }
  for (int r = 0; r < Rows; ++r) {
    EachVector(column, p.columns, [&](int64_t c, auto lanes) MKL_LAMBDA {
      finisher.Put(Load(spilled[r] + c - column), out, (row + r) * stride + c, c, lanes);
    });
  }
}

using TileFunction = decltype(&Tile<1, 1>);
constexpr TileFunction kTiles[2][kTileRows] = {
    {Tile<1, 1>, Tile<2, 1>, Tile<3, 1>, Tile<4, 1>, Tile<5, 1>, Tile<6, 1>},
    {Tile<1, 2>, Tile<2, 2>, Tile<3, 2>, Tile<4, 2>, Tile<5, 2>, Tile<6, 2>}};

void Multiply(const Product& p) {
  // Rows are shared out evenly: a tile of one or two rows would leave the FMA units idle.
  const int64_t tiles = (p.rows + kTileRows - 1) / kTileRows;
  const int64_t height = p.rows / tiles, taller = p.rows % tiles;
  const int64_t panel_size = p.taps * p.depth * kPanel;
  // Between them, a panel's tiles fetch the next panel, as far as a line every fourth step allows.
  const int64_t ahead_step = Least(64, 4 * kPanel * sizeof(float) / tiles);
  const int64_t ahead_share = p.taps * p.depth / 4 * ahead_step;
  const float* panel = p.panels;
  for (int64_t column = 0; column < p.columns; column += kPanel, panel += panel_size) {
    const TileFunction* by_rows = kTiles[p.columns - column > kWidth];
    const char* ahead = reinterpret_cast<const char*>(panel + panel_size);
    for (int64_t tile = 0, row = 0; tile < tiles; ++tile, ahead += ahead_share) {
      const int64_t rows = height + (tile < taller);
      by_rows[rows - 1](p, row, column, panel, ahead, ahead_step);
      row += rows;
    }
  }
  Finisher(p.epilogue).Complete(p.out, p.out_stride, p.rows, p.columns);
}
