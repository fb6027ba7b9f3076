// Steps that fill, join and slice tensors.
#include <algorithm>
#include <utility>

#include "program/slice_index.h"
#include "program/stock_step.h"

namespace mkl {
namespace {

Tensor Fill(const Call& call) {
  const Tensor value = call.Input(1);
  MKL_REQUIRE(value.size() == 1 && value.dims().size() <= 1, "The value must be a scalar");
  const Tensor out = Tensor::Of(value.type(), ShapeIn(call.Input(0)));
  auto fill = [&](auto element) {
    using Element = decltype(element);
    call.context().ParallelRanges(out.size(), 1, [&](int64_t begin, int64_t end) {
      std::fill(out.data<Element>() + begin, out.data<Element>() + end, *value.data<Element>());
    });
  };
  value.bytes() == 8 ? fill(uint64_t{}) : value.bytes() == 4 ? fill(uint32_t{}) : fill(uint8_t{});
  return out;
}

// Lays the first `count` inputs side by side in each row of a tensor of shape `dims`. The rows are
// the axes before `axis`.
Tensor Join(const Call& call, int count, const Dims& dims, int64_t axis) {
  const Tensor out = Tensor::Of(call.Input(0).type(), dims);
  if (out.size() == 0) return out;
  std::vector<Tensor> parts;
  for (int i = 0; i < count; ++i) parts.push_back(call.Input(i));
  const int64_t rows = Count({dims.begin(), dims.begin() + axis}), pitch = out.bytes() / rows;
  call.context().ParallelRanges(rows, out.size() / rows, [&](int64_t begin, int64_t end) {
    char* column = out.data<char>();
    for (const Tensor& part : parts) {
      const int64_t width = part.bytes() / rows;
      for (int64_t row = begin; row < end; ++row) {
        std::copy_n(part.data<char>() + row * width, width, column + row * pitch);
      }
      column += width;
    }
  });
  return out;
}

Tensor Concat(const Call& call) {
  const int count = call.input_count() - 1;
  const Dims first = call.Input(0).dims();
  MKL_REQUIRE(call.Input(count).dims().size() <= 1, "The concat axis must be a scalar");
  const int64_t axis = AxisIn(OnlyInteger(call.Input(count)), first.size());
  Dims dims = first;
  for (int i = 1; i < count; ++i) {
    Dims own = call.Input(i).dims();
    const int64_t size = own.size() == first.size() ? std::exchange(own[axis], first[axis]) : 0;
    MKL_REQUIRE(own == first,
                "Cannot concatenate " + Show(first) + " and " + Show(call.Input(i).dims()));
    dims[axis] += size;
    Count(dims);  // throws before the sum can overflow
  }
  return Join(call, count, dims, axis);
}

class Pack : public StockStep {
 public:
  explicit Pack(const Attributes& attributes) : axis_(attributes.Int("axis")) {}

  void Compute(const Call& call) const override {
    Dims dims = call.Input(0).dims();
    for (int i = 1; i < call.input_count(); ++i) {
      MKL_REQUIRE(call.Input(i).dims() == dims, "Shapes of all inputs must match: " + Show(dims) +
                                                    " and " + Show(call.Input(i).dims()));
    }
    MKL_REQUIRE(dims.size() < kMostAxes, "A shape has too many axes");
    const int64_t axis = AxisIn(axis_, dims.size() + 1);
    dims.insert(dims.begin() + axis, call.input_count());
    call.SetOutput(0, Join(call, call.input_count(), dims, axis));
  }

 private:
  const int64_t axis_;
};

class StridedSlice : public StockStep {
 public:
  explicit StridedSlice(const Attributes& attributes) : index_(attributes) {}

  void Compute(const Call& call) const override {
    const Tensor x = call.Input(0);
    Dims dims;
    const std::vector<Cut> cuts = index_.CutsOf(Sizes(call.Input(1)), Sizes(call.Input(2)),
                                                Sizes(call.Input(3)), x.dims(), dims);
    MKL_REQUIRE(dims.size() <= kMostAxes, "A shape has too many axes");
    auto is_whole = [&](size_t axis) {
      return cuts[axis].count == x.dims()[axis] && cuts[axis].stride == 1;
    };
    size_t outer = cuts.size();  // the axes after these are copied as one run
    while (outer > 0 && is_whole(outer - 1)) --outer;
    if (outer == 0) return call.SetOutput(0, x.As(dims));
    const Tensor out = Tensor::Of(x.type(), dims);
    if (out.size() > 0) Copy(call.context(), x, {cuts.begin(), cuts.begin() + outer}, out);
    call.SetOutput(0, out);
  }

 private:
  // The axes after those that have cuts are taken whole.
  static void Copy(const Context& context, const Tensor& x, std::vector<Cut> cuts,
                   const Tensor& out) {
    const int64_t block = x.bytes() / Count({x.dims().begin(), x.dims().begin() + cuts.size()});
    const int64_t run = block * (cuts.back().stride == 1 ? std::exchange(cuts.back().count, 1) : 1);
    context.ParallelRanges(out.bytes() / run, DivUp(run, 4), [&](int64_t i, int64_t end) {
      for (; i < end; ++i) {
        int64_t offset = 0, pitch = block, rest = i;
        for (size_t axis = cuts.size(); axis-- > 0; pitch *= x.dims()[axis]) {
          offset += (cuts[axis].first + rest % cuts[axis].count * cuts[axis].stride) * pitch;
          rest /= cuts[axis].count;
        }
        std::copy_n(x.data<char>() + offset, run, out.data<char>() + i * run);
      }
    });
  }

  const SliceIndex index_;
};

const OnLoad registration([] {
  RegisterStep<SimpleStep<Fill>>({"Fill",
                                  {"dims: index_type", "value: T"},
                                  {"y: T"},
                                  {kMovedTypes, "index_type: {int32, int64} = DT_INT32"}});
  RegisterStep<SimpleStep<Concat>>(
      {"ConcatV2",
       {"values: N * T", "axis: Tidx"},
       {"y: T"},
       {kMovedTypes, "N: int >= 2", "Tidx: {int32, int64} = DT_INT32"}});
  RegisterStep<Pack>(
      {"Pack", {"values: N * T"}, {"y: T"}, {kMovedTypes, "N: int >= 1", "axis: int = 0"}});
  RegisterStep<StridedSlice>(
      {"StridedSlice",
       {"x: T", "begin: Index", "end: Index", "strides: Index"},
       {"y: T"},
       {kMovedTypes, "Index: {int32, int64}", "begin_mask: int = 0", "end_mask: int = 0",
        "ellipsis_mask: int = 0", "new_axis_mask: int = 0", "shrink_axis_mask: int = 0"}});
});

}  // namespace
}  // namespace mkl
