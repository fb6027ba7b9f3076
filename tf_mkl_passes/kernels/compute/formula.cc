#include "compute/formula.h"

#include <utility>

#include "compute/plan.h"
#include "compute/streaming.h"

namespace mkl {
namespace {

using Op = ElementwiseOp;

constexpr std::pair<const char*, Activation::Kind> kActivations[] = {
    {"None", Activation::kNone},
    {"Relu", Activation::kRelu},
    {"Relu6", Activation::kRelu6},
    {"LeakyRelu", Activation::kLeakyRelu},
    {"Elu", Activation::kElu},
    {"Tanh", Activation::kTanh},
    {"Sigmoid", Activation::kSigmoid},
    {"Swish", Activation::kSwish},
    {"HardSwish", Activation::kHardSwish},
    {"HardSigmoid", Activation::kHardSigmoid},
    {"GeluErf", Activation::kGeluErf},
    {"GeluTanh", Activation::kGeluTanh},
};

constexpr std::pair<const char*, Op> kOps[] = {
    {"AddV2", BinaryKind::kAdd},
    {"Sub", BinaryKind::kSub},
    {"Mul", BinaryKind::kMul},
    {"Maximum", BinaryKind::kMaximum},
    {"Minimum", BinaryKind::kMinimum},
    {"SquaredDifference", BinaryKind::kSquaredDifference},
    {"RealDiv", BinaryKind::kDiv},
    {"ReluGrad", BinaryKind::kReluGrad},
    {"Relu6Grad", BinaryKind::kRelu6Grad},
    {"TanhGrad", BinaryKind::kTanhGrad},
    {"SigmoidGrad", BinaryKind::kSigmoidGrad},
    {"Equal", BinaryKind::kEqual},
    {"NotEqual", BinaryKind::kNotEqual},
    {"Less", BinaryKind::kLess},
    {"LessEqual", BinaryKind::kLessEqual},
    {"Greater", BinaryKind::kGreater},
    {"GreaterEqual", BinaryKind::kGreaterEqual},
    {"Neg", UnaryKind::kNeg},
    {"Reciprocal", UnaryKind::kReciprocal},
    {"Rsqrt", UnaryKind::kRsqrt},
    {"Sqrt", UnaryKind::kSqrt},
    {"Abs", UnaryKind::kAbs},
    {"Exp", UnaryKind::kExp},
    {"Log", UnaryKind::kLog},
    {"Erf", UnaryKind::kErf},
    {"Erfc", UnaryKind::kErfc},
};

template <typename T>
using Side = typename BinaryRows<T>::Side;

// Computes each step that is not streamed, and returns the memory of those with no destination.
template <typename T>
Array<T> EvaluateShort(const Context& context, const Formula& formula,
                       std::vector<Value<T>>& values, int64_t length) {
  auto is_short = [&](const Value<T>& value) { return length == 0 || value.size != length; };
  int64_t total = 0;
  for (int64_t i = formula.inputs(); i < formula.values(); ++i) {
    if (is_short(values[i]) && !values[i].destination) total += values[i].size;
  }
  const Array<T> memory = context.Temporary<T>(total);
  T* free = memory.get();
  for (int64_t i = formula.inputs(); i < formula.values(); ++i) {
    Value<T>& value = values[i];
    if (!is_short(value)) continue;
    T* const out = value.destination ? value.destination : std::exchange(free, free + value.size);
    auto side = [&](int64_t j) { return Side<T>{values[j].data, 0, values[j].size == 1}; };
    const auto& [op, x, y] = formula.StepOf(i);
    Apply(context.kernels<T>(), op, side(x), side(y), out, value.size);
    value.data = out;
  }
  return memory;
}

}  // namespace

Activation::Kind ActivationNamed(const std::string& name) {
  for (const auto& [known, kind] : kActivations) {
    if (name == known) return kind;
  }
  throw BadInput("Unknown activation " + name);
}

Op ElementwiseOpNamed(const std::string& name) {
  for (const auto& [known, op] : kOps) {
    if (name == known) return op;
  }
  return Activation{ActivationNamed(name)};
}

Formula::Formula(int64_t inputs, const std::vector<std::string>& ops, const Dims& operands)
    : inputs_(inputs) {
  MKL_REQUIRE(operands.size() == 2 * ops.size(), "Each step must have two operands");
  for (size_t i = 0; i < ops.size(); ++i) {
    const int64_t x = operands[2 * i], y = operands[2 * i + 1];
    MKL_REQUIRE(std::min(x, y) >= 0 && std::max(x, y) < values(), "Bad step " + ops[i]);
    const Op op = ElementwiseOpNamed(ops[i]);
    steps_.push_back({op, x, std::holds_alternative<BinaryKind>(op) ? y : x});
  }
}

Dims Formula::Sizes(Dims sizes, int64_t length) const {
  for (const Step& step : steps_) {
    const int64_t x = sizes[step.x], y = sizes[step.y];
    const bool streamed = length > 0 && std::max(x, y) == length;
    MKL_REQUIRE(streamed || x == y || x == 1 || y == 1, "Incompatible sizes " + Show({x, y}));
    sizes.push_back(streamed ? length : x == 1 ? y : x);
  }
  return sizes;
}

template <typename T>
void Evaluate(const Context& context, const Formula& formula, std::vector<Value<T>> values,
              int64_t length, int64_t period, double* sums) {
  context.tally.Add(Algorithm::kFormula);
  const Array<T> short_values = EvaluateShort(context, formula, values, length);
  if (length == 0) return;
  const Split plan = PlanFormula(context.machine, kTypeOf<T>, length, period);
  // Each task has sums of its own, which are added in a fixed order, so results repeat.
  const int64_t partial_size = sums ? plan.parts * plan.unit : 0;
  const Array<T> partial = context.Temporary<T>(partial_size);
  std::fill_n(partial.get(), partial_size, T{});
  context.ParallelFor(plan.parts, [&](int64_t task) {
    T* const own = sums ? partial.get() + task * plan.unit : nullptr;
    Stream(context, formula, values, plan, plan[task], own);
  });
  if (sums) std::fill_n(sums, period, 0.0);
  for (int64_t at = 0; at < partial_size; at += period) {
    for (int64_t c = 0; c < period; ++c) sums[c] += partial.get()[at + c];
  }
}

#define MKL_INSTANTIATE(T) template decltype(Evaluate<T>) Evaluate<T>;
MKL_EACH_ELEMENT(MKL_INSTANTIATE)

}  // namespace mkl
