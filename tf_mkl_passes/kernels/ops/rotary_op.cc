#include "ops/rotary.h"

namespace mkl {

Tensor Rotated(const Context& context, const Tensor& x, const Tensor& cosines, const Tensor& sines,
               bool interleaves) {
  const Dims& dims = x.dims();
  MKL_REQUIRE(
      dims.size() >= 2 && dims.back() % 2 == 0 && cosines.dims() == sines.dims() &&
          Broadcast(dims, cosines.dims()) == dims,
      "Cannot rotate " + Show(dims) + " by " + Show(cosines.dims()) + " and " + Show(sines.dims()));
  const Dims table = WithRank(cosines.dims(), dims.size());
  const int64_t rank = dims.size(), heads = dims[rank - 2], size = dims.back(), half = size / 2;
  MKL_REQUIRE(table[rank - 2] == 1 && table.back() == size, "The heads must share one rotation");
  const Tensor out = Tensor::Floats(dims);
  if (x.size() == 0) return out;
  const Kernels<float>& kernels = context.kernels<float>();
  context.ParallelRanges(x.size() / (heads * size), heads * size, [&](int64_t row, int64_t end) {
    float* const spare = interleaves ? context.Scratch<float>(size) : nullptr;
    for (; row < end; ++row) {
      int64_t offset = 0;
      for (int64_t axis = rank - 2, rest = row, stride = size; axis-- > 0; stride *= table[axis]) {
        offset += rest % dims[axis] % table[axis] * stride, rest /= dims[axis];
      }
      for (int64_t at = row * heads * size; at < (row + 1) * heads * size; at += size) {
        float* const to = out.data() + at;
        kernels.rotate(x.data() + at, cosines.data() + offset, sines.data() + offset, half,
                       spare ? spare : to);
        for (int64_t i = 0; spare && i < half; ++i)
          to[2 * i] = spare[i], to[2 * i + 1] = spare[half + i];
      }
    }
  });
  return out;
}

namespace {

struct RotaryOp : Kernel {
  explicit RotaryOp(const Attributes& a) : interleaves(a.Bool("interleaves")) {}
  void Compute(const Call& call) const override {
    call.SetOutput(
        0, Rotated(call.context(), call.Input(0), call.Input(1), call.Input(2), interleaves));
  }
  Route Explain(const Question&) const override { return Route::Own("rotary embedding"); }
  const bool interleaves;
};

const OnLoad registration([] {
  Register<RotaryOp>(
      {"_MklRotary", {"x: T", "cosines: T", "sines: T"}, {"y: T"}, {"interleaves: bool = false"}});
});

}  // namespace
}  // namespace mkl
