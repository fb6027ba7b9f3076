// The two products of attention for a few queries, on keys and values as they lie in a cache.
#pragma once

// Up to this many queries share each load of a key or a value.
constexpr int kQueriesAtATime = 3;

// The rows of a cache may be far apart, so no hardware prefetcher will fetch them.
MKL_INLINE void FetchLaterRow(const T* row, int64_t stride, int64_t size) {
  constexpr int64_t kAhead = 8, kLine = kCacheLine / sizeof(T);
  for (int64_t at = 0; at < size; at += kLine) __builtin_prefetch(row + kAhead * stride + at);
}

template <int Queries>
void ScoreKeysFor(const CachedRows<T>& c, const T* const* queries, T* scores, int64_t stride) {
  const T* key = c.data;
  for (int64_t j = 0; j < c.count; ++j, key += c.stride) {
    FetchLaterRow(key, c.stride, c.size);
    Vec sums[Queries] = {};
    EachVector(0, c.size, [&](int64_t at, auto lanes) MKL_LAMBDA {
      const Vec part = Load(key + at, lanes);
      MKL_UNROLL
      for (int q = 0; q < Queries; ++q) sums[q] += part * Load(queries[q] + at, lanes);
    });
    MKL_UNROLL
    for (int q = 0; q < Queries; ++q) scores[q * stride + j] = Sum(sums[q]);
  }
}

void ScoreKeys(const CachedRows<T>& keys, const T* const* queries, int64_t count, T* scores,
               int64_t stride) {
  constexpr decltype(&ScoreKeysFor<1>) kLoops[] = {ScoreKeysFor<1>, ScoreKeysFor<2>,
                                                   ScoreKeysFor<3>};
  for (int64_t q = 0; q < count; q += kQueriesAtATime) {
    kLoops[Least(count - q, kQueriesAtATime) - 1](keys, queries + q, scores + q * stride, stride);
  }
}

template <int Queries, int Vectors, typename Lanes>
MKL_INLINE void MixColumns(const CachedRows<T>& c, int64_t column, Lanes lanes, const T* weights,
                           int64_t stride, T* out) {
  Vec sums[Queries][Vectors] = {};
  const T* value = c.data + column;
  for (int64_t j = 0; j < c.count; ++j, value += c.stride) {
    if (column == 0) FetchLaterRow(value, c.stride, c.size);
    MKL_UNROLL
    for (int q = 0; q < Queries; ++q) {
      const Vec weight = Splat(weights[q * stride + j]);
      MKL_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[q][v] += weight * Load(value + v * kWidth, lanes);
    }
  }
  MKL_UNROLL
  for (int q = 0; q < Queries; ++q) {
    MKL_UNROLL
    for (int v = 0; v < Vectors; ++v)
      Store(out + q * c.size + column + v * kWidth, sums[q][v], lanes);
  }
}

template <int Queries>
void MixValuesFor(const CachedRows<T>& c, const T* weights, int64_t stride, T* out) {
  int64_t column = 0;
  for (; column + 4 * kWidth <= c.size; column += 4 * kWidth) {
    MixColumns<Queries, 4>(c, column, Whole{}, weights, stride, out);
  }
  EachVector(column, c.size, [&](int64_t at, auto lanes) MKL_LAMBDA {
    MixColumns<Queries, 1>(c, at, lanes, weights, stride, out);
  });
}

void MixValues(const CachedRows<T>& values, const T* weights, int64_t count, int64_t stride,
               T* out) {
  constexpr decltype(&MixValuesFor<1>) kLoops[] = {MixValuesFor<1>, MixValuesFor<2>,
                                                   MixValuesFor<3>};
  for (int64_t q = 0; q < count; q += kQueriesAtATime) {
    kLoops[Least(count - q, kQueriesAtATime) - 1](values, weights + q * stride, stride,
                                                  out + q * values.size);
  }
}

// One head of a rotary embedding. Each product rounds by itself, as TensorFlow's ops do.
void Rotate(const T* in, const T* cosines, const T* sines, int64_t half, T* out) {
  EachVector(0, half, [&](int64_t c, auto lanes) MKL_LAMBDA {
    auto times = [&](Vec x, const T* factors)
                     MKL_LAMBDA { return Rounded(x * Load(factors + c, lanes)); };
    const Vec first = Load(in + c, lanes), second = Load(in + half + c, lanes);
    Store(out + c, times(first, cosines) - times(second, sines), lanes);
    Store(out + half + c, times(second, cosines + half) + times(first, sines + half), lanes);
  });
}
