// Loops over a tile of a strided tensor: copies, reductions of its rows, and selection.
#pragma once

// Four elements, which every instruction set can transpose with a few shuffles.
typedef T Quad __attribute__((vector_size(4 * sizeof(T)), aligned(sizeof(T)), may_alias));

MKL_INLINE void TransposeQuads(const T* in, int64_t in_stride, T* out, int64_t out_stride) {
  using Order = decltype(Quad{} < Quad{});
  const Quad a = *reinterpret_cast<const Quad*>(in);
  const Quad b = *reinterpret_cast<const Quad*>(in + in_stride);
  const Quad c = *reinterpret_cast<const Quad*>(in + 2 * in_stride);
  const Quad d = *reinterpret_cast<const Quad*>(in + 3 * in_stride);
  MKL_UNROLL
  for (int half = 0; half < 4; half += 2) {
    const Order pairs = Order{0, 4, 1, 5} + half;
    const Quad first = __builtin_shuffle(a, b, pairs);
    const Quad second = __builtin_shuffle(c, d, pairs);
    T* const to = out + half * out_stride;
    *reinterpret_cast<Quad*>(to) = __builtin_shuffle(first, second, Order{0, 1, 4, 5});
    *reinterpret_cast<Quad*>(to + out_stride) = __builtin_shuffle(first, second, Order{2, 3, 6, 7});
  }
}

// The inner loop takes the longer side.
void CopyOneByOne(Strided<const T> in, Strided<T> out, int64_t rows, int64_t columns) {
  if (rows > columns) return CopyOneByOne(in.Transposed(), out.Transposed(), columns, rows);
  for (int64_t r = 0; r < rows; ++r) {
    const T* from = in.At(r, 0).data;
    T* to = out.At(r, 0).data;
    _Pragma("GCC unroll 4") for (int64_t c = 0; c < columns; ++c) {
      *to = *from;
      from += in.column_stride, to += out.column_stride;
    }
  }
}

// A row's last vector may overlap the one before it, which is cheaper than storing a part of one.
template <typename Source>
MKL_INLINE void CopyRow(T* to, int64_t columns, const Source& source) {
  _Pragma("GCC unroll 4") for (int64_t c = 0; c + kWidth < columns; c += kWidth) {
    Store(to + c, source(c));
  }
  Store(to + columns - kWidth, source(columns - kWidth));
}

void Copy(Strided<const T> in, Strided<T> out, int64_t rows, int64_t columns) {
  if (out.row_stride == 1 && (out.column_stride != 1 || columns == 1) && rows > 1) {
    return Copy(in.Transposed(), out.Transposed(), columns, rows);
  }
  const bool fills_vectors = out.column_stride == 1 && columns >= kWidth;
  if (fills_vectors && in.column_stride == 1) {
    for (int64_t r = 0; r < rows; ++r) {
      const T* const from = in.At(r, 0).data;
      CopyRow(out.At(r, 0).data, columns, [=](int64_t c) MKL_LAMBDA { return Load(from + c); });
    }
  } else if (fills_vectors && in.column_stride == 0) {
    for (int64_t r = 0; r < rows; ++r) {
      const Vec value = Splat(*in.At(r, 0).data);
      CopyRow(out.At(r, 0).data, columns, [=](int64_t) MKL_LAMBDA { return value; });
    }
  } else if (out.column_stride == 1 && in.row_stride == 1 && rows >= 4 && columns >= 4) {
    // A band of rows uses up each cache line of the input while it is at hand.
    constexpr int64_t kBand = kCacheLine / sizeof(T);
    for (int64_t band = 0; band < rows; band += kBand) {
      for (int64_t column = 0; column < columns; column += 4) {
        for (int64_t row = band; row < Least(rows, band + kBand); row += 4) {
          const int64_t r = Least(row, rows - 4), c = Least(column, columns - 4);
          TransposeQuads(in.At(r, c).data, in.column_stride, out.At(r, c).data, out.row_stride);
        }
      }
    }
  } else {
    CopyOneByOne(in, out, rows, columns);
  }
}

// The largest of sign * in[c], times sign; or NaN if there is one.
template <int kSign>
MKL_INLINE T RowExtreme(const T* in, int64_t size) {
  Vec tops[2] = {Splat(-kInfinity), Splat(-kInfinity)};
  IntVec has_nan = {};
  auto take = [&](Vec& top, Vec v) MKL_LAMBDA { top = AtLeast(top, v), has_nan |= v != v; };
  auto load = [&](int64_t c, auto lanes) MKL_LAMBDA {
    return Fill(kSign > 0 ? Load(in + c, lanes) : -Load(in + c, lanes), lanes, -kInfinity);
  };
  int64_t c = 0;
  for (; c + 2 * kWidth <= size; c += 2 * kWidth) {
    take(tops[0], load(c, Whole{})), take(tops[1], load(c + kWidth, Whole{}));
  }
  EachVector(c, size, [&](int64_t at, auto lanes) MKL_LAMBDA { take(tops[0], load(at, lanes)); });
  const T top =
      Reduced(AtLeast(tops[0], tops[1]), [](Vec a, Vec b) MKL_LAMBDA { return AtLeast(a, b); });
  return Any(has_nan) ? __builtin_nanf("") : kSign * top;
}

void ReduceRows(Reduction kind, const T* in, int64_t stride, int64_t rows, int64_t columns,
                T* out) {
  for (int64_t r = 0; r < rows; ++r, in += stride) {
    auto load = [=](int64_t c, auto lanes) MKL_LAMBDA { return Load(in + c, lanes); };
    out[r] = kind == Reduction::kSum   ? RowSum(columns, load)
             : kind == Reduction::kMax ? RowExtreme<1>(in, columns)
                                       : RowExtreme<-1>(in, columns);
  }
}

void Select(const T* mask, Strided<const T> x, Strided<const T> y, T* out, int64_t size) {
  EachVector(0, size, [&](int64_t c, auto lanes) MKL_LAMBDA {
    const Vec chosen = x.column_stride ? Load(x.data + c, lanes) : Splat(*x.data);
    const Vec other = y.column_stride ? Load(y.data + c, lanes) : Splat(*y.data);
    Store(out + c, Load(mask + c, lanes) != 0.f ? chosen : other, lanes);
  });
}
