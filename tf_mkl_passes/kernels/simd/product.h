// The matrix product under convolutions, dense layers, Winograd and attention.
#pragma once

// `Rows` rows by `Vectors` vectors of sums, held in registers.
template <int Rows, int Vectors>
struct Registers {
  Vec sums[Rows][Vectors];

  // Calls body(sum, row, first column).
  template <typename Body>
  MKL_INLINE void Each(const Body& body) {
    MKL_UNROLL
    for (int r = 0; r < Rows; ++r) {
      MKL_UNROLL
      for (int v = 0; v < Vectors; ++v) body(sums[r][v], r, v * kWidth);
    }
  }

  // Calls body(sum, address, first column) for a matrix whose rows are `stride` apart.
  template <typename Element, typename Body>
  MKL_INLINE void EachAt(Element* row, int64_t stride, const Body& body) {
    MKL_UNROLL
    for (int r = 0; r < Rows; ++r, row += stride) {
      asm("" : "+r"(row));  // or GCC works out every address beforehand, and spills them
      MKL_UNROLL
      for (int v = 0; v < Vectors; ++v) body(sums[r][v], row + v * kWidth, v * kWidth);
    }
  }

  // Adds in(r) times one row of weights to each row r.
  template <typename In>
  MKL_INLINE void Step(const In& in, const T* row) {
    Vec weights[Vectors];
    MKL_UNROLL
    for (int v = 0; v < Vectors; ++v) weights[v] = Load(row + v * kWidth);
    MKL_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Vec x = Splat(in(r));
      MKL_UNROLL
      for (int v = 0; v < Vectors; ++v) AddProduct(sums[r][v], x, weights[v]);
    }
  }

  // The same for a row that goes through several panels, which are `panel_size` apart.
  template <typename In>
  MKL_INLINE void Step(const In& in, const T* row, int64_t panel_size) {
    Vec x[Rows];
    MKL_UNROLL
    for (int r = 0; r < Rows; ++r) x[r] = Splat(in(r));
    MKL_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const Vec weights = Load(row + v / kTileVectors * panel_size + v % kTileVectors * kWidth);
      MKL_UNROLL
      for (int r = 0; r < Rows; ++r) AddProduct(sums[r][v], x[r], weights);
    }
  }
};

// A CPU that is asked for one cache line fetches its neighbour too.
constexpr bool StartsPairOfLines(int column) { return column * sizeof(T) % (2 * kCacheLine) == 0; }

// The part of a panel that all the rows pass over before the next part is read.
struct Slice {
  const T* weights;
  int64_t pitch, panel_size;
  int64_t column, columns;  // of the output
  const int64_t* offsets;   // of all rows, or of one tile's if rows are evenly spaced
  const int64_t* tap;
  int64_t taps;
  int64_t skipped, depth;  // within each tap
  int64_t sum_length;
  // Each slice sums from zero, and adds that to the output.
  bool resumes, finishes;
  // The weights to fetch from main memory meanwhile, which are those of the next slice.
  const char* ahead;
  int64_t ahead_step;
};

// How many steps of depth go by for each line that is fetched ahead.
constexpr int StepsPerFetch(int64_t vectors) { return vectors > 2 ? 1 : 2; }

template <int Rows, int Vectors>
MKL_INLINE void Accumulate(const T* data, const int64_t* offsets, Slice& slice,
                           Registers<Rows, Vectors>& tile) {
  constexpr bool kIsWide = Vectors > kTileVectors;
  const int64_t depth = slice.depth, ahead_step = slice.ahead_step, panel_size = slice.panel_size;
  const int64_t pitch = Vectors >= kTileVectors ? kPanel : slice.pitch;
  const T* weights = slice.weights;
  const char* ahead = slice.ahead;
  alignas(Vec) T totals[Rows * Vectors * kWidth];
  const int64_t longest = slice.sum_length;
  int64_t summed = 0;
  bool has_totals = false;
  for (const int64_t *tap = slice.tap, *end = tap + slice.taps; tap < end; ++tap) {
    const T* const start = data + *tap;
    const T* in[Rows];
    MKL_UNROLL
    for (int r = 0; r < Rows; ++r) in[r] = start + offsets[r];
    auto step = [&](int64_t k) MKL_LAMBDA {
      auto input = [&](int r) MKL_LAMBDA { return in[r][k]; };
      if constexpr (kIsWide) {
        tile.Step(input, weights, panel_size);
      } else {
        tile.Step(input, weights);
      }
      weights += pitch;
    };
    for (int64_t k = 0; k < depth;) {
      if (summed >= longest) {
        tile.Each([&](Vec& sum, int r, int c) MKL_LAMBDA {
          T* const total = totals + r * Vectors * kWidth + c;
          Store(total, has_totals ? Load(total) + sum : sum);
          sum = Vec{};
        });
        summed = 0, has_totals = true;
      }
      const int64_t stop = depth - k <= longest * 3 / 2 ? depth : k + longest;
      summed += stop - k;
      for (; k + 4 <= stop; k += 4) {
        MKL_UNROLL
        for (int i = 0; i < 4; ++i) {
          if (!kIsWide && i % StepsPerFetch(Vectors) == 0) {
            __builtin_prefetch(ahead, 0, 2);
            ahead += ahead_step;
          }
          step(k + i);
        }
      }
      for (; k < stop; ++k) step(k);
    }
  }
  if (has_totals) {
    tile.Each([&](Vec& sum, int r, int c)
                  MKL_LAMBDA { sum += Load(totals + r * Vectors * kWidth + c); });
  }
  slice.ahead = ahead;
}

