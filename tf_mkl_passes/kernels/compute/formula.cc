#include "compute/formula.h"

#include <utility>

#include "compute/plan.h"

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

// The block of scratch memory for each streamed step. It takes over that of a step whose result is
// no longer needed, so that few blocks pass through L1.
template <typename T>
Dims SlotsOf(const Formula& formula, const std::vector<Value<T>>& values, int64_t length) {
  Dims slots(values.size()), last_use(values.size()), free;
  for (int64_t i = formula.inputs(); i < formula.values(); ++i) {
    last_use[formula.StepOf(i).x] = last_use[formula.StepOf(i).y] = i;
  }
  auto needs_slot = [&](int64_t i) {
    return i >= formula.inputs() && values[i].size == length && !values[i].destination;
  };
  for (int64_t i = formula.inputs(); i < formula.values(); ++i) {
    for (int64_t operand : {formula.StepOf(i).x, formula.StepOf(i).y}) {
      if (needs_slot(operand) && last_use[operand] == i)
        free.push_back(slots[operand]), last_use[operand] = 0;
    }
    slots[i] = needs_slot(i) && !free.empty() ? free.back() : i;
    if (slots[i] != i) free.pop_back();
  }
  return slots;
}

// Takes `range` through the streamed steps, a block at a time, and adds the last value of each
// block to `sums` unless that is null.
template <typename T>
void Stream(const Context& context, const Formula& formula, const std::vector<Value<T>>& values,
            const Split& plan, Range range, T* sums) {
  constexpr int64_t kLine = kCacheLine / sizeof(T);
  const Kernels<T>& kernels = context.kernels<T>();
  const int64_t block = plan.unit;
  T* const scratch = context.Scratch<T>(values.size() * block);
  const Dims slots = SlotsOf(formula, values, plan.size);
  std::vector<const T*> data(values.size());
  std::vector<const T*> streams;
  Dims inputs, steps;
  // A block is a whole number of rows, so a short value looks the same in each.
  auto repeat = [&](int64_t i) {
    const Value<T>& value = values[i];
    if (value.size == plan.size || data[i]) return;
    T* const to = scratch + i * block;
    if (value.size == 1) std::fill_n(to, block, *value.data);
    for (int64_t j = 0; value.size > 1 && j < block; j += value.size) {
      std::copy_n(value.data, value.size, to + j);
    }
    data[i] = to;
  };
  auto is_number = [&](int64_t i) { return values[i].size == 1 && plan.size > 1; };
  for (int64_t i = 0; i < formula.values(); ++i) {
    if (values[i].size != plan.size) continue;
    if (i < formula.inputs()) {
      inputs.push_back(i);
      if (values[i].data) streams.push_back(values[i].data);
      continue;
    }
    steps.push_back(i);
    if (values[i].destination) streams.push_back(values[i].destination);
    for (int64_t operand : {formula.StepOf(i).x, formula.StepOf(i).y}) {
      if (!is_number(operand) || !std::holds_alternative<BinaryKind>(formula.StepOf(i).op))
        repeat(operand);
    }
  }
  if (sums) repeat(formula.values() - 1);

  // Few of the steps touch memory, so each fetches a share of the next block.
  const int64_t share = RoundUp(DivUp(block, steps.size() + (sums != nullptr)), kLine);
  for (int64_t at = range.begin; at < range.end; at += block) {
    auto fetch = [&, next = at + block, last = std::min(range.end, at + 2 * block)]() mutable {
      for (const int64_t stop = std::min(last, next + share); next < stop; next += kLine) {
        for (const T* stream : streams) __builtin_prefetch(stream + next);
      }
    };
    const int64_t count = std::min(block, range.end - at);
    auto side = [&](int64_t i) { return Side<T>{data[i] ? data[i] : values[i].data, 0, !data[i]}; };
    for (int64_t i : inputs) {
      if (values[i].expand) values[i].expand({at, at + count}, scratch + i * block);
      data[i] = values[i].expand ? scratch + i * block : values[i].data + at;
    }
    for (int64_t i : steps) {
      const auto& [op, x, y] = formula.StepOf(i);
      T* const out =
          values[i].destination ? values[i].destination + at : scratch + slots[i] * block;
      data[i] = out;
      fetch();
      Apply(kernels, op, side(x), side(y), out, count);
    }
    if (!sums) continue;
    fetch();
    Apply(kernels, BinaryKind::kAdd, {sums, 0, false}, side(data.size() - 1), sums, count);
  }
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
