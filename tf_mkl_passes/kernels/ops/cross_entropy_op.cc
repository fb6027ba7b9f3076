// Softmax cross-entropy and its gradient, in one pass over each row. The labels are the numbers of
// classes, or probabilities. If there is a column of `factors`, the gradient is multiplied by it.
//
// With a `layer`, which is a matrix and perhaps a bias, the logits are that dense layer's output.
// They are then computed into the gradient's buffer, and overwritten while they are in the cache.
#include <cmath>

#include "compute/product.h"
#include "ops/ids.h"
#include "ops/op.h"
#include "ops/weight_cache.h"

namespace mkl {
namespace {

// Turns one row of logits into its gradient, which may take their place, and returns the loss.
struct Row {
  const Kernels<float>& kernels;
  const float* logits;
  int64_t classes;
  float factor;
  float* gradient;

  float ForLabel(int64_t label) const {
    const float shifted = logits[label] - Largest();
    const float sum = kernels.exponentials(logits, 1, gradient, classes);
    const float of_label = (gradient[label] / sum - 1) * factor;
    Apply(BinaryKind::kMul, gradient, factor / sum, gradient);
    gradient[label] = of_label;
    return std::log(sum) - shifted;
  }

  float ForProbabilities(const float* labels, float* terms) const {
    Apply(BinaryKind::kSub, logits, Largest(), terms);
    const float sum = kernels.exponentials(logits, 1, gradient, classes);
    Apply(BinaryKind::kSub, terms, std::log(sum), terms);
    Apply(BinaryKind::kMul, terms, labels, terms);
    Apply(BinaryKind::kDiv, gradient, sum, gradient);
    Apply(BinaryKind::kSub, gradient, labels, gradient);
    Apply(BinaryKind::kMul, gradient, factor, gradient);
    float total;
    kernels.reduce_rows(Reduction::kSum, terms, classes, 1, classes, &total);
    return 0 - total;
  }

 private:
  float Largest() const {
    float top;
    kernels.reduce_rows(Reduction::kMax, logits, classes, 1, classes, &top);
    return top;
  }
  void Apply(BinaryKind kind, const float* x, float y, float* out) const {
    kernels.binary({kind, {x, 0, false}, {&y, 0, true}, out, 1, classes});
  }
  void Apply(BinaryKind kind, const float* x, const float* y, float* out) const {
    kernels.binary({kind, {x, 0, false}, {y, 0, false}, out, 1, classes});
  }
};

// The first definition of the op has no layer.
template <bool kMayHaveLayer>
class CrossEntropyOp : public Kernel {
 public:
  explicit CrossEntropyOp(const Attributes& a)
      : factors_(a.Int("num_factors")),
        layer_(kMayHaveLayer ? a.Int("layer_inputs") : 0),
        transposed_(kMayHaveLayer && a.Bool("transpose_b")),
        cache_(kMayHaveLayer && a.Bool("stable_weights")) {
    MKL_REQUIRE(factors_ <= 1, "There is at most one column of factors");
    MKL_REQUIRE(layer_ <= 2, "A layer has a matrix, and at most one bias");
  }

  void Compute(const Call& call) const override {
    const Tensor in = call.Input(0), labels = call.Input(1);
    const Tensor factors = factors_ ? call.Input(2) : Tensor();
    const Tensor matrix = layer_ ? call.Input(2 + factors_) : Tensor();
    const Tensor bias = layer_ > 1 ? call.Input(3 + factors_) : Tensor();
    const Dims dims = LogitsShape(in, matrix, bias);
    const int64_t rows = dims[0], classes = dims[1];
    const bool is_sparse = labels.type() != TF_FLOAT;
    MKL_REQUIRE(labels.dims() == (is_sparse ? Dims{rows} : dims),
                "logits and labels must have the same first dimension, got logits shape " +
                    Show(dims) + " and labels shape " + Show(labels.dims()));
    MKL_REQUIRE(classes > 0, "Must have at least one class, but got " + Show(dims));
    MKL_REQUIRE(!factors || Broadcast(factors.dims(), {rows, 1}) == (Dims{rows, 1}),
                "Expected a factor for each row, not " + Show(factors.dims()));
    const Dims numbers = is_sparse ? Integers(labels) : Dims();
    for (int64_t label : numbers) {
      MKL_REQUIRE(label >= 0 && label < classes,
                  "Received a label value of " + std::to_string(label) +
                      " which is outside the valid range of [0, " + std::to_string(classes) + ")");
    }

    const Tensor loss = Tensor::Floats({rows}), gradient = Tensor::Floats(dims);
    const Context& context = call.context();
    const float* const logits = matrix ? gradient.data() : in.data();
    auto finish = [&](Range part) {
      float* const terms = is_sparse ? nullptr : context.Scratch<float>(classes);
      for (int64_t i = part.begin, at = i * classes; i < part.end; ++i, at += classes) {
        const float factor = factors ? factors.data()[factors.size() > 1 ? i : 0] : 1;
        const Row row = {context.kernels<float>(), logits + at, classes, factor,
                         gradient.data() + at};
        loss.data()[i] =
            is_sparse ? row.ForLabel(numbers[i]) : row.ForProbabilities(labels.data() + at, terms);
      }
    };
    if (matrix && rows > 0) {
      const int64_t depth = in.dims().back();
      const Weights<float> weights = cache_.Find(
          matrix,
          {matrix.data(), depth, classes, transposed_ ? 1 : classes, transposed_ ? depth : 1});
      DenseThenRows<float>(context, in.data(), rows, weights, {bias.data(), nullptr, {}},
                           gradient.data(), std::ref(finish));
    } else {
      constexpr int64_t kRowOverhead = 32;  // in elements
      context.ParallelRanges(rows, classes + kRowOverhead, [&](int64_t begin, int64_t end) {
        finish({begin, end});
      });
    }
    call.SetOutput(0, loss);
    call.SetOutput(1, gradient);
  }

  Route Explain(const Question&) const override {
    return Route::Own(layer_ ? "matrix product and softmax cross-entropy"
                             : "softmax cross-entropy");
  }

 private:
  Dims LogitsShape(const Tensor& in, const Tensor& matrix, const Tensor& bias) const {
    const Dims &a = in.dims(), &b = matrix.dims();
    if (!matrix) {
      MKL_REQUIRE(a.size() == 2, "logits must be 2-D, but got " + Show(a));
      return a;
    }
    MKL_REQUIRE(a.size() >= 2 && b.size() == 2 && a.back() == b[transposed_] && a.back() > 0,
                "Matrix size-incompatible: " + Show(a) + " and " + Show(b));
    MKL_REQUIRE(!bias || bias.size() == b[!transposed_], "Expected a bias for each class");
    return {in.size() / a.back(), b[!transposed_]};
  }

  const int factors_, layer_;
  const bool transposed_;
  const WeightCache cache_;
};

const OnLoad registration([] {
  Register<CrossEntropyOp<false>>({"_MklCrossEntropy",
                                   {"logits: T", "labels: Tlabels", "factors: num_factors * T"},
                                   {"loss: T", "gradient: T"},
                                   {"Tlabels: {int32, int64}", "num_factors: int >= 0"}});
  Register<CrossEntropyOp<true>>(
      {"_MklSoftmaxLoss",
       {"input: T", "labels: Tlabels", "factors: num_factors * T", "layer: layer_inputs * T"},
       {"loss: T", "gradient: T"},
       {"Tlabels: {int32, int64, float}", "num_factors: int >= 0", "layer_inputs: int >= 0 = 0",
        "transpose_b: bool = false", "stable_weights: bool = false"}});
});

}  // namespace
}  // namespace mkl
