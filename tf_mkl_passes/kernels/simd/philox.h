// TensorFlow's Philox 4x32-10 generator, with a counter in each 64-bit lane.
#pragma once

constexpr int kCounters = sizeof(Vec) / sizeof(uint64_t);
// A word of 32 bits lies in the lower half of its lane. The upper half may hold anything.
typedef uint64_t WordLanes __attribute__((vector_size(sizeof(Vec))));
typedef uint32_t PackedWords __attribute__((vector_size(sizeof(Vec) / 2)));

// The compiler would multiply all 64 bits.
MKL_INLINE WordLanes WideProduct(WordLanes a, WordLanes b) {
#ifdef __FMA__
  asm("vpmuludq %1, %0, %0" : "+v"(a) : "v"(b));
#else
  asm("pmuludq %1, %0" : "+x"(a) : "x"(b));
#endif
  return a;
}

void DrawMask(const RandomMask& m, int64_t begin, int64_t end, uint8_t* out) {
  constexpr int kRounds = 10, kSets = 2, kEach = 4 * kCounters;
  WordLanes lanes, keys[kRounds][2];
  for (int i = 0; i < kCounters; ++i) lanes[i] = i;
  for (uint32_t round = 0; round < kRounds; ++round) {
    keys[round][0] = WordLanes{} + (uint32_t(m.key) + round * 0x9E3779B9u);
    keys[round][1] = WordLanes{} + (uint32_t(m.key >> 32) + round * 0xBB67AE85u);
  }
  const WordLanes first_factor = WordLanes{} + 0xD2511F53u,
                  second_factor = WordLanes{} + 0xCD9E8D57u;
  const uint64_t start = m.counter[0], upper = m.counter[1];
  const uint64_t complement = RandomMask::kRange - m.least;
  for (int64_t at = begin; at < end; at += kSets * kEach, out += kSets * kEach) {
    // A round waits for its products, so two sets of counters go through the rounds side by side.
    WordLanes words[kSets][4];
    MKL_UNROLL
    for (int set = 0; set < kSets; ++set) {
      const WordLanes low = lanes + (start + at / 4 + set * kCounters);
      const WordLanes high = upper + ((start & ~low) >> 63);  // with the carry
      words[set][0] = low, words[set][1] = low >> 32, words[set][2] = high;
      words[set][3] = high >> 32;
    }
    MKL_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      MKL_UNROLL
      for (WordLanes* w : words) {
        const WordLanes a = WideProduct(w[0], first_factor), b = WideProduct(w[2], second_factor);
        w[0] = (b >> 32) ^ (w[1] ^ keys[round][0]), w[1] = b;
        w[2] = (a >> 32) ^ (w[3] ^ keys[round][1]), w[3] = a;
      }
    }
    PackedWords flags[kSets];
    MKL_UNROLL
    for (int set = 0; set < kSets; ++set) {
      WordLanes bytes = {};
      MKL_UNROLL
      for (int i = 0; i < 4; ++i) {
        bytes |= ((words[set][i] & (RandomMask::kRange - 1)) + complement) / RandomMask::kRange
                 << 8 * i;
      }
      flags[set] = __builtin_convertvector(bytes, PackedWords);
    }
    if (end - at >= kSets * kEach) {
      __builtin_memcpy(out, flags, sizeof flags);
    } else {
      __builtin_memcpy(out, flags, end - at);
    }
  }
}
