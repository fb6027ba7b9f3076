// The op for dense layers, and its float32 kernel.
#include <deque>

#include "compute/product.h"
#include "ops/contraction.h"
#include "ops/dense.h"
#include "ops/input_quantizer.h"

namespace mkl {
namespace {

// The primitive that oneDNN runs for a dense layer is that of a 1x1 convolution.
ConvShape AsConvolution(const ProductShape& s) {
  return {1, {1, 1, 1, 1, 1, 0, 0}, {s.rows, s.rows, 1, 1, 1, 0, 0}, s.depth, s.columns, 1};
}

class Layer {
 public:
  explicit Layer(const DenseLayerSpec& spec)
      : input(spec.input),
        weights_(spec.weights),
        first_arg_(spec.first_arg),
        contraction_(spec.attributes, false),
        transposed_(spec.attributes.Bool("transpose_b")) {}

  const int input;

  struct Bound {
    ProductShape shape;
    Dims dims;
    Tensor matrix;
    Fusion::Args args;
    Weights<float> weights;
  };

  Bound Bind(const Call& call, const Operand& a) const {
    const Tensor b = call.Input(weights_);
    MKL_REQUIRE(a.tensor.type() == TF_FLOAT && b.type() == TF_FLOAT,
                "A float32 layer takes a float32 input and float32 weights");
    Dims dims = a.dims;
    const ProductShape s = ShapeOf(dims, b.dims());
    dims.back() = s.columns;
    const auto args = contraction_.fusion.Read(call, false, first_arg_, s.columns);
    const Matrix<float> matrix = {b.data(),
                                  s.depth,
                                  s.columns,
                                  transposed_ ? 1 : s.columns,
                                  transposed_ ? s.depth : 1,
                                  args.scale.data()};
    return {s, dims, b, args, contraction_.cache.Find(b, matrix)};
  }

  Tensor Run(const Context& context, const Bound& bound, const Operand& a) const {
    auto multiply = [&](const Contraction::FusedEpilogue& fused) {
      const DensePlan plan = Plan(context.machine, bound.shape);
      if (plan.algorithm == Algorithm::kOneDnn) {
        return contraction_.ByOneDnn(context, AsConvolution(bound.shape), a, bound.weights, fused,
                                     bound.dims);
      }
      return contraction_.ByOwnLoops(
          a, fused, bound.dims, [&](const float* in, auto epilogue, float* out) {
            Dense(context, plan.product, in, bound.weights, epilogue, out);
          });
    };
    return contraction_.Run(context, a, bound.args, bound.dims, std::ref(multiply)).tensor;
  }

  // The layer without its output, if it can share a round of tasks with others.
  std::optional<DenseLayer<float>> Shared(const Machine& machine, const Bound& bound) const {
    const auto& [rows, depth, columns] = bound.shape;
    if (!rows || !depth || !columns || bound.args.addend.tensor || !bound.args.unfolded.empty())
      return {};
    const DensePlan plan = Plan(machine, bound.shape);
    if (plan.algorithm != Algorithm::kDense) return {};
    const Epilogue<float> epilogue = {bound.args.bias.data(), nullptr,
                                      contraction_.fusion.activation()};
    return DenseLayer<float>{plan.product, bound.weights, epilogue, nullptr};
  }

  Route Explain(const Question& q) const {
    Dims a = q.shapes.Of(input, 2), b = q.shapes.Of(weights_, 2);
    if (!a.empty() && b.size() == 2) {  // either may tell the depth
      if (a.back() == KnownShapes::kUnknown) a.back() = b[transposed_];
      if (b[transposed_] == KnownShapes::kUnknown) b[transposed_] = a.back();
    }
    const ProductShape s = ShapeOf(q.guess.Any(a), q.guess.Any(b));
    if (s.rows == 0 || Count({s.depth, s.columns}) == 0) return EmptyRoute();
    const DensePlan plan = Plan(q.machine, s);
    if (plan.algorithm == Algorithm::kOneDnn) return Route::OneDnn("1x1 convolution");
    return Route::Own("matrix product", plan.product.grid);
  }

 private:
  ProductShape ShapeOf(const Dims& a, const Dims& b) const {
    MKL_REQUIRE(a.size() >= 2 && b.size() == 2 && a.back() == b[transposed_],
                "Matrix size-incompatible: " + Show(a) + " and " + Show(b));
    return {Count({a.begin(), a.end() - 1}), a.back(), b[!transposed_]};
  }

  DensePlan Plan(const Machine& machine, const ProductShape& s) const {
    return PlanDense(machine, kTypeOf<float>, s, contraction_.preference);
  }

  const int weights_, first_arg_;
  const Contraction contraction_;
  const bool transposed_;
};

class DenseKernel : public Kernel {
 public:
  explicit DenseKernel(const std::vector<DenseLayerSpec>& layers) {
    for (const DenseLayerSpec& spec : layers) layers_.emplace_back(spec);
  }

  void Compute(const Call& call) const override {
    if (layers_.size() > 1) return ComputeTogether(call);
    const Operand a = Operand::Plain(call.Input(layers_[0].input));
    call.SetOutput(0, layers_[0].Run(call.context(), layers_[0].Bind(call, a), a));
  }

  Route Explain(const Question& q) const override {
    Route route;
    for (const Layer& layer : layers_) route.Then(layer.Explain(q));
    route.steps.resize(1);
    return route;
  }

 private:
  void ComputeTogether(const Call& call) const {
    const Context& context = call.context();
    std::vector<Layer::Bound> bound;
    std::vector<DenseLayer<float>> together;
    std::vector<Tensor> inputs, results;
    bound.reserve(layers_.size());
    for (const Layer& layer : layers_) {
      const Operand a = Operand::Plain(call.Input(layer.input));
      const Layer::Bound& own = bound.emplace_back(layer.Bind(call, a));
      auto shared = layer.Shared(context.machine, own);
      results.push_back(shared ? Tensor::Floats(own.dims) : layer.Run(context, own, a));
      if (!shared) continue;
      shared->out = results.back().data(), shared->in = inputs.emplace_back(a.tensor).data();
      together.push_back(*shared);
    }
    if (!together.empty()) DenseLayers(context, together);
    for (size_t i = 0; i < results.size(); ++i) call.SetOutput(i, results[i]);
  }

  std::deque<Layer> layers_;
};

// There is one input for all the layers, or one for each.
Kernel* MakeDenseOp(const Attributes& attributes) {
  const int count = attributes.Int("layers"), inputs = attributes.Int("N");
  const bool is_narrow = attributes.String("input_type") != "float32";
  MKL_REQUIRE(inputs == 1 || (inputs == count && !is_narrow), "N does not match the layers");
  const DenseLayerSpecs specs(attributes, inputs);
  MKL_REQUIRE(specs.args == attributes.Int("num_args"), "num_args does not match the layers");
  return is_narrow ? MakeNarrowDense(attributes, specs.layers) : MakeDense(specs.layers);
}

const OnLoad registration([] {
  Register<MakeDenseOp>(InputQuantizer::Declare(DenseLayerSpecs::Declare(
      {"_MklDense",
       {"inputs: N * Ta", "weights: layers * Tweights", "args: num_args * T"},
       {"products: layers * T"},
       {"Ta: {float, int8} = DT_FLOAT", "N: int >= 1"}})));
});

}  // namespace

Kernel* MakeDense(const std::vector<DenseLayerSpec>& layers) { return new DenseKernel(layers); }

}  // namespace mkl
