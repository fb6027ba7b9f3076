// Puts a block of weights, or a row of the input, into the form that a format's product takes.
#pragma once

// Rounds to the nearest integer, for magnitudes below 2^22.
MKL_INLINE Vec Nearest(Vec x) { return Rounded(Rounded(x) + 12582912.f) - 12582912.f; }

MKL_INLINE IntVec AsIntegers(Vec whole) { return __builtin_convertvector(whole, IntVec); }

// One vector of a block's columns. A weight stands for (field - zero) * scale.
struct BlockColumns {
  Vec weights[kBlockDepth];
  WordVec fields[kBlockDepth];
  Vec scale = {}, zero = {};

  // Tries several scales near the one that just fits the largest weight, and refits each to its
  // levels by least squares. An error counts in proportion to its weight's magnitude: without that,
  // the best fit clips large weights, and a model's perplexity is worse than under plain rounding.
  // The largest weight goes to the negative side, which has one more level.
  template <int kBits>
  MKL_INLINE void Round() {
    constexpr float kLevels = 1 << (kBits - 1);
    constexpr int kTrials = 8;
    constexpr float kFirst = kBits == 4 ? 8.75f : 128.f, kStep = kBits == 4 ? 0.25f : 1.f;
    Vec peak = {}, taint = {}, least_error = Splat(kInfinity), shares[kBlockDepth];
    for (Vec w : weights) peak = Abs(w) > Abs(peak) ? w : peak, taint += w * 0.f;
    auto level = [](Vec w, Vec inverse)
                     MKL_LAMBDA { return Nearest(Clamp(w * inverse, -kLevels, kLevels - 1)); };
    auto inverse_of = [](Vec x) MKL_LAMBDA { return Abs(x) > 1e-37f ? 1.f / x : Vec{}; };
    const Vec per_peak = inverse_of(peak);  // sums of shares of the peak cannot overflow
    for (int k = 0; k < kBlockDepth; ++k) shares[k] = weights[k] * per_peak;
    for (int trial = 0; trial < kTrials; ++trial) {
      Vec products = {}, squares = {}, error = {};
      for (Vec x : shares) {
        const Vec q = level(x, Splat(trial * kStep - kFirst));
        products += Abs(x) * q * x, squares += Abs(x) * q * q;
      }
      const Vec fitted = peak * (products * inverse_of(squares));
      const Vec step = (Vec)(((WordVec)fitted + 0x8000) & 0xffff0000);
      const Vec share = step * per_peak, inverse = inverse_of(share);
      for (Vec x : shares) {
        const Vec miss = level(x, inverse) * share - x;
        error += Abs(x) * miss * miss;
      }
      scale = error < least_error ? step : scale, least_error = AtMost(least_error, error);
    }
    // Four bits are stored without a sign, for the instructions that multiply bytes.
    const Vec inverse = inverse_of(scale);
    for (int k = 0; k < kBlockDepth; ++k) {
      fields[k] = (WordVec)AsIntegers(level(weights[k], inverse) + (kBits == 4 ? kLevels : 0));
    }
    scale += taint;
  }

  // Finds the scale of which all weights are multiples, if they span no more than 16 levels.
  MKL_INLINE bool FindLevels() {
    Vec low = weights[0], high = low;
    for (Vec w : weights) low = AtMost(low, w), high = AtLeast(high, w);
    const Vec peak = -low > high ? low : high, span = high > low ? high - low : Abs(peak);
    IntVec is_found = {};
    for (int gaps = 15; gaps > 0 && Any(~is_found); --gaps) {
      const Vec multiple = Nearest(peak * float(gaps) / span);
      const Vec step = peak == 0.f ? Splat(1) : peak / multiple;
      // The zero point is stored as a bfloat16, which holds whole numbers up to 256.
      IntVec fits = (peak == 0.f) | (Abs(multiple) <= 256.f);
      fits &= Nearest((high - low) / step) <= 15.f;
      for (Vec w : weights) fits &= Abs(Nearest(w / step) * step - w) <= Abs(w) * 0x1p-21f;
      scale = fits & ~is_found ? step : scale, is_found |= fits;
    }
    if (Any(~is_found)) return false;
    zero = -Nearest(low / scale);
    for (int k = 0; k < kBlockDepth; ++k) {
      fields[k] = (WordVec)AsIntegers(Nearest(weights[k] / scale) + zero);
    }
    return true;
  }

