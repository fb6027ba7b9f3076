// What the tests of `compute` share: machines to run on, random data, and comparisons.
#pragma once

#include <cmath>
#include <random>
#include <string>
#include <vector>

#include "compute/context.h"
#include "compute/shapes.h"

namespace mkl::test {

// Counts a check, and reports it if it failed.
void Expect(bool holds, const std::string& what);

// Fixed by the seed of each test. From `least` to `most`, both included.
int64_t Pick(int64_t least, int64_t most);
int64_t PickOf(std::initializer_list<int64_t> choices);

// Every number is one that float32 holds, so one reference serves each element type.
using Numbers = std::vector<double>;
Numbers Random(int64_t count, double scale = 1);

template <typename T>
std::vector<T> As(const Numbers& numbers) {
  return {numbers.begin(), numbers.end()};
}

// For outputs: whatever a kernel does not write fails the comparison.
template <typename T>
std::vector<T> Unwritten(int64_t count) {
  return std::vector<T>(count, NAN);
}

// To within `tolerance` times the largest expected value. A NaN or Inf must be matched.
void ExpectNear(const Numbers& expected, const Numbers& actual, double tolerance,
                const std::string& what);

// To within 500 roundings of the largest expected value, in the kernel's own type.
template <typename T>
void ExpectNear(const Numbers& expected, const std::vector<T>& actual, const std::string& what) {
  const double tolerance = 500 * std::numeric_limits<T>::epsilon();
  ExpectNear(expected, Numbers(actual.begin(), actual.end()), tolerance, what);
}

// An axis with this much padding on each side.
inline Axis Along(int64_t in, int64_t window, int64_t pad, int64_t stride = 1,
                  int64_t dilation = 1) {
  const int64_t out = (in + 2 * pad - (window - 1) * dilation - 1) / stride + 1;
  return {in, out, window, stride, dilation, pad, pad};
}

// Whether this CPU has VNNI for vectors of that instruction set.
inline bool HasVnni(Isa isa) {
  if (isa == Isa::kAvx512) return __builtin_cpu_supports("avx512vnni");
  return isa == Isa::kAvx2 && __builtin_cpu_supports("avxvnni");
}

double Activate(Activation activation, double x);

// Each of these runs on every machine, in float and in double.
struct Test {
  using Body = void (*)(const Context&);
  Test(const char* name, Body in_float, Body in_double);
};
#define MKL_TEST(name) const Test k##name(#name, name<float>, name<double>)

void Benchmark(const Context& context, double seconds);

}  // namespace mkl::test
