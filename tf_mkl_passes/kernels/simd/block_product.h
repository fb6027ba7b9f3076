// The product with weights that stay in their format until they are in a register.
#pragma once

constexpr int kPanelVectors = kBlockColumns / kWidth;

// A line of words takes kPasses passes. Each multiplies four bytes of the input by the fields that
// go with them.
template <WeightFormat F, bool kVnni>
struct BlockArithmetic {
  static constexpr FormatTraits kFormat = kWeightFormats[int(F)];
  static constexpr int kBits = kFormat.bits, kInputBytes = kFormat.input_bytes;
  static constexpr int kPasses = 8 * kInputBytes / kBits;
  static constexpr int kLinesAtOnce = kInputBytes < 4 ? 4 : kPasses > 1 ? 1 : 2;
  // Without VNNI, the products of bytes are summed in 16 bits, which a whole block just fits.
  static constexpr bool kHasShortSums = kInputBytes == 1 && !kVnni && kWidth > 4;
  // As many rows as leave registers for the weights and the input.
  static constexpr int kRows = (kBits < 16 && kWidth < 16 ? 8 : 12) / kPanelVectors;

  static MKL_INLINE WordVec Weights(WordVec words, int pass) {
    if constexpr (kInputBytes == 1) return (pass ? words >> 4 : words) & 0x0f0f0f0f;
    if constexpr (kInputBytes == 2) return SignedBytes(words, pass);
    if constexpr (kBits == 4) {
      const int field = pass % 4 * 2 + pass / 4;
      return (WordVec) __builtin_convertvector((IntVec)(words >> 4 * field & 15), Vec);
    }
    return kBits == 16 ? HalfOf(words, pass) : words;
  }

  static MKL_INLINE void Add(WordVec& total, WordVec in, WordVec weights) {
    WordVec sum = total, products;
    if constexpr (kInputBytes == 4 && kWidth > 4) {
      asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(in), "v"(weights));
    } else if constexpr (kInputBytes == 4) {
      Arithmetic<Dot::kWidened>::Add(sum, in, weights);
    } else if constexpr (kVnni && kInputBytes == 1) {
      Arithmetic<Dot::kVnni>::Add(sum, weights, in);
    } else if constexpr (kVnni) {
      asm volatile(MKL_VNNI("vpdpwssd") " %2, %1, %0" : "+v"(sum) : "v"(in), "v"(weights));
    } else if constexpr (kHasShortSums) {
      asm volatile("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
                   : "+v"(sum), "=&v"(products)
                   : "v"(weights), "v"(in));
    } else if constexpr (kWidth > 4) {
      asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
                   : "+v"(sum), "=&v"(products)
                   : "v"(weights), "v"(in));
    } else if constexpr (kInputBytes == 2) {
      sum += PairProducts(in, weights);
    } else {
      for (int odd : {0, 1}) sum += PairProducts(SignedBytes(in, odd), SignedBytes(weights, odd));
    }
    total = sum;
  }

  static MKL_INLINE Vec AsFloats(WordVec sums) {
    if constexpr (kInputBytes == 4) return (Vec)sums;
    if constexpr (kHasShortSums) sums = PairProducts(sums, WordVec{} + 0x00010001);
    return __builtin_convertvector((IntVec)sums, Vec);
  }

 private:
  // The even or the odd bytes, in 16 bits each.
  static MKL_INLINE WordVec SignedBytes(WordVec words, int odd) {
    return (WordVec)MKL_X86(srai_epi16)((Bits)(odd ? words : words << 8), 8);
  }
  static MKL_INLINE WordVec PairProducts(WordVec a, WordVec b) {
    return (WordVec)MKL_X86(madd_epi16)((Bits)a, (Bits)b);
  }
};

