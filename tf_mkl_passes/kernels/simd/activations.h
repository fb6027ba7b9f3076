// Activations, to a relative error of about 1e-5 at worst. A NaN passes through each.
#pragma once

// The fits below are good for float32. A wider type takes the C library's functions.
constexpr bool kFitted = sizeof(T) <= sizeof(float);
constexpr T kLeastExponent = kFitted ? -87 : -708, kMostExponent = kFitted ? 88 : 709;

// e^x = power * (1 + rest), for x from -87 to 88.
struct Exponential {
  Vec power, rest;
  MKL_INLINE explicit Exponential(Vec x) {
    // Adding 1.5 * 2^23 leaves an integer in the low bits, here with a float's exponent bias.
    constexpr T kRounder = 12582912.f + 127;
    const Vec shifted = x * 1.44269504f + kRounder;
    const Vec r = x - (shifted - kRounder) * 0.693147181f;
    power = (Vec)((IntVec)shifted << 23);
    // A least-squares fit of (e^r - 1) / r.
    rest = r * (1.00000001f +
                r * (0.499993717f + r * (0.166665052f + r * (0.0418756988f + r * 0.00836915645f))));
  }
};

// Saturates near 1e-38 and 1e38.
MKL_INLINE Vec Exp(Vec x) {
  if constexpr (!kFitted) return EachLane(x, [](double v) { return __builtin_exp(v); });
  const Exponential e(Clamp(x, kLeastExponent, kMostExponent));
  return e.power * e.rest + e.power;
}

// This form is for x up to 0. A result that would be denormal is 0.
MKL_INLINE Vec ExpOfNegative(Vec x) {
  if constexpr (!kFitted) return Exp(x);
  constexpr T kLogOfLeastNormal = -87.33654f;
  const Exponential e(x);
  return x < kLogOfLeastNormal ? Vec{} : e.power * e.rest + e.power;
}

// Overflows and underflows where the true value does.
MKL_INLINE Vec WholeExp(Vec x) {
  const Vec root = Exp(x * 0.5f);
  return root * root;
}

MKL_INLINE Vec Log(Vec x) {
  if constexpr (!kFitted) return EachLane(x, [](double v) { return __builtin_log(v); });
  // x = m * 2^n, with m within a factor of sqrt(2) of 1.
  constexpr int kRootOfHalf = 0x3f3504f3;
  const IntVec n = ((IntVec)Abs(x) - kRootOfHalf) >> 23;
  const Vec m = (Vec)((IntVec)Abs(x) - n * (1 << 23));
  // log m = 2 artanh s, by its series.
  const Vec s = (m - 1.f) / (m + 1.f), q = s * s;
  const Vec series = 2.f + q * (2.f / 3 + q * (2.f / 5 + q * (2.f / 7 + q * (2.f / 9))));
  const Vec log = s * series + __builtin_convertvector(n, Vec) * 0.693147181f;
  const Vec special = x == 0.f ? Splat(-kInfinity) : Sqrt(x);  // NaN or Inf
  return (x > 0.f) & (x < kInfinity) ? log : special;
}

MKL_INLINE Vec ExpMinusOne(Vec x) {
  if constexpr (!kFitted) {
    return EachLane(AtMost(x, Splat(40)), [](double v) { return __builtin_expm1(v); });
  }
  const Exponential e(Clamp(x, -20.f, 20.f));
  return e.power * e.rest + (e.power - 1.f);
}

// 1 + e^-x, which must reach infinity: a large x over 1e38 is not zero.
MKL_INLINE Vec InverseSigmoid(Vec x) {
#ifdef __AVX512F__
  if constexpr (kFitted) {
    // 2^t = 2^floor(t) * 2^f. The scaling instruction overflows and underflows by itself, and gives
    // infinity or zero for an infinite t whatever f is. The polynomial is a fit of 2^f.
    const Vec t = x * -1.44269504f;
    const Vec f = t - (Vec)_mm512_maskz_roundscale_ps(-1, (__m512)t, _MM_FROUND_FLOOR);
    const Vec fit =
        1.f +
        f * (0.693151364f +
             f * (0.240164142f + f * (0.0558004885f + f * (0.00901662958f + f * 0.00186721029f))));
    return 1.f + (Vec)_mm512_maskz_scalef_ps(-1, (__m512)fit, (__m512)t);
  }
#endif
  return x < -kMostExponent ? Splat(kInfinity) : 1.f + Exp(-x);
}

