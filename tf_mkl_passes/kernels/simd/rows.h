// Element-wise loops.
#pragma once

void Unary(UnaryKind kind, const T* in, T* out, int64_t size) {
  auto run = [=](auto apply) {
    int64_t done = 0;
    for (; done + 4 * kWidth <= size; done += 4 * kWidth) {
      Vec results[4];
      MKL_UNROLL
      for (int v = 0; v < 4; ++v) results[v] = apply(Load(in + done + v * kWidth));
      MKL_UNROLL
      for (int v = 0; v < 4; ++v) Store(out + done + v * kWidth, results[v]);
    }
    EachVector(done, size, [&](int64_t c, auto lanes) MKL_LAMBDA {
      Store(out + c, apply(Load(in + c, lanes)), lanes);
    });
  };
  switch (kind) {
    case UnaryKind::kNeg:
      return run([](Vec x) MKL_LAMBDA { return -x; });
    case UnaryKind::kReciprocal:
      return run([](Vec x) MKL_LAMBDA { return 1.f / x; });
    case UnaryKind::kRsqrt:
      return run([](Vec x) MKL_LAMBDA { return 1.f / Sqrt(x); });
    case UnaryKind::kSqrt:
      return run([](Vec x) MKL_LAMBDA { return Sqrt(x); });
    case UnaryKind::kAbs:
      return run([](Vec x) MKL_LAMBDA { return Abs(x); });
    case UnaryKind::kExp:
      return run([](Vec x) MKL_LAMBDA { return WholeExp(x); });
    case UnaryKind::kLog:
      return run([](Vec x) MKL_LAMBDA { return Log(x); });
    case UnaryKind::kErf:
      return run([](Vec x) MKL_LAMBDA { return Erf(x); });
    case UnaryKind::kErfc:
      return run([](Vec x) MKL_LAMBDA { return Erfc(x); });
  }
}

void Binary(const BinaryRows<T>& given) {
  auto run = [b = given](auto combine) {
    for (int64_t row = 0; row < b.rows; ++row) {
      const T* x = b.x.data + row * b.x.row_stride;
      const T* y = b.y.data + row * b.y.row_stride;
      T* const out = b.out + row * b.columns;
      int64_t done = 0;
      auto in_fours = [&](auto left, auto right) MKL_LAMBDA {
        for (; done + 4 * kWidth <= b.columns; done += 4 * kWidth) {
          Vec results[4];
          MKL_UNROLL
          for (int v = 0; v < 4; ++v)
            results[v] = combine(left(done + v * kWidth), right(done + v * kWidth));
          MKL_UNROLL
          for (int v = 0; v < 4; ++v) Store(out + done + v * kWidth, results[v]);
        }
      };
      auto along = [](const T* p)
                       MKL_LAMBDA { return [p](int64_t c) MKL_LAMBDA { return Load(p + c); }; };
      auto same = [](const T* p)
                      MKL_LAMBDA { return [v = Splat(*p)](int64_t) MKL_LAMBDA { return v; }; };
      if (!b.x.repeats) b.y.repeats ? in_fours(along(x), same(y)) : in_fours(along(x), along(y));
      if (b.x.repeats && !b.y.repeats) in_fours(same(x), along(y));
      EachVector(done, b.columns, [&](int64_t c, auto lanes) MKL_LAMBDA {
        const Vec left = b.x.repeats ? Splat(*x) : Load(x + c, lanes);
        const Vec right = b.y.repeats ? Splat(*y) : Load(y + c, lanes);
        Store(out + c, combine(left, right), lanes);
      });
    }
  };
  switch (given.kind) {
    case BinaryKind::kAdd:
      return run([](Vec x, Vec y) MKL_LAMBDA { return x + y; });
    case BinaryKind::kSub:
      return run([](Vec x, Vec y) MKL_LAMBDA { return x - y; });
    case BinaryKind::kMul:
      return run([](Vec x, Vec y) MKL_LAMBDA { return x * y; });
    case BinaryKind::kMaximum:
      return run([](Vec x, Vec y) MKL_LAMBDA { return y != y ? y : AtLeast(x, y); });
    case BinaryKind::kMinimum:
      return run([](Vec x, Vec y) MKL_LAMBDA { return y != y ? y : AtMost(x, y); });
    case BinaryKind::kSquaredDifference:
      return run([](Vec x, Vec y) MKL_LAMBDA { return (x - y) * (x - y); });
    case BinaryKind::kDiv:
      return run([](Vec x, Vec y) MKL_LAMBDA { return x / y; });
    case BinaryKind::kReluGrad:
      return run([](Vec d, Vec x) MKL_LAMBDA { return d * (x > 0.f ? Splat(1) : Vec{}); });
    case BinaryKind::kRelu6Grad:
      return run([](Vec d, Vec x)
                     MKL_LAMBDA { return d * ((x > 0.f) & (x < 6.f) ? Splat(1) : Vec{}); });
    case BinaryKind::kTanhGrad:
      return run([](Vec y, Vec d) MKL_LAMBDA { return d * (1.f - y * y); });
    case BinaryKind::kSigmoidGrad:
      return run([](Vec y, Vec d) MKL_LAMBDA { return d * y * (1.f - y); });
    case BinaryKind::kEqual:
      return run([](Vec x, Vec y) MKL_LAMBDA { return x == y ? Splat(1) : Vec{}; });
    case BinaryKind::kNotEqual:
      return run([](Vec x, Vec y) MKL_LAMBDA { return x != y ? Splat(1) : Vec{}; });
    case BinaryKind::kLess:
      return run([](Vec x, Vec y) MKL_LAMBDA { return x < y ? Splat(1) : Vec{}; });
    case BinaryKind::kLessEqual:
      return run([](Vec x, Vec y) MKL_LAMBDA { return x <= y ? Splat(1) : Vec{}; });
    case BinaryKind::kGreater:
      return run([](Vec x, Vec y) MKL_LAMBDA { return x > y ? Splat(1) : Vec{}; });
    case BinaryKind::kGreaterEqual:
      return run([](Vec x, Vec y) MKL_LAMBDA { return x >= y ? Splat(1) : Vec{}; });
  }
}

bool Within(const T* in, int64_t size, T limit) {
  Vec outside = {};
  EachVector(0, size, [&](int64_t c, auto lanes) MKL_LAMBDA {
    const Vec v = Load(in + c, lanes);
    outside = (v < 0.f ? -v : v) <= limit ? outside : Splat(1);
  });
  return Sum(outside) == 0.f;
}

void Overwrite(const T* mask, T fill, T* out, int64_t size) {
  EachVector(0, size, [&](int64_t c, auto lanes) MKL_LAMBDA {
    Store(out + c, Load(mask + c, lanes) == 0.f ? Splat(fill) : Load(out + c, lanes), lanes);
  });
}

void BlendPixels(const Blend<T>& given) {
  const Blend<T> b = given;
  for (int64_t i = 0; i < b.pixels; ++i) {
    const T *first = b.first + b.firsts[i], *second = b.second + b.seconds[i];
    const T weight = b.weights[i];
    EachVector(0, b.channels, [&](int64_t c, auto lanes) MKL_LAMBDA {
      const Vec a = Load(first + c, lanes);
      Store(b.out + i * b.channels + c, a + Rounded((Load(second + c, lanes) - a) * weight), lanes);
    });
  }
}
