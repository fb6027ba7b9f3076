// A vector of elements of type T, on the compiler's vector extensions.
#pragma once

#define MKL_INLINE inline __attribute__((always_inline))
#define MKL_LAMBDA __attribute__((always_inline))
#define MKL_UNROLL _Pragma("GCC unroll 32")

constexpr int kWidth = kTile.width;
constexpr T kInfinity = __builtin_inff();

typedef T Vec __attribute__((vector_size(sizeof(T) * kWidth)));
typedef T UnalignedVec
    __attribute__((vector_size(sizeof(T) * kWidth), aligned(sizeof(T)), may_alias));
using IntVec = decltype(Vec{} < Vec{});

// A lane count known to be kWidth, so that whole vectors cost no test.
struct Whole {
  constexpr operator int64_t() const { return kWidth; }
};

MKL_INLINE int64_t Least(int64_t a, int64_t b) { return a < b ? a : b; }
MKL_INLINE int64_t Most(int64_t a, int64_t b) { return a > b ? a : b; }
MKL_INLINE int64_t Parts(int64_t size, int64_t part) { return (size + part - 1) / part; }

MKL_INLINE Vec Splat(T x) { return x - Vec{}; }
MKL_INLINE Vec Load(const T* p, Whole = {}) { return *reinterpret_cast<const UnalignedVec*>(p); }
MKL_INLINE void Store(T* p, Vec v, Whole = {}) { *reinterpret_cast<UnalignedVec*>(p) = v; }

// sum += a * b, in the sum's own register. Left to choose in a loop that needs nearly all of the
// registers, GCC moves the sums about and spills them.
MKL_INLINE void AddProduct(Vec& sum, Vec a, Vec b) {
#ifdef __FMA__
  Vec result = sum;
  if constexpr (sizeof(T) == sizeof(float)) {
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(result) : "v"(a), "v"(b));
  } else {
    asm volatile("vfmadd231pd %2, %1, %0" : "+v"(result) : "v"(a), "v"(b));
  }
  sum = result;
#else
  sum += a * b;
#endif
}

// Keeps a product from being fused with the next addition, so that it rounds as an op's result.
MKL_INLINE Vec Rounded(Vec v) {
  asm("" : "+v"(v));
  return v;
}

// The first `lanes` lanes. The others read as zero.
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)  // which sees no masked access
// A bit for each 32 bits of those lanes.
MKL_INLINE __mmask16 MaskOf(int64_t lanes) { return (1u << lanes * sizeof(T) / 4) - 1; }

MKL_INLINE Vec Load(const T* p, int64_t lanes) {
  return (Vec)_mm512_maskz_loadu_epi32(MaskOf(lanes), p);
}

MKL_INLINE void Store(T* p, Vec v, int64_t lanes) {
  _mm512_mask_storeu_epi32(p, MaskOf(lanes), (__m512i)v);
}
#elif defined(__AVX2__) && !defined(__SANITIZE_ADDRESS__)
MKL_INLINE Vec Load(const T* p, int64_t lanes) {
  typedef int Words __attribute__((vector_size(32)));
  const Words mask = Words{0, 1, 2, 3, 4, 5, 6, 7} < static_cast<int>(lanes * sizeof(T) / 4);
  return (Vec)__builtin_ia32_maskloadd256(reinterpret_cast<const Words*>(p), mask);
}

// A masked store is slow on AMD's CPUs, so this stores halves, quarters and so on.
MKL_INLINE void Store(T* p, Vec v, int64_t lanes) {
  const T* from = reinterpret_cast<const T*>(&v);
  MKL_UNROLL
  for (int part = kWidth / 2; part > 0; part /= 2) {
    if (!(lanes & part)) continue;
    __builtin_memcpy(p, from, part * sizeof(T));
    p += part, from += part;
  }
  if (lanes == kWidth) Store(p, v);
}
#else
__attribute__((noinline)) Vec Load(const T* p, int64_t lanes) {
  Vec v = {};
  for (int i = 0; i < lanes; ++i) v[i] = p[i];
  return v;
}

__attribute__((noinline, unused)) void Store(T* p, Vec v, int64_t lanes) {
  for (int i = 0; i < lanes; ++i) p[i] = v[i];
}
#endif

// Calls body(offset, lanes) for each vector from `begin` to `end`.
template <typename Body>
MKL_INLINE void EachVector(int64_t begin, int64_t end, const Body& body) {
  for (; begin + kWidth <= end; begin += kWidth) body(begin, Whole{});
  if (begin < end) body(begin, end - begin);
}

// A NaN in `v` stays; a NaN in the bound is ignored.
MKL_INLINE Vec AtLeast(Vec v, Vec bound) { return bound > v ? bound : v; }
MKL_INLINE Vec AtMost(Vec v, Vec bound) { return bound < v ? bound : v; }
MKL_INLINE Vec Clamp(Vec v, T low, T high) { return AtMost(AtLeast(v, Splat(low)), Splat(high)); }

MKL_INLINE IntVec LaneNumbers() {
  IntVec numbers = {};
  MKL_UNROLL
  for (int i = 0; i < kWidth; ++i) numbers[i] = i;
  return numbers;
}

// `v` with `fill` in the lanes past the first `lanes`.
MKL_INLINE Vec Fill(Vec v, Whole, T) { return v; }
MKL_INLINE Vec Fill(Vec v, int64_t lanes, T fill) {
  return LaneNumbers() < static_cast<int>(lanes) ? v : Splat(fill);
}

// function(lane) for each lane, through double.
template <typename Function>
MKL_INLINE Vec EachLane(Vec v, const Function& function) {
  for (int i = 0; i < kWidth; ++i) v[i] = function(v[i]);
  return v;
}

template <typename Combine>
MKL_INLINE T Reduced(Vec v, const Combine& combine) {
  MKL_UNROLL
  for (int half = kWidth / 2; half > 0; half /= 2) {
    v = combine(v, __builtin_shuffle(v, LaneNumbers() ^ half));
  }
  return v[0];
}

MKL_INLINE T Sum(Vec v) {
  return Reduced(v, [](Vec a, Vec b) MKL_LAMBDA { return a + b; });
}

// Whether a comparison holds in any lane.
MKL_INLINE bool Any(IntVec holds) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask((__m512i)holds, (__m512i)holds);
#elif defined(__AVX2__)
  return __builtin_ia32_movmskps256((float __attribute__((vector_size(32))))holds);
#else
  return __builtin_ia32_movmskps((float __attribute__((vector_size(16))))holds);
#endif
}

MKL_INLINE Vec Abs(Vec v) { return (Vec)((IntVec)v & ~(IntVec)(-Vec{})); }

// The compiler's own would go lane by lane, to set errno.
MKL_INLINE Vec Sqrt(Vec v) {
  if constexpr (sizeof(T) > sizeof(float)) {
    return EachLane(v, [](double x) { return __builtin_sqrt(x); });
  }
#ifdef __FMA__
  asm("vsqrtps %0, %0" : "+v"(v));
#else
  asm("sqrtps %0, %0" : "+v"(v));
#endif
  return v;
}