MKL_INLINE Vec Sigmoid(Vec x) { return 1.f / InverseSigmoid(x); }

// Half of erfc(z), for z from 0 on. The polynomial is a least-squares fit of
// erfc(z) * e^(z * z) / t for z from 0 to 10.
MKL_INLINE Vec NormalTail(Vec z) {
  if constexpr (!kFitted) return EachLane(z, [](double v) { return __builtin_erfc(v) / 2; });
  const Vec t = 1.f / (1.f + 0.4f * z);
  constexpr T kFit[] = {0.0460432605f, -0.272060903f, 0.462741872f, -0.157388017f,
                        0.285567305f,  0.180430251f,  0.22917607f,  0.225488413f};
  Vec fit = Splat(kFit[0]);
  MKL_UNROLL
  for (unsigned i = 1; i < sizeof kFit / sizeof *kFit; ++i) fit = fit * t + kFit[i];
  return 0.5f * t * fit * ExpOfNegative(-z * z);
}

// The normal distribution function.
MKL_INLINE Vec Phi(Vec x) {
  const Vec tail = NormalTail(Abs(x) * T(0.7071067811865476));
  return x < 0.f ? tail : 1.f - tail;
}

MKL_INLINE Vec Erfc(Vec x) {
  const Vec tail = 2.f * NormalTail(Abs(x));
  return x < 0.f ? 2.f - tail : tail;
}

// Near zero, the difference from 1 would cancel, so the Taylor series takes over.
MKL_INLINE Vec Erf(Vec x) {
  if constexpr (!kFitted) return EachLane(x, [](double v) { return __builtin_erf(v); });
  const Vec q = x * x, far = 1.f - 2.f * NormalTail(Abs(x));
  const Vec series = 1.f + q * (-1.f / 3 + q * (1.f / 10 + q * (-1.f / 42 + q * (1.f / 216))));
  return q < 0.16f ? 1.12837917f * x * series : x < 0.f ? -far : far;
}

// Calls body(f), where f applies the activation to a vector.
template <typename Body>
MKL_INLINE void WithActivation(Activation activation, const Body& body) {
  const T slope = activation.alpha;
  switch (activation.kind) {
    case Activation::kNone:
      return body([](Vec x) MKL_LAMBDA { return x; });
    case Activation::kRelu:
      return body([](Vec x) MKL_LAMBDA { return AtLeast(x, Vec{}); });
    case Activation::kRelu6:
      return body([](Vec x) MKL_LAMBDA { return Clamp(x, 0.f, 6.f); });
    case Activation::kLeakyRelu:
      return body([=](Vec x) MKL_LAMBDA { return x > 0.f ? x : x * slope; });
    case Activation::kElu:
      return body([](Vec x) MKL_LAMBDA { return x < 0.f ? ExpMinusOne(x) : x; });
    case Activation::kTanh:
      return body([](Vec x) MKL_LAMBDA {
        const Vec e = ExpMinusOne(x + x);
        return e / (e + 2.f);
      });
    case Activation::kSigmoid:
      return body([](Vec x) MKL_LAMBDA { return Sigmoid(x); });
    case Activation::kSwish:
      return body([](Vec x) MKL_LAMBDA { return x / InverseSigmoid(x); });
    case Activation::kHardSwish:
      return body([](Vec x) MKL_LAMBDA { return x * (Clamp(x + 3.f, 0.f, 6.f) * (T{1} / 6)); });
    case Activation::kHardSigmoid:
      return body([](Vec x) MKL_LAMBDA { return Clamp(x + 3.f, 0.f, 6.f) * (T{1} / 6); });
    case Activation::kGeluErf:
      return body([](Vec x) MKL_LAMBDA { return x * Phi(x); });
    case Activation::kGeluTanh:
      return body([](Vec x) MKL_LAMBDA {
        return x * Sigmoid(T(1.5957691216057308) * (x + T(0.044715) * x * x * x));
      });
  }
}