// `Rows` rows of the input times `Panels` panels. `totals` has the columns of one row after
// another.
template <WeightFormat F, bool kVnni, int Rows, int Panels>
void BlockTile(const uint8_t* in, const uint8_t* block, int64_t blocks, float* __restrict totals) {
  using A = BlockArithmetic<F, kVnni>;
  constexpr FormatTraits kFormat = A::kFormat;
  constexpr int64_t kInputBlock = kFormat.input_block_bytes(), kLine = 4 * kBlockColumns;
  constexpr int kVectors = Panels * kPanelVectors;
  const int64_t stride = blocks * kInputBlock, panel_bytes = blocks * kFormat.block_bytes();
  // Far enough for main memory to answer in time. Short panels fetch their successors, and a fetch
  // past the end does no harm.
  const int64_t ahead = Panels == 1 ? 2048 : panel_bytes <= 32768 ? Panels * panel_bytes : 512;
  MKL_UNROLL
  for (int i = 0; i < Rows * kVectors; ++i) Store(totals + i * kWidth, Vec{});
  for (; blocks > 0; --blocks, in += kInputBlock, block += kFormat.block_bytes()) {
    WordVec sums[Rows][kVectors];
    MKL_UNROLL
    for (int i = 0; i < Rows * kVectors; ++i) sums[i / kVectors][i % kVectors] = WordVec{};
    auto add_line = [&](const uint8_t* words, const uint8_t* terms) MKL_LAMBDA {
      MKL_UNROLL
      for (int panel = 0; panel < Panels; ++panel, words += panel_bytes) {
        __builtin_prefetch(words + ahead);
        MKL_UNROLL
        for (int pass = 0; pass < A::kPasses; ++pass) {
          if (Rows > 2) asm volatile("" ::: "memory");  // load again, and spill nothing
          WordVec weights[kPanelVectors];
          MKL_UNROLL
          for (int v = 0; v < kPanelVectors; ++v) {
            weights[v] = A::Weights(LoadAll<WordVec>(words + v * kVectorBytes), pass);
          }
          MKL_UNROLL
          for (int r = 0; r < Rows; ++r) {
            const WordVec x = WordVec{} + LoadAll<uint32_t>(terms + 4 * pass + r * stride);
            MKL_UNROLL
            for (int v = 0; v < kPanelVectors; ++v) {
              A::Add(sums[r][panel * kPanelVectors + v], x, weights[v]);
            }
          }
        }
      }
    };
    _Pragma("GCC unroll 1") for (int line = 0; line < A::kBits; line += A::kLinesAtOnce) {
      MKL_UNROLL
      for (int i = 0; i < A::kLinesAtOnce; ++i) {
        add_line(block + (line + i) * kLine, in + 4 * A::kPasses * (line + i));
      }
    }
    MKL_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      constexpr Element kScale = kFormat.scale_bytes == 2 ? Element::kBfloat : Element::kFloat;
      const uint8_t* const scales = block + v / kPanelVectors * panel_bytes + A::kBits * kLine;
      const int column = v % kPanelVectors * kWidth;
      if (kFormat.scale_bytes && column == 0) __builtin_prefetch(scales + ahead);
      Vec scale = Splat(1), zero = Splat(8);
      if (kFormat.scale_bytes) scale = LoadAs<kScale>(scales + column * kFormat.scale_bytes);
      if (kFormat.zero_bytes) {
        zero = LoadAs<Element::kBfloat>(scales + kBlockColumns * kFormat.scale_bytes + column * 2);
      }
      MKL_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const uint8_t* const trailer = in + r * stride + kBlockDepth * A::kInputBytes;
        Vec sum = A::AsFloats(sums[r][v]);
        if (A::kBits == 4) sum -= zero * LoadAll<float>(trailer + sizeof(float));
        if (kFormat.rounds()) sum *= LoadAll<float>(trailer);
        float* const total = totals + (r * kVectors + v) * kWidth;
        Store(total, Load(total) + sum * scale);
      }
    }
  }
}

template <WeightFormat F, bool kVnni>
struct BlockTiles {
  static constexpr int kRows = BlockArithmetic<F, kVnni>::kRows;
  decltype(&BlockTile<F, kVnni, 1, 1>) by_rows[kRows] = {};
  constexpr BlockTiles() { Enter<kRows>(); }

  template <int Rows>
  constexpr void Enter() {
    by_rows[Rows - 1] = BlockTile<F, kVnni, Rows, 1>;
    if constexpr (Rows > 1) Enter<Rows - 1>();
  }
};

template <WeightFormat F, bool kVnni>
void MultiplyBlocksBy(const BlockProduct& p) {
  constexpr FormatTraits kFormat = kWeightFormats[int(F)];
  static constexpr BlockTiles<F, kVnni> kTiles;
  // A single row takes several panels. That hides the latency of the sums, and main memory is
  // quicker when it is read in several places at once.
  constexpr int kPanels = kTiles.kRows < 4 ? 2 : 4;
  const Finisher finisher(p.epilogue);
  const int64_t tiles = Parts(p.rows, kTiles.kRows),
                stride = p.blocks * kFormat.input_block_bytes();
  const int64_t height = p.rows / tiles, taller = p.rows % tiles;
  for (int64_t first = 0, end = 0; first < p.columns; first = end) {
    const uint8_t* const panel =
        p.panels + first / kBlockColumns * p.blocks * kFormat.block_bytes();
    const bool is_wide = p.rows == 1 && first + kPanels * kBlockColumns <= p.columns;
    end = Least(first + (is_wide ? kPanels : 1) * kBlockColumns, p.columns);
    for (int64_t tile = 0, row = 0; tile < tiles; ++tile) {
      alignas(Vec) float totals[kTiles.kRows * kBlockColumns];
      const int64_t rows = height + (tile < taller);
      const auto multiply = is_wide ? BlockTile<F, kVnni, 1, kPanels> : kTiles.by_rows[rows - 1];
      multiply(p.in + row * stride, panel, p.blocks, totals);
      for (int64_t r = 0; r < rows; ++r, ++row) {
        EachVector(first, end, [&](int64_t c, auto lanes) MKL_LAMBDA {
          Vec sum = Load(totals + r * kBlockColumns + (c - first));
          if (p.scale) sum *= Load(p.scale + c, lanes);
          finisher.Put(sum, p.out, row * p.out_stride + c, c, lanes);
        });
      }
    }
  }
  finisher.Complete(p.out, p.out_stride, p.rows, p.columns);
}

template <WeightFormat F>
void MultiplyBlocks(const BlockProduct& p) {
  constexpr bool kGains = kWeightFormats[int(F)].rounds() && kWidth > 4;
  p.vnni ? MultiplyBlocksBy<F, kGains>(p) : MultiplyBlocksBy<F, false>(p);
}

template <int I>
constexpr BlockKernels kBlockKernelsOf = {PackBlock<WeightFormat(I)>, PrepareInput<WeightFormat(I)>,
                                          MultiplyBlocks<WeightFormat(I)>};

struct AllBlockKernels {
  BlockKernels by_format[kWeightFormatCount] = {};
  constexpr AllBlockKernels() { Enter<kWeightFormatCount - 1>(); }

  template <int I>
  constexpr void Enter() {
    by_format[I] = kBlockKernelsOf<I>;
    if constexpr (I > 0) Enter<I - 1>();
  }
};
constexpr AllBlockKernels kBlockKernels;
