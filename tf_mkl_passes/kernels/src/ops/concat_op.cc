// Concatenation, with an optional per-channel affine map and activation applied while copying.
#include <algorithm>

#include "ops/elementwise.h"
#include "runtime/team.h"

namespace mkl {
namespace {

// Joins the stored tensors along their axis `axis`. `scale` and `bias` run along a row of the
// result, which is everything from that axis on.
void Join(const std::vector<Operand>& parts, int axis, const float* scale, const float* bias,
          Activation activation, const Tensor& out) {
  if (out.size() == 0) return;
  const int64_t rows = Count({out.dims().begin(), out.dims().begin() + axis});
  const int64_t row_size = out.size() / rows;
  Dims widths;
  for (const Operand& part : parts) widths.push_back(part.tensor.size() / rows);
  // A few rows at a time, so that the output is written nearly in order.
  const int64_t step = std::max<int64_t>(1, 4096 / row_size);
  ParallelRanges(rows, row_size, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; row += step) {
      int64_t column = 0;
      for (size_t i = 0; i < parts.size(); column += widths[i++]) {
        simd().affine({parts[i].data() + row * widths[i], widths[i],
                       out.data() + row * row_size + column, row_size, std::min(step, end - row),
                       widths[i], scale ? scale + column : nullptr, bias ? bias + column : nullptr,
                       activation});
      }
    }
  });
}

class ConcatOp : public Kernel {
 public:
  explicit ConcatOp(const Attributes& attributes) : fusion_(attributes, false) {}

  void Compute(const Call& call) const override {
    const int count = call.input_count() / 2 - 1 - fusion_.count();
    std::vector<Operand> parts;
    for (int i = 0; i < count; ++i) parts.push_back(Read(call, i));
    const int axis = AxisOf(call.Input(count), parts[0].rank());
    const Dims dims = JoinedShape(parts, axis);
    const auto args = fusion_.Read(call, true, count + 1, dims.back());
    const float *scale = args.scale.data(), *bias = args.bias.data();

    // The result is blocked if every input is. Blocks can be copied whole unless an input's
    // padding channels would land in the middle.
    const bool last_axis = axis + 1 == parts[0].rank();
    int block = parts[0].block;
    bool aligned = true;
    for (int i = 0; i < count; ++i) {
      if (parts[i].block == 0) block = 0;
      if (block && last_axis && i + 1 < count) aligned &= parts[i].dims[3] % block == 0;
    }
    const int working_block = aligned ? block : 0;
    for (Operand& part : parts) part = part.In(working_block);
    const Operand out = Operand::Allocate(dims, working_block);
    if (working_block == 0 && last_axis) {
      Join(parts, axis, scale, bias, fusion_.activation(), out.tensor);
    } else {
      constexpr int kStoredAxis[] = {0, 2, 3, 1};
      Join(parts, working_block ? kStoredAxis[axis] : axis, nullptr, nullptr, {}, out.tensor);
      if (!fusion_.empty()) Affine(out, scale, bias, fusion_.activation(), out);
    }
    Write(call, 0, out.In(block));
  }

 private:
  static int AxisOf(const Tensor& tensor, int rank) {
    MKL_REQUIRE(tensor.size() == 1 && tensor.dims().size() <= 1,
                "The concat axis must be a scalar, not " + Show(tensor.dims()));
    const int axis = *tensor.data<int32_t>();
    MKL_REQUIRE(axis >= -rank && axis < rank, "Concat axis " + std::to_string(axis) +
                                                  " is out of range for rank " +
                                                  std::to_string(rank));
    return axis < 0 ? axis + rank : axis;
  }

  static Dims JoinedShape(const std::vector<Operand>& parts, int axis) {
    Dims dims = parts[0].dims;
    dims[axis] = 0;
    for (const Operand& part : parts) {
      bool fits = part.dims.size() == dims.size();
      for (int i = 0; fits && i < part.rank(); ++i) fits = i == axis || part.dims[i] == dims[i];
      MKL_REQUIRE(fits, "Cannot concatenate " + Show(parts[0].dims) + " and " + Show(part.dims) +
                            " along axis " + std::to_string(axis));
      dims[axis] += part.dims[axis];
      Count(dims);  // throws before the sum can overflow
    }
    return dims;
  }

  const Fusion fusion_;
};

const OnLoad registration([] {
  Register<ConcatOp>(
      LayoutDependent(Fusion::Declare({"_MklBlockedConcat",
                                       {"values: N * T", "axis: int32", "args: num_args * T"},
                                       {"output: T"},
                                       {"N: int >= 1"}})));
});

}  // namespace
}  // namespace mkl
