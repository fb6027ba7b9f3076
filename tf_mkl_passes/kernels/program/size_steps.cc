// Steps for the integer arithmetic on shapes and on a loop's counter.
#include <algorithm>
#include <functional>

#include "program/stock_step.h"

namespace mkl {
namespace {

Tensor Shape(const Call& call) {
  const Dims dims = call.Input(0).dims();
  const Tensor out = Tensor::Of(TF_INT32, {int64_t(dims.size())});
  for (size_t i = 0; i < dims.size(); ++i) {
    MKL_REQUIRE(dims[i] < INT32_MAX, "The shape " + Show(dims) + " does not fit in int32");
    out.data<int32_t>()[i] = dims[i];
  }
  return out;
}

// Which element of `x` lies at this index of the shape that it is broadcast to.
int64_t SourceIndex(const Tensor& x, const Tensor& out, int64_t index) {
  if (x.size() == 1 || x.size() == out.size()) return x.size() == 1 ? 0 : index;
  int64_t source = 0, stride = 1;
  auto size = out.dims().rbegin();
  for (auto own = x.dims().rbegin(); own != x.dims().rend(); stride *= *own++, index /= *size++) {
    source += index % *size % *own * stride;
  }
  return source;
}

// The operation sees the operands as int64, and its result wraps around as int32 does.
template <typename In, typename Out, typename Operation>
Tensor Binary(const Call& call) {
  const Tensor x = call.Input(0), y = call.Input(1);
  const Tensor out =
      Tensor::Of(sizeof(Out) == 1 ? TF_BOOL : TF_INT32, Broadcast(x.dims(), y.dims()));
  for (int64_t i = 0; i < out.size(); ++i) {
    const int64_t a = x.data<In>()[SourceIndex(x, out, i)],
                  b = y.data<In>()[SourceIndex(y, out, i)];
    out.data<Out>()[i] = Operation()(a, b);
  }
  return out;
}

struct Maximum {
  int64_t operator()(int64_t a, int64_t b) const { return std::max(a, b); }
};

struct Minimum {
  int64_t operator()(int64_t a, int64_t b) const { return std::min(a, b); }
};

struct FloorDiv {
  int64_t operator()(int64_t a, int64_t b) const {
    MKL_REQUIRE(b != 0, "Integer division by zero");
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
  }
};

struct FloorMod {
  int64_t operator()(int64_t a, int64_t b) const { return a - FloorDiv()(a, b) * b; }
};

Tensor BroadcastArgs(const Call& call) {
  const Dims dims = Broadcast(Sizes(call.Input(0)), Sizes(call.Input(1)));
  const Tensor out = Tensor::Of(TF_INT32, {int64_t(dims.size())});
  std::copy(dims.begin(), dims.end(), out.data<int32_t>());
  return out;
}

class Prod : public StockStep {
 public:
  explicit Prod(const Attributes& attributes) : keeps_axes_(attributes.Bool("keep_dims")) {}

  void Compute(const Call& call) const override {
    const Tensor x = call.Input(0);
    const std::vector<bool> is_reduced = AxesIn(call.Input(1), x.dims().size());
    Dims kept = x.dims(), dims;
    for (size_t axis = 0; axis < kept.size(); ++axis) {
      if (is_reduced[axis]) kept[axis] = 1;
      if (keeps_axes_ || !is_reduced[axis]) dims.push_back(kept[axis]);
    }
    const Tensor out = Tensor::Of(TF_INT32, kept);
    std::fill_n(out.data<uint32_t>(), out.size(), 1);
    for (int64_t i = 0; i < x.size(); ++i) {
      out.data<uint32_t>()[SourceIndex(out, x, i)] *= x.data<uint32_t>()[i];
    }
    call.SetOutput(0, out.As(dims));
  }

 private:
  const bool keeps_axes_;
};

template <typename Operation>
void RegisterArithmetic(const char* name) {
  RegisterStep<SimpleStep<Binary<int32_t, int32_t, Operation>>>(
      {name, {"x: T", "y: T"}, {"z: T"}, {"T: {int32}"}});
}

template <typename Operation>
void RegisterComparison(const char* name) {
  RegisterStep<SimpleStep<Binary<int32_t, uint8_t, Operation>>>(
      {name, {"x: T", "y: T"}, {"z: bool"}, {"T: {int32}"}});
}

const OnLoad registration([] {
  RegisterStep<SimpleStep<Shape>>(
      {"Shape", {"x: T"}, {"shape: out_type"}, {kMovedTypes, "out_type: {int32} = DT_INT32"}});
  RegisterArithmetic<std::plus<>>("AddV2");
  RegisterArithmetic<std::minus<>>("Sub");
  RegisterArithmetic<std::multiplies<>>("Mul");
  RegisterArithmetic<Maximum>("Maximum");
  RegisterArithmetic<Minimum>("Minimum");
  RegisterArithmetic<FloorDiv>("FloorDiv");
  RegisterArithmetic<FloorMod>("FloorMod");
  RegisterStep<SimpleStep<BroadcastArgs>>(
      {"BroadcastArgs", {"x: T", "y: T"}, {"z: T"}, {"T: {int32} = DT_INT32"}});
  RegisterStep<Prod>(
      {"Prod",
       {"x: T", "axes: Tidx"},
       {"y: T"},
       {"T: {int32}", "Tidx: {int32, int64} = DT_INT32", "keep_dims: bool = false"}});
  RegisterComparison<std::less<>>("Less");
  RegisterComparison<std::less_equal<>>("LessEqual");
  RegisterComparison<std::greater<>>("Greater");
  RegisterComparison<std::greater_equal<>>("GreaterEqual");
  RegisterStep<SimpleStep<Binary<uint8_t, uint8_t, std::logical_and<>>>>(
      {"LogicalAnd", {"x: bool", "y: bool"}, {"z: bool"}, {}});
});

}  // namespace
}  // namespace mkl
