// SparseSoftmaxCrossEntropyWithLogits, in one pass over each row. If there is a column of
// `factors`, the gradient is multiplied by it.
#include <cmath>

#include "ops/ids.h"
#include "ops/op.h"

namespace mkl {
namespace {

// Writes one row's gradient, and returns its loss.
float RowLoss(const Kernels<float>& kernels, const float* logits, int64_t classes, int64_t label,
              float factor, float* gradient) {
  float top;
  kernels.reduce_rows(Reduction::kMax, logits, classes, 1, classes, &top);
  const float sum = kernels.exponentials(logits, 1, gradient, classes);
  const float of_label = (gradient[label] / sum - 1) * factor, scale = factor / sum;
  kernels.binary({BinaryKind::kMul, {gradient, 0, false}, {&scale, 0, true}, gradient, 1, classes});
  gradient[label] = of_label;
  return std::log(sum) - (logits[label] - top);
}

struct CrossEntropyOp : Kernel {
  explicit CrossEntropyOp(const Attributes& a) {
    MKL_REQUIRE(a.Int("num_factors") <= 1, "There is at most one column of factors");
  }

  void Compute(const Call& call) const override {
    const Tensor logits = call.Input(0), given = call.Input(1);
    const Tensor factors = call.input_count() > 2 ? call.Input(2) : Tensor();
    MKL_REQUIRE(logits.dims().size() == 2, "logits must be 2-D, but got " + Show(logits.dims()));
    const int64_t rows = logits.dims()[0], classes = logits.dims()[1];
    MKL_REQUIRE(given.dims() == Dims{rows},
                "logits and labels must have the same first dimension, got logits shape " +
                    Show(logits.dims()) + " and labels shape " + Show(given.dims()));
    MKL_REQUIRE(classes > 0, "Must have at least one class, but got " + Show(logits.dims()));
    MKL_REQUIRE(!factors || Broadcast(factors.dims(), {rows, 1}) == (Dims{rows, 1}),
                "Expected a factor for each row, not " + Show(factors.dims()));
    const Dims labels = Integers(given);
    for (int64_t label : labels) {
      MKL_REQUIRE(label >= 0 && label < classes,
                  "Received a label value of " + std::to_string(label) +
                      " which is outside the valid range of [0, " + std::to_string(classes) + ")");
    }
    const Tensor loss = Tensor::Floats({rows}), gradient = Tensor::Floats(logits.dims());
    const Context& context = call.context();
    constexpr int64_t kRowOverhead = 32;  // in elements
    context.ParallelRanges(rows, classes + kRowOverhead, [&](int64_t row, int64_t end) {
      for (; row < end; ++row) {
        const float factor = factors ? factors.data()[factors.size() > 1 ? row : 0] : 1;
        loss.data()[row] = RowLoss(context.kernels<float>(), logits.data() + row * classes, classes,
                                   labels[row], factor, gradient.data() + row * classes);
      }
    });
    call.SetOutput(0, loss);
    call.SetOutput(1, gradient);
  }

  Route Explain(const Question&) const override { return Route::Own("softmax cross-entropy"); }
};

const OnLoad registration([] {
  Register<CrossEntropyOp>({"_MklCrossEntropy",
                            {"logits: T", "labels: Tlabels", "factors: num_factors * T"},
                            {"loss: T", "gradient: T"},
                            {"Tlabels: {int32, int64}", "num_factors: int >= 0"}});
});

}  // namespace
}  // namespace mkl
