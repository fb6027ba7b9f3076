// A fusion's steps that stand for the ops of a gradient.
#include "program/fusion_steps.h"

namespace mkl {
namespace {

// The two operands of a gradient op, which must have one shape, and arithmetic on them.
struct Operands {
  explicit Operands(const FusionStep& step)
      : t(step.tensors), first(step.Input(0)), second(step.Input(1)) {
    MKL_REQUIRE(first.dims == second.dims, "Inputs must have the same shape: " + Show(first.dims) +
                                               " vs. " + Show(second.dims));
  }

  Lazy Times(const Lazy& x, const Lazy& y) const { return t.Map(BinaryKind::kMul, {x, y}); }
  Lazy Compared(BinaryKind kind, const Lazy& x) const { return t.Map(kind, {x, t.Number(0)}); }
  // TensorFlow's gradients of roots and inverses are zero where the incoming one is, even at a
  // pole.
  Lazy ZeroWithSecond(const Lazy& x) const {
    return t.Select(Compared(BinaryKind::kEqual, second), t.Number(0), x);
  }

  LazyTensors& t;
  const Lazy &first, &second;
};

void RegisterGradient(const char* name, std::function<Lazy(const Operands&)> plan) {
  RegisterFusionStep(name, [plan](const FusionStep& step) { return plan(Operands(step)); });
}

Lazy LeakyReluGrad(const FusionStep& step) {
  const Operands o(step);
  return o.t.Select(o.Compared(BinaryKind::kGreater, o.second), o.first,
                    o.Times(o.first, o.t.Number(step.node.Float("alpha"))));
}

Lazy BiasAddGrad(const FusionStep& step) {
  const Lazy& x = step.Input(0);
  MKL_REQUIRE(x.dims.size() >= 2, "Input tensor must be at least 2D: " + Show(x.dims));
  const Lazy rows = Reshaped(x, {Count({x.dims.begin(), x.dims.end() - 1}), x.dims.back()});
  return step.tensors.Reduce(Reduction::kSum, step.tensors.Transpose(rows, {1, 0}));
}

const OnLoad registration([] {
  for (const char* name : {"ReluGrad", "Relu6Grad", "TanhGrad", "SigmoidGrad"}) {
    RegisterGradient(name, [op = ElementwiseOpNamed(name)](const Operands& o) {
      return o.t.Map(op, {o.first, o.second});
    });
  }
  RegisterGradient("RsqrtGrad", [](const Operands& o) {
    const Lazy half_square = o.Times(o.t.Number(-0.5), o.Times(o.first, o.first));
    return o.ZeroWithSecond(o.Times(half_square, o.Times(o.first, o.second)));
  });
  RegisterGradient("SqrtGrad", [](const Operands& o) {
    const Lazy half = o.Times(o.t.Number(0.5), o.second);
    return o.ZeroWithSecond(o.t.Map(BinaryKind::kDiv, {half, o.first}));
  });
  RegisterGradient("ReciprocalGrad", [](const Operands& o) {
    const Lazy square = o.Times(o.first, o.first);
    return o.ZeroWithSecond(o.Times(o.t.Map(UnaryKind::kNeg, {square}), o.second));
  });
  RegisterGradient("EluGrad", [](const Operands& o) {
    const Lazy slope = o.t.Map(BinaryKind::kAdd, {o.second, o.t.Number(1)});
    return o.t.Select(o.Compared(BinaryKind::kLess, o.second), o.Times(slope, o.first), o.first);
  });
  RegisterFusionStep("LeakyReluGrad", LeakyReluGrad);
  RegisterFusionStep("BiasAddGrad", BiasAddGrad);
});

}  // namespace
}  // namespace mkl