// Stores a tile whose last vector is not full. `sums` has kPanel elements a row.
__attribute__((noinline)) void StoreRagged(const T* sums, int rows, int64_t columns,
                                           const Finisher& finisher, const T* addend, T* out,
                                           int64_t stride) {
  for (int r = 0; r < rows; ++r) {
    EachVector(0, columns, [&](int64_t c, auto lanes) MKL_LAMBDA {
      const Vec extra = addend ? Load(addend + r * stride + c, lanes) : Vec{};
      Store(out + r * stride + c, finisher.Clamped(Load(sums + r * kPanel + c) + extra), lanes);
    });
  }
}

template <int Rows, int Vectors>
struct ProductTiles {
  // `count` tiles, from `row` on.
  static void Run(const Product<T>& p, const Finisher& finisher, const T* bias, int64_t row,
                  int64_t count, Slice& slice) {
    const int64_t stride = p.out_stride;
    const int64_t row_step = p.in.offsets ? 0 : p.in.stride, offset_step = p.in.offsets != nullptr;
    const int64_t* const offsets = slice.offsets;
    const bool adds = slice.finishes && finisher.addend, clamps = slice.finishes && finisher.clamps;
    for (; count > 0; --count, row += Rows) {
      Registers<Rows, Vectors> tile;
      T* const out = p.out + row * stride + slice.column;
      const T* const addend = adds ? finisher.addend + (out - p.out) : nullptr;
      if (slice.resumes) {
        tile.Each([&](Vec& sum, int, int) MKL_LAMBDA { sum = Vec{}; });
      } else {
        // The rows of the output are far apart, so no hardware prefetcher will fetch them.
        tile.EachAt(out, stride, [&](Vec& sum, T* at, int c) MKL_LAMBDA {
          sum = Load(bias + c);
          if (StartsPairOfLines(c)) __builtin_prefetch(at, 1);
        });
      }
      if (addend) {
        tile.EachAt(addend, stride, [&](Vec&, const T* at, int c) MKL_LAMBDA {
          if (StartsPairOfLines(c)) __builtin_prefetch(at);
        });
      }
      Accumulate(p.in.data + slice.skipped + row * row_step, offsets + row * offset_step, slice,
                 tile);
      if (Vectors <= kTileVectors && slice.columns < Vectors * kWidth) {
        T sums[Rows * kPanel];
        tile.Each([&](Vec& sum, int r, int c) MKL_LAMBDA { Store(sums + r * kPanel + c, sum); });
        StoreRagged(sums, Rows, slice.columns, finisher, addend, out, stride);
        continue;
      }
      if (slice.resumes) {
        tile.EachAt(out, stride, [&](Vec& sum, T* at, int) MKL_LAMBDA { sum += Load(at); });
      }
      if (addend) {
        tile.EachAt(addend, stride,
                    [&](Vec& sum, const T* at, int) MKL_LAMBDA { sum += Load(at); });
      }
      if (clamps) tile.Each([&](Vec& sum, int, int) MKL_LAMBDA { sum = finisher.Clamped(sum); });
      tile.EachAt(out, stride, [&](Vec& sum, T* at, int) MKL_LAMBDA { Store(at, sum); });
    }
  }
};

