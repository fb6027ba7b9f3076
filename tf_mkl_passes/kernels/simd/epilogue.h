// What follows a product: a scale, a bias, an addend and an activation.
#pragma once

void Affine(const AffineRows<T>& given) {
  AffineRows<T> a = given;
  if (!a.scale && !a.bias && !a.centre && a.in_stride == a.columns && a.out_stride == a.columns) {
    a.columns *= a.rows;
    a.rows = 1;
  }
  WithActivation(a.activation, [a](auto activate) {
    for (int64_t row = 0; row < a.rows; ++row) {
      const T* in = a.in + row * a.in_stride;
      T* out = a.out + row * a.out_stride;
      int64_t done = 0;
      // An activation is a long chain of steps, so several vectors go through it side by side.
      for (; !a.centre && !a.scale && !a.bias && done + 4 * kWidth <= a.columns;
           done += 4 * kWidth) {
        Vec results[4];
        MKL_UNROLL
        for (int v = 0; v < 4; ++v) results[v] = activate(Load(in + done + v * kWidth));
        MKL_UNROLL
        for (int v = 0; v < 4; ++v) Store(out + done + v * kWidth, results[v]);
      }
      EachVector(done, a.columns, [&](int64_t c, auto lanes) MKL_LAMBDA {
        Vec v = Load(in + c, lanes);
        if (a.centre) v -= Load(a.centre + c, lanes);
        if (a.scale) v = Rounded(v * Load(a.scale + c, lanes));
        if (a.bias) v += Load(a.bias + c, lanes);
        Store(out + c, activate(v), lanes);
      });
    }
  });
}

// An epilogue in two steps: what is cheap enough to do in registers, then the rest over what was
// just stored.
struct Finisher {
  const T* bias;
  const T* addend;
  bool clamps;
  Vec low, high;
  Activation rest;

  MKL_INLINE explicit Finisher(const Epilogue<T>& e)
      : bias(e.bias), addend(e.addend), rest(e.activation) {
    clamps = rest.kind == Activation::kRelu || rest.kind == Activation::kRelu6;
    low = Splat(clamps ? 0.f : -kInfinity);
    high = Splat(rest.kind == Activation::kRelu6 ? 6.f : kInfinity);
    if (clamps) rest.kind = Activation::kNone;
  }

  MKL_INLINE Vec Clamped(Vec v) const { return AtMost(AtLeast(v, low), high); }

  template <typename Lanes>
  MKL_INLINE void Put(Vec v, T* out, int64_t offset, int64_t channel, Lanes lanes) const {
    if (bias) v += Load(bias + channel, lanes);
    if (addend) v += Load(addend + offset, lanes);
    Store(out + offset, Clamped(v), lanes);
  }

  MKL_INLINE void Complete(T* out, int64_t stride, int64_t rows, int64_t columns) const {
    if (rest.kind == Activation::kNone) return;
    Affine({out, stride, out, stride, rows, columns, nullptr, nullptr, rest});
  }
};