  template <int kBits>
  MKL_INLINE bool KeepUpperBits() {
    IntVec is_lost = {};
    for (int k = 0; k < kBlockDepth; ++k) {
      fields[k] = (WordVec)weights[k] >> (32 - kBits);
      is_lost |= fields[k] << (32 - kBits) != (WordVec)weights[k];
    }
    return !Any(is_lost);
  }
};

// Writes floats, or their upper halves.
template <int kBytes>
MKL_INLINE void StoreUpperBytes(Vec values, uint8_t* out) {
  for (int i = 0; i < kWidth && kBytes > 0; ++i) {
    __builtin_memcpy(out + i * kBytes, reinterpret_cast<char*>(&values) + 4 * i + 4 - kBytes,
                     kBytes);
  }
}

template <WeightFormat F>
bool PackBlock(const float* weights, uint8_t* block) {
  constexpr FormatTraits kFormat = kWeightFormats[int(F)];
  constexpr int kBits = kFormat.bits, kFields = 32 / kBits;
  for (int c = 0; c < kBlockColumns; c += kWidth) {
    BlockColumns columns;
    for (int k = 0; k < kBlockDepth; ++k)
      columns.weights[k] = Load(weights + k * kBlockColumns + c);
    if constexpr (kFormat.rounds()) {
      columns.Round<kBits>();
    } else if (!(kFormat.scale_bytes ? columns.FindLevels() : columns.KeepUpperBits<kBits>())) {
      return false;
    }
    for (int line = 0; line < kBits; ++line) {
      WordVec words = {};
      for (int field = 0; field < kFields; ++field) {
        const WordVec value = columns.fields[line * kFields + kFormat.RowOf(field)];
        words |= (value & (~0u >> (32 - kBits))) << field * kBits;
      }
      __builtin_memcpy(block + (line * kBlockColumns + c) * 4, &words, sizeof words);
    }
    uint8_t* const scales = block + kBits * kBlockColumns * 4;
    StoreUpperBytes<kFormat.scale_bytes>(columns.scale, scales + c * kFormat.scale_bytes);
    StoreUpperBytes<kFormat.zero_bytes>(
        columns.zero, scales + kBlockColumns * kFormat.scale_bytes + c * kFormat.zero_bytes);
  }
  return true;
}

// A NaN or an Inf makes the scale of a rounded block NaN.
template <WeightFormat F>
void PrepareInput(const float* in, int64_t size, uint8_t* out) {
  constexpr FormatTraits kFormat = kWeightFormats[int(F)];
  constexpr int kVectors = kBlockDepth / kWidth, kBytes = kFormat.input_bytes;
  constexpr float kLargest = kBytes == 1 ? 127 : 32767;
  for (int64_t at = 0; at < size; at += kBlockDepth, out += kFormat.input_block_bytes()) {
    Vec values[kVectors], peaks = {}, taint = {}, sums = {};
    MKL_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int64_t first = at + v * kWidth, left = size - first;
      values[v] = left >= kWidth ? Load(in + first) : left > 0 ? Load(in + first, left) : Vec{};
      peaks = AtLeast(peaks, Abs(values[v])), taint += values[v] * 0.f;
    }
    const float peak = kFormat.rounds() ? Reduced(peaks, AtLeast) + Sum(taint) : kLargest;
    const float factor = peak > 1e-33f ? kLargest / peak : 0;
    MKL_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if constexpr (kFormat.rounds()) values[v] = Nearest(values[v] * factor);
      sums += values[v];
    }
    MKL_UNROLL
    for (int v = 0; v < kVectors; v += 2) {
      uint8_t* const to = out + v * kWidth * kBytes;
      if constexpr (kBytes == 1) {
        const Vec pair[] = {values[v] + 128.f, values[v + 1] + 128.f};
        StoreBytes(to, (Bits)((WordVec)AsBytes(pair) ^ 0x80808080), 2 * kWidth);
      } else if constexpr (kBytes == 2) {
        typedef uint16_t HalfVec __attribute__((vector_size(kVectorBytes)));
        const HalfVec lower = (HalfVec)(LaneNumbers() * 0x00040004 + 0x00020000);
        const HalfVec halves = __builtin_shuffle((HalfVec)AsIntegers(values[v]),
                                                 (HalfVec)AsIntegers(values[v + 1]), lower);
        __builtin_memcpy(to, &halves, sizeof halves);
      } else {
        __builtin_memcpy(to, values + v, 2 * sizeof(Vec));
      }
    }
    const float trailer[] = {peak / kLargest, Sum(sums)};
    __builtin_memcpy(out + kBlockDepth * kBytes, trailer, sizeof trailer);
  }
}