// The loop for one or two rows of several whole panels. Each sum has the same terms in the same
// order as in any other tile, so the result does not depend on how the work is cut.
auto WideTile(int64_t rows, int64_t panels) {
  constexpr int kForOneRow = kTile.PanelsAtATime(1), kForTwoRows = kTile.PanelsAtATime(2);
  if (rows == 2) return ProductTiles<2, kForTwoRows * kTileVectors>::Run;
  return panels == 2 ? ProductTiles<1, 2 * kTileVectors>::Run
                     : ProductTiles<1, kForOneRow * kTileVectors>::Run;
}

void Multiply(const Product<T>& p) {
  static constexpr BySize<ProductTiles> kTiles;
  static constexpr int64_t kOnlyTap = 0;
  alignas(Vec) static constexpr T kZeros[kTile.PanelsAtATime(1) * kPanel] = {};
  const Finisher finisher(p.epilogue);
  // Rows are shared out evenly: a tile of one or two rows would leave the FMA units idle.
  const int64_t tiles = Parts(p.in.count, kTileRows);
  const int64_t height = p.in.count / tiles, taller = p.in.count % tiles;
  const int64_t taps = p.in.tap_count, run = p.in.run;
  // A slice is a piece of one tap, or several whole taps.
  const int64_t piece = run > p.depth_block ? Parts(run, Parts(run, p.depth_block)) : run;
  const int64_t group = taps * run > p.depth_block ? Most(1, p.depth_block / run) : taps;

  int64_t spaced[kTileRows];
  for (int r = 0; r < kTileRows; ++r) spaced[r] = r * p.in.stride;
  // Between them, a slice's tiles fetch the next slice, as far as their steps allow.
  const float fetch_share = 1.f / tiles;
  Slice s;
  s.sum_length = p.sum_length;
  s.panel_size = taps * run * kPanel;
  const int64_t most_panels = kTile.PanelsAtATime(p.in.count);
  s.offsets = p.in.offsets ? p.in.offsets : spaced;
  for (s.column = 0; s.column < p.columns; s.column += s.columns) {
    const int64_t first = p.first_column + s.column, inside = first % kPanel;
    int64_t panels = inside ? 1 : most_panels;
    while (panels > 1 && panels * kPanel > p.columns - s.column) panels /= 2;
    s.columns = Least(p.columns - s.column, panels * kPanel - inside);
    s.pitch = Least(kPanel, Parts(p.weights.columns - (first - inside), kWidth) * kWidth);
    s.weights = p.weights.data + (first - inside) * taps * run + inside;
    const int64_t vectors = Parts(s.columns, kWidth);
    const auto* const by_rows = kTiles.loops[Least(vectors, kTileVectors) - 1];
    const int64_t fetched = StepsPerFetch(vectors) * s.pitch * sizeof(T);
    s.ahead_step = Least(kCacheLine, fetched * fetch_share);

    // The last vector of the bias may not be all there.
    alignas(Vec) T copy[kPanel];
    const T* bias = finisher.bias ? finisher.bias + s.column : kZeros;
    if (finisher.bias && s.columns < vectors * kWidth) {
      EachVector(0, s.columns,
                 [&](int64_t c, auto lanes) MKL_LAMBDA { Store(copy + c, Load(bias + c, lanes)); });
      bias = copy;
    }
    // The output has no room for the sums of a last vector that is not full.
    const bool sliced = s.columns == vectors * kWidth;
    for (int64_t tap = 0; tap < taps; tap += s.taps) {
      s.tap = p.in.taps ? p.in.taps + tap : &kOnlyTap;
      s.taps = Least(sliced ? group : taps, taps - tap);
      s.skipped = 0;
      do {
        s.depth = Least(sliced ? piece : run, run - s.skipped);
        s.resumes = tap > 0 || s.skipped > 0;
        s.finishes = tap + s.taps == taps && s.skipped + s.depth == run;
        const T* const next = s.weights + s.taps * s.depth * s.pitch;
        s.ahead = reinterpret_cast<const char*>(next);
        if (taller) by_rows[height](p, finisher, bias, 0, taller, s);
        const auto loop = panels > 1 ? WideTile(height, panels) : by_rows[height - 1];
        loop(p, finisher, bias, taller * (height + 1), tiles - taller, s);
        s.weights = next;
      } while ((s.skipped += s.depth) < run);
    }
  }
  finisher.Complete(p.out, p.out_stride, p.in.count, p.columns);
}
