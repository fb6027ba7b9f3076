// A fusion's steps that compute: element-wise ops, reductions, products, gathers and segment sums.
#include <limits>

#include "ops/dropout.h"
#include "program/fusion_steps.h"
#include "program/stock_step.h"

namespace mkl {
namespace {

Lazy Applied(const FusionStep& step, const ElementwiseOp& op) {
  return step.tensors.Map(op, step.FirstInputs(std::holds_alternative<BinaryKind>(op) ? 2 : 1));
}

Lazy WithNumber(const FusionStep& step, BinaryKind kind, const Lazy& x, float number) {
  return step.tensors.Map(kind, {x, step.tensors.Number(number)});
}

Lazy Cast(const FusionStep& step) {
  const bool to_bool = step.node.Int("DstT") == TF_BOOL;
  const Lazy x = step.tensors.Floats(step.Input(0));
  return to_bool ? WithNumber(step, BinaryKind::kNotEqual, x, 0) : x;
}

// The condition is a scalar, or has the shape of the alternatives, or chooses whole rows.
Lazy SelectRows(const FusionStep& step) {
  const Lazy &x = step.Input(1), &y = step.Input(2);
  Lazy condition = step.Input(0);
  const bool by_rows = !x.dims.empty() && condition.dims == Dims{x.dims[0]};
  MKL_REQUIRE(x.dims == y.dims && (condition.dims.empty() || by_rows || condition.dims == x.dims),
              "Cannot select between " + Show(x.dims) + " and " + Show(y.dims) + " by " +
                  Show(condition.dims));
  condition.dims.resize(x.dims.size(), 1);
  return step.tensors.Select(condition, x, y);
}

Lazy WholePower(const FusionStep& step) {
  const int64_t exponent = step.node.Int("_exponent");
  MKL_REQUIRE(exponent >= 1 && exponent <= 4, "The exponent is out of range");
  Lazy power = step.Input(0);
  for (int i = 1; i < exponent; ++i) {
    power = step.tensors.Map(BinaryKind::kMul, {power, step.Input(0)});
  }
  return power;
}

Lazy DivNoNan(const FusionStep& step) {
  return step.tensors.Select(WithNumber(step, BinaryKind::kEqual, step.Input(1), 0),
                             step.tensors.Number(0), Applied(step, BinaryKind::kDiv));
}

Lazy AddN(const FusionStep& step) {
  Lazy sum = step.Input(0);
  for (int i = 1; i < step.input_count(); ++i) {
    MKL_REQUIRE(
        step.Input(i).dims == sum.dims,
        "Inputs must have the same shape: " + Show(sum.dims) + " vs. " + Show(step.Input(i).dims));
    sum = step.tensors.Map(BinaryKind::kAdd, {sum, step.Input(i)});
  }
  return sum;
}

Lazy BiasAdd(const FusionStep& step) {
  const Dims &x = step.Input(0).dims, &bias = step.Input(1).dims;
  MKL_REQUIRE(x.size() >= 2 && bias == Dims{x.back()},
              "Cannot add a bias of " + Show(bias) + " to " + Show(x));
  return Applied(step, BinaryKind::kAdd);
}

// One of this library's kernels for a scale, a bias and an activation.
Lazy EpilogueAlone(const FusionStep& step) {
  Lazy x = step.Input(0);
  const int64_t channels = Channels(x.dims);
  int input = 1;
  for (const std::string& name : step.node.Strings("fused_ops")) {
    const Lazy& vector = step.Input(input++);
    MKL_REQUIRE(Count(vector.dims) == channels, "Expected one value for each channel");
    const Lazy row = Reshaped(vector, x.dims.empty() ? Dims{} : Dims{channels});
    x = step.tensors.Map(name == "Scale" ? BinaryKind::kMul : BinaryKind::kAdd, {x, row});
  }
  const Activation activation = {ActivationNamed(step.node.String("activation")),
                                 step.node.Float("alpha")};
  return activation.kind == Activation::kNone ? x : step.tensors.Map(activation, {x});
}

Lazy DropoutMask(const FusionStep& step) {
  const Lazy &key = step.Input(1), &counter = step.Input(2), &rate = step.Input(3);
  const Dims dims = MaskShape(step.Integers(0), key.dims, counter.dims, rate.dims);
  return step.tensors.Mask(dims, key, counter, rate);
}

// Moves the axes that are marked to the end, as one axis.
Lazy WithLastAxis(LazyTensors& tensors, const Lazy& x, const std::vector<bool>& is_marked) {
  Dims order, marked, dims, sizes;
  for (size_t axis = 0; axis < x.dims.size(); ++axis) {
    (is_marked[axis] ? marked : order).push_back(axis);
    (is_marked[axis] ? sizes : dims).push_back(x.dims[axis]);
  }
  order.insert(order.end(), marked.begin(), marked.end());
  dims.push_back(Count(sizes));
  return Reshaped(tensors.Transpose(x, order), dims);
}

template <Reduction kKind, bool kAverages = false>
Lazy Reduce(const FusionStep& step) {
  const Lazy& x = step.Input(0);
  const std::vector<bool> is_reduced = AxesIn(step.Integers(1), x.dims.size());
  const Lazy rows = WithLastAxis(step.tensors, x, is_reduced);
  Lazy result = step.tensors.Reduce(kKind, rows);
  if (kAverages) result = WithNumber(step, BinaryKind::kDiv, result, rows.dims.back());
  for (size_t axis = 0; step.Option("keep_dims") && axis < x.dims.size(); ++axis) {
    if (is_reduced[axis]) result.dims.insert(result.dims.begin() + axis, 1);
  }
  return result;
}

template <bool kLogarithm>
Lazy Softmax(const FusionStep& step) {
  LazyTensors& t = step.tensors;
  const Lazy& x = step.Input(0);
  MKL_REQUIRE(!x.dims.empty(), "The input must have at least one dimension");
  auto of_rows = [&](Reduction kind, const Lazy& rows) {
    Lazy result = t.Reduce(kind, rows);
    result.dims.push_back(1);
    return result;
  };
  const Lazy shifted = t.Map(BinaryKind::kSub, {x, of_rows(Reduction::kMax, x)});
  const Lazy powers = t.Map(UnaryKind::kExp, {shifted}), sum = of_rows(Reduction::kSum, powers);
  if (kLogarithm) return t.Map(BinaryKind::kSub, {shifted, t.Map(UnaryKind::kLog, {sum})});
  return t.Map(BinaryKind::kMul, {powers, t.Map(UnaryKind::kReciprocal, {sum})});
}

// An operand of a product, with a label for each axis. The axes that broadcast have negative ones.
struct Labelled {
  Lazy tensor;
  Dims labels;

