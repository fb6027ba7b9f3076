// A run of cheap element-wise steps, whose latest result stays in registers.
#pragma once

void RunArithmetic(const ArithmeticStep<T>* first, const ArithmeticStep<T>* end, int64_t size) {
  using I = ArithmeticStep<T>;
  for (int64_t at = 0; at < size; at += kArithmeticVectors * kWidth) {
    Vec held[kArithmeticVectors] = {};
    for (const I* i = first; i < end; ++i) {
      T* const memory = i->operand;
      auto with_vectors = [&](auto combine) MKL_LAMBDA {
        MKL_UNROLL
        for (int v = 0; v < kArithmeticVectors; ++v) {
          held[v] = Rounded(combine(held[v], Load(memory + at + v * kWidth)));
        }
      };
      auto alone = [&](auto apply) MKL_LAMBDA {
        MKL_UNROLL
        for (int v = 0; v < kArithmeticVectors; ++v) held[v] = Rounded(apply(held[v]));
      };
      auto with = [&](auto combine) MKL_LAMBDA {
        if (!i->is_number) return with_vectors(combine);
        alone([&, number = Splat(*memory)](Vec x) MKL_LAMBDA { return combine(x, number); });
      };
      switch (i->kind) {
        case I::kLoad:
          with([](Vec, Vec y) MKL_LAMBDA { return y; });
          break;
        case I::kStore:
          MKL_UNROLL
          for (int v = 0; v < kArithmeticVectors; ++v) Store(memory + at + v * kWidth, held[v]);
          break;
        case I::kAdd:
          with([](Vec x, Vec y) MKL_LAMBDA { return x + y; });
          break;
        case I::kMultiply:
          with([](Vec x, Vec y) MKL_LAMBDA { return x * y; });
          break;
        case I::kSubtract:
          with([](Vec x, Vec y) MKL_LAMBDA { return x - y; });
          break;
        case I::kSubtractFrom:
          with([](Vec x, Vec y) MKL_LAMBDA { return y - x; });
          break;
        case I::kDivide:
          with([](Vec x, Vec y) MKL_LAMBDA { return x / y; });
          break;
        case I::kDivideInto:
          with([](Vec x, Vec y) MKL_LAMBDA { return y / x; });
          break;
        case I::kSquare:
          alone([](Vec x) MKL_LAMBDA { return x * x; });
          break;
        case I::kNegate:
          alone([](Vec x) MKL_LAMBDA { return -x; });
          break;
        case I::kRoot:
          alone([](Vec x) MKL_LAMBDA { return Sqrt(x); });
          break;
        case I::kRectify:
          alone([](Vec x) MKL_LAMBDA { return AtLeast(x, Vec{}); });
          break;
      }
    }
  }
}
