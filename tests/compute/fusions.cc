// The loops of fusions, against the same operations done one element at a time.
#include "compute/lazy_tensors.h"
#include "harness.h"

namespace mkl::test {
namespace {

// Fusions are in float32 only, so both element types of a test run this.
std::vector<float> Computed(const Context& context, LazyTensors& tensors, const Lazy& result,
                            std::vector<std::vector<float>> inputs, int64_t count) {
  std::vector<float> out = Unwritten<float>(count);
  const int written = tensors.Finish(result);
  std::vector<void*> buffers(tensors.plan().types.size());
  for (size_t i = 0; i < inputs.size(); ++i) buffers[i] = inputs[i].data();
  buffers[written] = out.data();
  tensors.plan().Run(context, buffers);
  return out;
}

template <typename T>
void FusedTransposes(const Context& context) {
  const int64_t rows = Pick(2, 150), columns = Pick(2, 150);
  const Numbers x = Random(rows * columns), bias = Random(rows);
  Numbers expected;
  for (int64_t c = 0; c < columns; ++c) {
    for (int64_t r = 0; r < rows; ++r) expected.push_back(x[r * columns + c] + bias[r]);
  }
  LazyTensors tensors(context.machine);
  const Lazy matrix = tensors.Input(BufferType::kFloat, {rows, columns});
  const Lazy vector = tensors.Input(BufferType::kFloat, {rows});
  const Lazy sum = tensors.Map(BinaryKind::kAdd, {tensors.Transpose(matrix, {1, 0}), vector});
  ExpectNear(expected,
             Computed(context, tensors, sum, {As<float>(x), As<float>(bias)}, rows * columns),
             "a transpose plus a bias");
}
MKL_TEST(FusedTransposes);

template <typename T>
void FusedReductions(const Context& context) {
  for (Reduction reduction : {Reduction::kSum, Reduction::kMax}) {
    const int64_t rows = Pick(1, 60), columns = PickOf({Pick(2, 9), Pick(10, 3000)});
    const Numbers x = Random(rows * columns);
    Numbers expected;
    for (int64_t r = 0; r < rows; ++r) {
      double total = 0;
      for (int64_t c = 0; c < columns; ++c) {
        const double square = x[r * columns + c] * x[r * columns + c];
        total = reduction == Reduction::kSum ? total + square : std::max(total, square);
      }
      for (int64_t c = 0; c < columns; ++c) expected.push_back(x[r * columns + c] / total);
    }
    LazyTensors tensors(context.machine);
    const Lazy matrix = tensors.Input(BufferType::kFloat, {rows, columns});
    const Lazy totals = tensors.Reduce(reduction, tensors.Map(BinaryKind::kMul, {matrix, matrix}));
    const Lazy scaled = tensors.Map(BinaryKind::kDiv, {matrix, Reshaped(totals, {rows, 1})});
    ExpectNear(expected, Computed(context, tensors, scaled, {As<float>(x)}, rows * columns),
               "rows over a reduction of their squares");
  }
}
MKL_TEST(FusedReductions);

}  // namespace
}  // namespace mkl::test