  int64_t AxisOf(int64_t label) const {
    return std::find(labels.begin(), labels.end(), label) - labels.begin();
  }
  bool Has(int64_t label) const { return AxisOf(label) < int64_t(labels.size()); }
  int64_t SizeOf(int64_t label) const { return Has(label) ? tensor.dims[AxisOf(label)] : 1; }
};

// The labels that a term of an equation gives to `rank` axes.
Dims LabelsOf(const std::string& term, int64_t rank) {
  const size_t dots = term.find("...");
  const int64_t unnamed = rank - int64_t(term.size()) + (dots == term.npos ? 0 : 3);
  MKL_REQUIRE(dots == term.npos ? unnamed == 0 : unnamed >= 0,
              "The subscripts " + term + " do not fit a tensor of rank " + std::to_string(rank));
  Dims labels;
  for (size_t i = 0; i < term.size(); ++i) {
    for (int64_t label = -unnamed; i == dots && label < 0; ++label) labels.push_back(label);
    if (i < dots || i >= dots + 3) labels.push_back(uint8_t(term[i]));
  }
  for (int64_t label : labels) {
    MKL_REQUIRE(std::count(labels.begin(), labels.end(), label) == 1, "A subscript is repeated");
  }
  return labels;
}

// Each label of the operands must be in both, or in the result. Like TensorFlow's, an einsum does
// not compare a size of 0 in its first operand with the second's.
Lazy Contract(LazyTensors& tensors, const Lazy& left, const Lazy& right,
              const std::string& equation, bool is_einsum) {
  const size_t comma = equation.find(','), arrow = equation.find("->");
  MKL_REQUIRE(comma < arrow && arrow != equation.npos, "Bad equation " + equation);
  const Labelled x = {left, LabelsOf(equation.substr(0, comma), left.dims.size())};
  const Labelled y = {right,
                      LabelsOf(equation.substr(comma + 1, arrow - comma - 1), right.dims.size())};
  const std::string term = equation.substr(arrow + 2);
  int64_t unnamed = 0;
  while (x.Has(-unnamed - 1) || y.Has(-unnamed - 1)) ++unnamed;
  const int64_t named = term.size() - std::count(term.begin(), term.end(), '.');
  const Dims result = LabelsOf(term, named + unnamed);
  Dims labels = result;
  for (int64_t label : x.labels) {
    const bool is_free = label < 0 || !y.Has(label) || (is_einsum && x.SizeOf(label) == 0);
    MKL_REQUIRE(is_free || x.SizeOf(label) == y.SizeOf(label),
                "Matrix size-incompatible: " + Show(left.dims) + " and " + Show(right.dims));
    if (y.Has(label) && !std::count(result.begin(), result.end(), label)) labels.push_back(label);
  }
  auto arranged = [&](const Labelled& operand) {
    Dims order, dims;
    for (int64_t label : labels) {
      if (operand.Has(label)) order.push_back(operand.AxisOf(label));
      dims.push_back(operand.SizeOf(label));
    }
    MKL_REQUIRE(order.size() == operand.labels.size(), "Bad equation " + equation);
    const int64_t terms = Count({dims.begin() + result.size(), dims.end()});
    dims.resize(result.size());
    dims.push_back(terms);
    return Reshaped(tensors.Transpose(operand.tensor, order), dims);
  };
  const Lazy first = arranged(x);
  Lazy second = arranged(y);
  if (first.dims.back() == 0) second.dims.back() = 0, second.expression = nullptr;
  return tensors.Product(first, second);
}

Lazy MatMul(const FusionStep& step) {
  const Lazy &x = step.Input(0), &y = step.Input(1);
  const std::string& op = step.node.op();
  const bool has_one_batch = x.dims.size() == y.dims.size() && x.dims.size() >= 2 &&
                             std::equal(x.dims.begin(), x.dims.end() - 2, y.dims.begin());
  MKL_REQUIRE(op == "BatchMatMulV2" || (has_one_batch && (op != "MatMul" || x.dims.size() == 2)),
              "Matrix size-incompatible: " + Show(x.dims) + " and " + Show(y.dims));
  const std::string first = step.Option("adj_x") || step.Option("transpose_a") ? "...ji" : "...ij";
  const std::string second = step.Option("adj_y") || step.Option("transpose_b") ? "...kj" : "...jk";
  return Contract(step.tensors, x, y, first + "," + second + "->...ik", false);
}

Lazy Gather(const FusionStep& step) {
  const Lazy &table = step.Input(0), &ids = step.Input(1);
  const Dims &d = table.dims, &i = ids.dims;
  const int64_t axis = AxisIn(OnlyInteger(step.Integers(2)), d.size());
  const int64_t batch = step.Option("batch_dims");
  MKL_REQUIRE(batch >= 0 && batch <= axis && batch <= int64_t(i.size()) &&
                  std::equal(i.begin(), i.begin() + batch, d.begin()),
              "The table " + Show(d) + " and the indices " + Show(i) + " differ in their batch");
  auto count = [](auto begin, auto end) { return Count({begin, end}); };
  const int64_t batches = count(d.begin(), d.begin() + batch);
  const Dims around = {batches, count(d.begin() + batch, d.begin() + axis), d[axis],
                       count(d.begin() + axis + 1, d.end())};
  Dims dims(d.begin(), d.begin() + axis);
  dims.insert(dims.end(), i.begin() + batch, i.end());
  dims.insert(dims.end(), d.begin() + axis + 1, d.end());
  const Lazy each = Reshaped(ids, {batches, count(i.begin() + batch, i.end())});
  return Reshaped(step.tensors.Gather(Reshaped(table, around), each), dims);
}

template <Reduction kKind>
Lazy Segments(const FusionStep& step) {
  const Lazy &x = step.Input(0), &ids = step.Input(1);
  MKL_REQUIRE(step.Integers(2).dims().empty(), "The number of segments must be a scalar");
  MKL_REQUIRE(
      ids.dims.size() <= x.dims.size() &&
          std::equal(ids.dims.begin(), ids.dims.end(), x.dims.begin()),
      "The shape " + Show(x.dims) + " does not start with that of the ids, " + Show(ids.dims));
  Dims dims(x.dims.begin() + ids.dims.size(), x.dims.end());
  const Lazy rows = Reshaped(x, {Count(ids.dims), Count(dims)});
  dims.insert(dims.begin(), OnlyInteger(step.Integers(2)));
  Count(dims);  // throws on a negative number of segments
  return Reshaped(step.tensors.Segments(kKind, rows, ids, dims[0]), dims);
}

void RegisterElementwise(const char* name, ElementwiseOp op) {
  RegisterFusionStep(name, [op](const FusionStep& step) { return Applied(step, op); });
}

const OnLoad registration([] {
  for (const char* name :
       {"AddV2",        "Sub",   "Mul",        "Maximum", "Minimum",   "SquaredDifference",
        "RealDiv",      "Neg",   "Reciprocal", "Rsqrt",   "Sqrt",      "Abs",
        "Exp",          "Log",   "Relu",       "Relu6",   "Elu",       "Tanh",
        "Sigmoid",      "Equal", "NotEqual",   "Less",    "LessEqual", "Greater",
        "GreaterEqual", "Erf",   "Erfc"}) {
    RegisterElementwise(name, ElementwiseOpNamed(name));
  }
  RegisterElementwise("Add", BinaryKind::kAdd);
  RegisterElementwise("LogicalAnd", BinaryKind::kMul);
  RegisterElementwise("LogicalOr", BinaryKind::kMaximum);
  RegisterFusionStep("LogicalNot", [](const FusionStep& step) {
    return WithNumber(step, BinaryKind::kEqual, step.Input(0), 0);
  });
  RegisterFusionStep("IsFinite", [](const FusionStep& step) {
    return WithNumber(step, BinaryKind::kLess, Applied(step, UnaryKind::kAbs),
                      std::numeric_limits<float>::infinity());
  });
  RegisterFusionStep("Square", [](const FusionStep& step) {
    return step.tensors.Map(BinaryKind::kMul, {step.Input(0), step.Input(0)});
  });
  RegisterFusionStep("LeakyRelu", [](const FusionStep& step) {
    return Applied(step, Activation{Activation::kLeakyRelu, step.node.Float("alpha")});
  });
  RegisterFusionStep("SelectV2", [](const FusionStep& step) {
    return step.tensors.Select(step.Input(0), step.Input(1), step.Input(2));
  });
  RegisterFusionStep("Select", SelectRows);
  RegisterFusionStep("Pow", WholePower);
  RegisterFusionStep("DivNoNan", DivNoNan);
  RegisterFusionStep("Cast", Cast);
  RegisterFusionStep("AddN", AddN);
  RegisterFusionStep("BiasAdd", BiasAdd);
  RegisterFusionStep("Epilogue", EpilogueAlone);
  RegisterFusionStep("DropoutMask", DropoutMask);

  RegisterFusionStep("Sum", Reduce<Reduction::kSum>);
  RegisterFusionStep("Mean", Reduce<Reduction::kSum, true>);
  RegisterFusionStep("Max", Reduce<Reduction::kMax>);
  RegisterFusionStep("Min", Reduce<Reduction::kMin>);
  RegisterFusionStep("Softmax", Softmax<false>);
  RegisterFusionStep("LogSoftmax", Softmax<true>);

  for (const char* name : {"MatMul", "BatchMatMul", "BatchMatMulV2"})
    RegisterFusionStep(name, MatMul);
  RegisterFusionStep("Einsum", [](const FusionStep& step) {
    return Contract(step.tensors, step.Input(0), step.Input(1), step.node.String("equation"), true);
  });

  RegisterFusionStep("GatherV2", Gather);
  RegisterFusionStep("UnsortedSegmentSum", Segments<Reduction::kSum>);
  RegisterFusionStep("UnsortedSegmentMax", Segments<Reduction::kMax>);
  RegisterFusionStep("UnsortedSegmentMin", Segments<Reduction::kMin>);
});

}  // namespace
}  // namespace mkl
