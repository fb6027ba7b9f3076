// The matrix product of bytes or bfloat16, with sums of 32 bits.
#pragma once

// Without AVX-512, these instructions have an encoding of their own, which has to be asked for.
#ifdef __AVX512F__
#define MKL_VNNI(name) name
#else
#define MKL_VNNI(name) "%{vex%} " name
#endif

// A group takes kPasses passes. In each, Add gets what Input and Weights make of the two sides.
template <Dot D>
struct Arithmetic {
  static constexpr bool kHasPairs = kWidth > 4;  // SSE2 has no product of bytes
  static constexpr bool kOnBytes = D == Dot::kPairs || D == Dot::kSingles;
  static constexpr int kPasses =
      D == Dot::kSingles || D == Dot::kWidened || (D == Dot::kPairs && !kHasPairs) ? 2 : 1;

  static MKL_INLINE WordVec Input(WordVec v, int pass) {
    if (kOnBytes && !kHasPairs) return v >> 8 * pass & 0x00ff00ff;
    return D == Dot::kWidened ? HalfOf(v, pass) : v;
  }

  static MKL_INLINE WordVec Weights(WordVec v, int pass) {
    if (kOnBytes && !kHasPairs) return (WordVec)MKL_X86(srai_epi16)((Bits)(pass ? v : v << 8), 8);
    if (D == Dot::kSingles) return v & (0x00ff00ffu << 8 * pass);
    return D == Dot::kWidened ? HalfOf(v, pass) : v;
  }

  // In assembly, for the reason that AddProduct gives, and so that no compiler flag is needed.
  static MKL_INLINE void Add(WordVec& total, WordVec in, WordVec weights) {
    WordVec sum = total;
    if constexpr (D == Dot::kVnni) {
      asm volatile(MKL_VNNI("vpdpbusd") " %2, %1, %0" : "+v"(sum) : "v"(in), "v"(weights));
    } else if constexpr (D == Dot::kBfloat) {
      asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(in), "v"(weights));
    } else if constexpr (D == Dot::kWidened) {
      Vec floats = (Vec)sum;
      AddProduct(floats, (Vec)in, (Vec)weights);
      sum = (WordVec)floats;
    } else if constexpr (kHasPairs) {
      static const WordVec kOnes = WordVec{} + 0x00010001;
      WordVec pairs;
      asm volatile("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
                   : "+v"(sum), "=&v"(pairs)
                   : "v"(in), "v"(weights), "m"(kOnes));
    } else {
      sum += (WordVec)MKL_X86(madd_epi16)((Bits)in, (Bits)weights);
    }
    total = sum;
  }
};

// Some columns of one panel, as the tiles pass over it.
struct NarrowPanel {
  const uint32_t* weights;
  int64_t pitch;
  const int32_t* starts;
  const int64_t *taps, *taps_end;
  int64_t run;
  // The next panel, which is fetched from main memory meanwhile.
  const char* ahead;
  int64_t ahead_step;
};

template <Dot D>
struct NarrowTiles {
  template <int Rows, int Vectors>
  struct Of {
    // `out` has kPanel sums a row.
    static void Run(const uint8_t* data, const int64_t* offsets, NarrowPanel& panel,
                    uint32_t* out) {
      using A = Arithmetic<D>;
      WordVec sums[Rows][Vectors];
      MKL_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const WordVec start = LoadAll<WordVec>(panel.starts + v * kWidth);
        MKL_UNROLL
        for (int r = 0; r < Rows; ++r) sums[r][v] = start;
      }
      const int64_t run = panel.run, ahead_step = panel.ahead_step;
      const int64_t pitch = Vectors == kTileVectors ? kPanel : panel.pitch;
      const uint32_t* row = panel.weights;
      const char* ahead = panel.ahead;
      for (const int64_t *tap = panel.taps, *end = panel.taps_end; tap < end; ++tap) {
        const uint8_t* in[Rows];
        MKL_UNROLL
        for (int r = 0; r < Rows; ++r) in[r] = data + *tap + offsets[r] + run;
#pragma GCC unroll 2
        for (int64_t k = -run; k != 0; k += kGroupBytes, row += pitch, ahead += ahead_step) {
          __builtin_prefetch(ahead, 0, 2);
          MKL_UNROLL
          for (int pass = 0; pass < A::kPasses; ++pass) {
            if (A::kPasses > 1) asm volatile("" ::: "memory");  // load again, and spill nothing
            WordVec weights[Vectors];
            MKL_UNROLL
            for (int v = 0; v < Vectors; ++v) {
              weights[v] = A::Weights(LoadAll<WordVec>(row + v * kWidth), pass);
            }
            MKL_UNROLL
            for (int r = 0; r < Rows; ++r) {
              const WordVec x = A::Input(WordVec{} + LoadAll<uint32_t>(in[r] + k), pass);
              MKL_UNROLL
              for (int v = 0; v < Vectors; ++v) A::Add(sums[r][v], x, weights[v]);
            }
          }
        }
      }
      panel.ahead = ahead;
      MKL_UNROLL
      for (int r = 0; r < Rows; ++r) {
        MKL_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          __builtin_memcpy(out + r * kPanel + v * kWidth, &sums[r][v], kVectorBytes);
        }
      }
    }
  };
};

