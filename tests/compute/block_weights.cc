// Products with weights in blocks, against plain loops in double.
#include "compute/block_weights.h"

#include <algorithm>

#include "harness.h"

namespace mkl::test {
namespace {

constexpr WeightFormat kFormats[] = {WeightFormat::kInt4, WeightFormat::kInt8,
                                     WeightFormat::kLevels4, WeightFormat::kBfloat16,
                                     WeightFormat::kFloat32};

Storage Packed(const Context& context, const std::vector<float>& w, int64_t depth,
               const WeightFormats& formats) {
  const int64_t columns = w.size() / depth;
  Storage storage;
  PackBlocks(context, {w.data(), depth, columns, columns, 1}, formats,
             [&](int64_t bytes) { return (storage = context.allocator.Temporary(bytes)).get(); });
  return storage;
}

// Whole numbers up to `largest`, which starts each run of kBlockDepth along a stride. A block of
// them needs no rounding.
Numbers Levels(int64_t count, int64_t depth, int64_t stride, int64_t largest) {
  Numbers numbers(count);
  for (int64_t i = 0; i < count; ++i) {
    const bool is_first = i / stride % depth % kBlockDepth == 0;
    numbers[i] = is_first ? largest : Pick(1 - std::abs(largest), std::abs(largest) - 1);
  }
  return numbers;
}

// What the layer's weights have become, read out by the rows of an identity matrix.
Numbers Unpacked(const Context& context, const BlockMatrix& m) {
  std::vector<float> identity(m.depth * m.depth), out = Unwritten<float>(m.depth * m.columns);
  for (int64_t k = 0; k < m.depth; ++k) identity[k * m.depth + k] = 1;
  BlockLayers(context, identity.data(), m.depth, {{m, nullptr, {}, out.data()}});
  return {out.begin(), out.end()};
}

// These kernels have no double form, so that run of the test is the one with VNNI.
template <typename T>
void BlockProducts(const Context& given) {
  Machine machine = given.machine;
  machine.extensions.vnni = std::is_same_v<T, double> && HasVnni(machine.isa);
  const Context context = {machine, given.allocator, given.tally};
  for (int i = 0; i < 15; ++i) {
    const WeightFormat format = kFormats[i % 5];
    const FormatTraits& traits = kWeightFormats[int(format)];
    const int64_t rows = i < 5 ? 1 : Pick(1, 30), depth = Pick(1, 100), columns = Pick(1, 200);
    const Numbers in = traits.rounds()
                           ? Levels(rows * depth, depth, 1, traits.bits == 4 ? 127 : 32767)
                           : Random(rows * depth);
    const Numbers w = traits.bits == 32
                          ? Random(depth * columns)
                          : Levels(depth * columns, depth, columns, traits.bits == 4 ? -8 : -128);
    const Numbers bias = Random(columns), scale = Random(columns);
    Numbers expected(rows * columns);
    for (int64_t at = 0; at < rows * columns; ++at) {
      const int64_t c = at % columns;
      for (int64_t k = 0; k < depth; ++k)
        expected[at] += in[at / columns * depth + k] * w[k * columns + c];
      expected[at] = expected[at] * scale[c] + bias[c];
    }
    const Storage packed = Packed(context, As<float>(w), depth, {format, WeightFormat::kFloat32});
    const BlockMatrix m = BlockMatrix::At(packed.get());
    const std::vector<float> typed[] = {As<float>(in), As<float>(scale), As<float>(bias)};
    std::vector<float> out[] = {Unwritten<float>(rows * columns), Unwritten<float>(rows * columns)};
    Epilogue<float> epilogue = {};
    epilogue.bias = typed[2].data();
    BlockLayers(context, typed[0].data(), rows,
                {{m, typed[1].data(), epilogue, out[0].data()},
                 {m, typed[1].data(), epilogue, out[1].data()}});
    const std::string what = traits.name + Show({rows, depth, columns});
    Expect(m.format == format, what + " is not held");
    for (const std::vector<float>& each : out) ExpectNear(expected, each, what);
  }
}
MKL_TEST(BlockProducts);

// Plain rounding gives each block the scale that just fits its largest weight. Errors count by
// their weights' magnitudes. The run in float
// tests 4 bits, and the other 8.
template <typename T>
void BlocksRoundNoWorseThanPlainly(const Context& context) {
  const int64_t depth = 2 * kBlockDepth, columns = 40, levels = std::is_same_v<T, float> ? 8 : 128;
  Numbers w = Random(depth * columns);
  for (double& x : w) x = float(x * x * x);
  const Storage packed = Packed(context, As<float>(w), depth, {kFormats[levels > 8]});
  const Numbers ours = Unpacked(context, BlockMatrix::At(packed.get()));
  double our_error = 0, plain_error = 0;
  for (int64_t i = 0; i < depth * columns; ++i) {
    double peak = 0;
    for (int64_t k = 0, top = i / columns / kBlockDepth * kBlockDepth; k < kBlockDepth; ++k) {
      const double x = w[(top + k) * columns + i % columns];
      peak = std::abs(x) > std::abs(peak) ? x : peak;
    }
    const double step = levels == 8 ? -peak / 8 : peak / 127;
    plain_error +=
        std::abs(w[i]) *
        std::pow(std::min<double>(std::nearbyint(w[i] / step), levels - 1) * step - w[i], 2);
    our_error += std::abs(w[i]) * std::pow(ours[i] - w[i], 2);
  }
  Expect(our_error <= plain_error,
         "the error is " + std::to_string(our_error / plain_error) + " of the plain one");

  const WeightFormats exact = {WeightFormat::kLevels4, WeightFormat::kBfloat16,
                               WeightFormat::kFloat32};
  ExpectNear(w,
             Unpacked(context, BlockMatrix::At(Packed(context, As<float>(w), depth, exact).get())),
             0, "weights that only float32 holds");
}
MKL_TEST(BlocksRoundNoWorseThanPlainly);

}  // namespace
}  // namespace mkl::test
