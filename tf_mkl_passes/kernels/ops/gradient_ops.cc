// The gradients of ungrouped and depthwise convolutions, on plain NHWC tensors.
#include "compute/convolution.h"
#include "compute/narrow_layers.h"
#include "ops/window.h"

namespace mkl {
namespace {

class InputGradientOp : public Kernel {
 public:
  explicit InputGradientOp(const Attributes& attributes)
      : window_(attributes),
        preference_(attributes.Bool("winograd") ? Preference::kAuto : Preference::kDirect) {}

  void Compute(const Call& call) const override {
    const Tensor filter = call.Input(1), gradient = call.Input(2);
    const ConvShape s = window_.Reversed(Sizes(call.Input(0)), filter.dims(), gradient.dims());
    const Dims dims = s.input();
    if (gradient.size() == 0 || Count(dims) == 0) return call.SetOutput(0, Tensor::Zeros(dims));
    const Tensor result = Tensor::Floats(dims);
    InputGradient(call.context(), s, preference_, filter.data(), gradient.data(), result.data());
    call.SetOutput(0, result);
  }

  // The input's size is a value and not a shape. Under a stride, it may be a little smaller.
  Route Explain(const Question& q) const override {
    const Dims filter = q.shapes.Of(1, 4);
    const ConvShape s =
        window_.Guessed(q.guess, window_.InputFor(q.shapes.Of(2, 4), filter), filter);
    MKL_REQUIRE(s.groups == 1 || s.depthwise(), "No gradient kernel for filter " + Show(filter));
    Route route;
    if (Count(s.input()) > 0 && Count(s.output()) > 0) {
      for (const ConvPlan& plan : PlanInputGradient(q.machine, kTypeOf<float>, s, preference_)) {
        Route phase = Route::Of(plan);
        phase.steps[0].name += " with the filter reversed";
        auto same = [&](const Route::Step& step) { return step.name == phase.steps[0].name; };
        if (std::any_of(route.steps.begin(), route.steps.end(), same))
          phase.steps = {}, phase.declined = {};
        route.Then(phase);
      }
    }
    return route.steps.empty() ? Route::Own("zeros") : route;
  }

 private:
  const ConvWindow window_;
  const Preference preference_;
};

class FilterGradientOp : public Kernel {
 public:
  explicit FilterGradientOp(const Attributes& attributes)
      : window_(attributes),
        with_bias_(attributes.Bool("with_bias")),
        in_bfloat16_(attributes.Bool("in_bfloat16")) {}

  void Compute(const Call& call) const override {
    const Tensor in = call.Input(0), gradient = call.Input(2);
    const Dims dims = Sizes(call.Input(1));
    const ConvShape s = window_.Checked(in.dims(), dims, gradient.dims());
    const Tensor filter = gradient.size() ? Tensor::Floats(dims) : Tensor::Zeros(dims);
    const Tensor bias = Tensor::Zeros({with_bias_ ? s.out_channels : 0});
    if (gradient.size() && filter.size() && in_bfloat16_ && s.pointwise() && !with_bias_) {
      BfloatWeightGradient(call.context(), {s.pixels(), s.in_channels, s.out_channels}, in.data(),
                           gradient.data(), filter.data());
    } else if (gradient.size()) {
      const FilterGradientPlan plan = PlanFilterGradient(call.context().machine, kTypeOf<float>, s);
      FilterGradient(call.context(), plan, s, in.data(), gradient.data(), filter.data(),
                     bias.data());
    }
    call.SetOutput(0, filter);
    call.SetOutput(1, bias);
  }

  Route Explain(const Question&) const override {
    return Route::Own(in_bfloat16_ ? "bfloat16 product" : "sums over the pixels");
  }

 private:
  const ConvWindow window_;
  const bool with_bias_, in_bfloat16_;
};

const OnLoad registration([] {
  Register<InputGradientOp>(
      ConvWindow::Declare({"_MklConvInputGrad",
                           {"input_sizes: int32", "filter: T", "out_backprop: T"},
                           {"output: T"},
                           {"winograd: bool = false"}}));
  Register<FilterGradientOp>(
      ConvWindow::Declare({"_MklConvFilterGrad",
                           {"input: T", "filter_sizes: int32", "out_backprop: T"},
                           {"output: T", "bias_grad: T"},
                           {"with_bias: bool = false", "in_bfloat16: bool = false"}}));
});

}  // namespace
}  // namespace mkl
