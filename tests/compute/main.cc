// Tests `compute` without TensorFlow, or times it:
//
//   test                                every test, on each instruction set that this CPU has
//   test --bench [threads [seconds]]    the arithmetic rate of some typical layers
#include <cstdio>
#include <cstring>

#include "harness.h"

namespace mkl::test {
namespace {

struct Entry {
  const char* name;
  Test::Body bodies[2];
};

std::vector<Entry>& Tests() {
  static std::vector<Entry> tests;
  return tests;
}

std::mt19937_64 generator;
std::string running;
int64_t checks = 0, failures = 0;

// Gives exactly what is asked for, full of NaN, so that a sanitizer sees an overrun and a
// comparison sees a read of what was never written.
struct StrictAllocator final : Allocator {
  Storage Temporary(size_t bytes) const override {
    void* data = nullptr;
    if (posix_memalign(&data, kCacheLine, bytes) != 0) throw std::bad_alloc();
    std::memset(data, 0xff, bytes);
    return Storage(data, std::free);
  }
  Storage Lasting(size_t bytes) const override { return Temporary(bytes); }
  void* Scratch(size_t bytes) const override {
    thread_local Storage storage;
    return (storage = Temporary(bytes)).get();
  }
};

std::vector<Isa> RunnableSets() {
  std::vector<Isa> sets;
  for (int i = 0; i < kIsaCount; ++i) {
    if (CanRun(static_cast<Isa>(i))) sets.push_back(static_cast<Isa>(i));
  }
  return sets;
}

const char* NameOf(Isa isa) { return kInstructionSets[static_cast<int>(isa)].name; }

void RunOn(const Machine& machine, Tally& tally) {
  const KernelScope scope(machine.threads);
  const StrictAllocator allocator;
  for (const Entry& test : Tests()) {
    for (int wide : {0, 1}) {
      running = std::string(test.name) + (wide ? "<double>, " : "<float>, ") + NameOf(machine.isa) +
                ", " + std::to_string(machine.threads) + " threads";
      generator.seed(checks);
      test.bodies[wide]({machine, allocator, tally});
    }
  }
}

int RunTests() {
  Tally tally;
  const Caches real = ReadCaches(), untold = {0, 0};
  for (Isa isa : RunnableSets()) {
    for (const Machine& machine :
         {Machine{isa, real, 1}, {isa, untold, 3}, {isa, real, 16}, {isa, real, 64}}) {
      RunOn(machine, tally);
    }
  }
  running = "all";
  for (int i = 0; i < kAlgorithmCount; ++i) {
    const auto algorithm = static_cast<Algorithm>(i);
    const bool only_in_ops = algorithm == Algorithm::kOneDnn ||
                             algorithm == Algorithm::kFloatAfterBytes ||
                             algorithm == Algorithm::kCacheCopy;
    Expect(only_in_ops || tally[algorithm] > 0, std::string(kAlgorithmNames[i]) + " never ran");
  }
  std::printf("compute: %ld checks, %ld failed\n", checks, failures);
  return failures > 0;
}

int RunBenchmark(int threads, double seconds) {
  Tally tally;
  const KernelScope scope(threads);
  for (Isa isa : RunnableSets()) {
    std::printf("%s, %d threads\n", NameOf(isa), Threads());
    Benchmark({{isa, ReadCaches(), Threads()}, PooledAllocator(), tally}, seconds);
  }
  return 0;
}

}  // namespace

Test::Test(const char* name, Body in_float, Body in_double) {
  Tests().push_back({name, {in_float, in_double}});
}

void Expect(bool holds, const std::string& what) {
  ++checks;
  if (!holds && ++failures <= 30) std::printf("FAILED %s: %s\n", running.c_str(), what.c_str());
}

int64_t Pick(int64_t least, int64_t most) { return least + generator() % (most - least + 1); }

int64_t PickOf(std::initializer_list<int64_t> choices) {
  return choices.begin()[Pick(0, choices.size() - 1)];
}

Numbers Random(int64_t count, double scale) {
  Numbers numbers(count);
  for (double& x : numbers)
    x = static_cast<float>(static_cast<int32_t>(generator()) * 0x1p-31 * scale);
  return numbers;
}

void ExpectNear(const Numbers& expected, const Numbers& actual, double tolerance,
                const std::string& what) {
  if (expected.size() != actual.size()) return Expect(false, what + ": another size");
  double largest = 1;
  for (double x : expected) largest = std::isfinite(x) ? std::max(largest, std::abs(x)) : largest;
  for (size_t i = 0; i < expected.size(); ++i) {
    const double a = expected[i], b = actual[i];
    if (a == b || std::abs(a - b) <= tolerance * largest || (std::isnan(a) && std::isnan(b)))
      continue;
    char text[100];
    std::snprintf(text, sizeof text, ": element %zu is %.17g, not %.17g", i, b, a);
    return Expect(false, what + text);
  }
  Expect(true, what);
}

double Activate(Activation activation, double x) {
  if (std::isnan(x)) return x;
  const double sigmoid = 1 / (1 + std::exp(-x)), hard = std::clamp(x + 3, 0.0, 6.0) / 6;
  switch (activation.kind) {
    case Activation::kNone:
      return x;
    case Activation::kRelu:
      return std::max(x, 0.0);
    case Activation::kRelu6:
      return std::clamp(x, 0.0, 6.0);
    case Activation::kLeakyRelu:
      return x > 0 ? x : x * activation.alpha;
    case Activation::kElu:
      return x > 0 ? x : std::expm1(x);
    case Activation::kTanh:
      return std::tanh(x);
    case Activation::kSigmoid:
      return sigmoid;
    case Activation::kSwish:
      return x * sigmoid;
    case Activation::kHardSwish:
      return x * hard;
    case Activation::kHardSigmoid:
      return hard;
    case Activation::kGeluErf:
      return x * std::erfc(-x / std::sqrt(2.0)) / 2;
    case Activation::kGeluTanh:
      return x * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
  }
  return NAN;
}

}  // namespace mkl::test

int main(int count, char** arguments) {
  if (count == 1) return mkl::test::RunTests();
  if (std::strcmp(arguments[1], "--bench") == 0) {
    return mkl::test::RunBenchmark(count > 2 ? std::atoi(arguments[2]) : 1,
                                   count > 3 ? std::atof(arguments[3]) : 0.2);
  }
  std::fprintf(stderr, "usage: %s [--bench [threads [seconds]]]\n", arguments[0]);
  return 2;
}