// The rows of a panel are far apart, so no hardware prefetcher will fetch them.
template <int ForWriting>
MKL_INLINE void FetchRows(const TypedMatrix& m, int64_t rows, int64_t columns) {
  const char* row = static_cast<const char*>(m.data);
  for (const int64_t bytes = columns * BytesOf(m.element); row && rows > 0; --rows) {
    for (int64_t at = 0; at < bytes; at += kCacheLine) __builtin_prefetch(row + at, ForWriting);
    row += m.stride;
  }
}

template <Dot D>
void MultiplyBy(const NarrowProduct& p) {
  static constexpr BySize<NarrowTiles<D>::template Of> kTiles;
  static constexpr int64_t kOnlyTap = 0;
  constexpr Element kSums =
      D == Dot::kWidened || D == Dot::kBfloat ? Element::kFloat : Element::kSum;
  const int64_t tiles = Parts(p.in.count, kTileRows);
  const int64_t height = p.in.count / tiles, taller = p.in.count % tiles;
  const int64_t groups = p.in.tap_count * p.in.run / kGroupBytes;
  int64_t spaced[kTileRows];
  for (int r = 0; r < kTileRows; ++r) spaced[r] = r * p.in.stride;
  alignas(Vec) uint32_t sums[kBlockRows * kPanel];

  NarrowPanel panel;
  panel.taps = p.in.taps ? p.in.taps : &kOnlyTap;
  panel.taps_end = panel.taps + p.in.tap_count;
  panel.run = p.in.run;
  for (int64_t column = 0, columns; column < p.finish.columns; column += columns) {
    const int64_t first = p.first_column + column, inside = first % kPanel;
    columns = Least(p.finish.columns - column, kPanel - inside);
    panel.pitch = Least(kPanel, Parts(p.weights.columns - (first - inside), kWidth) * kWidth);
    panel.weights = p.weights.data + (first - inside) * groups + inside;
    panel.starts = p.starts + first;
    panel.ahead = reinterpret_cast<const char*>(panel.weights + groups * panel.pitch);
    panel.ahead_step = Least(kCacheLine, Parts(panel.pitch * kGroupBytes, tiles));
    const auto* const by_rows = kTiles.loops[Parts(columns, kWidth) - 1];
    for (int64_t tile = 0, row = 0; tile < tiles;) {
      Requantization finish = p.finish.Part(row, 0, column, columns);
      finish.in.data = sums, finish.in.element = kSums,
      finish.in.stride = sizeof(uint32_t) * kPanel;
      do {
        const int64_t rows = height + (tile++ < taller);
        FetchRows<0>(finish.addend.At(finish.rows, 0), rows, columns);
        FetchRows<1>(finish.out.At(finish.rows, 0), rows, columns);
        by_rows[rows - 1](p.in.offsets ? p.in.data : p.in.data + row * p.in.stride,
                          p.in.offsets ? p.in.offsets + row : spaced, panel,
                          sums + finish.rows * kPanel);
        row += rows, finish.rows += rows;
      } while (tile < tiles && finish.rows + kTileRows <= kBlockRows);
      RecodeBlock(finish);
    }
  }
}

void Multiply(const NarrowProduct& p) {
  // The plan asks for these only with vectors that are wide enough.
  constexpr bool kHasVnni = kWidth >= 8, kHasBfloat = kWidth == 16;
  switch (p.dot) {
    case Dot::kPairs:
      return MultiplyBy<Dot::kPairs>(p);
    case Dot::kSingles:
      return MultiplyBy < Arithmetic<Dot::kPairs>::kHasPairs ? Dot::kSingles : Dot::kPairs > (p);
    case Dot::kVnni:
      return MultiplyBy < kHasVnni ? Dot::kVnni : Dot::kPairs > (p);
    case Dot::kWidened:
      return MultiplyBy<Dot::kWidened>(p);
    case Dot::kBfloat:
      return MultiplyBy < kHasBfloat ? Dot::kBfloat : Dot::kWidened > (p);
  }
}

void PairUp(const float* first, const float* second, int64_t columns, uint32_t* out) {
  auto rounded = [](Vec x) MKL_LAMBDA {
    const WordVec bits = (WordVec)x;
    return x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : WordVec{} + 0x7fc0;
  };
  EachVector(0, columns, [&](int64_t c, auto lanes) MKL_LAMBDA {
    const WordVec groups = rounded(Load(first + c, lanes)) | rounded(Load(second + c, lanes)) << 16;
    StoreBytes(out + c, (Bits)groups, lanes * kGroupBytes);
  });
}
