// Dropout's mask: whether each of StatelessRandomUniformV2's numbers is at least the rate. The
// numbers are TensorFlow's, bit for bit, but are never stored.
#include <cmath>

#include "ops/op.h"

namespace mkl {
namespace {

struct DropoutMaskOp : Kernel {
  explicit DropoutMaskOp(const Attributes&) {}

  void Compute(const Call& call) const override {
    const Tensor shape = call.Input(0), key = call.Input(1), counter = call.Input(2);
    const Tensor rate = call.Input(3);
    MKL_REQUIRE(key.dims() == Dims{1}, "key must have shape [1], not " + Show(key.dims()));
    MKL_REQUIRE(counter.dims().size() == 1 && counter.size() >= 2,
                "counter must be a vector with length at least 2, not " + Show(counter.dims()));
    MKL_REQUIRE(rate.dims().empty(), "The rate must be a scalar, not " + Show(rate.dims()));
    MKL_REQUIRE(size_t(shape.size()) <= kMostAxes, "A shape has too many axes");
    const Tensor mask = Tensor::Of(TF_BOOL, Sizes(shape));
    const RandomMask random = {*key.data<uint64_t>(), counter.data<uint64_t>(),
                               LeastKept(*rate.data()), mask.data<uint8_t>()};
    constexpr int64_t kRun = 1024;
    const auto draw = call.context().kernels<float>().draw_mask;
    call.context().ParallelRanges(DivUp(mask.size(), kRun), kRun, [&](int64_t begin, int64_t end) {
      draw(random, begin * kRun, std::min(end * kRun, mask.size()));
    });
    call.SetOutput(0, mask);
  }

  Route Explain(const Question&) const override { return Route::Own("Philox's random numbers"); }

  // No number is at least NaN.
  static uint64_t LeastKept(double rate) {
    return rate < 1 ? std::ceil(std::max(rate, 0.0) * RandomMask::kRange) : RandomMask::kRange;
  }
};

const OnLoad registration([] {
  Register<DropoutMaskOp>({"_MklDropoutMask",
                           {"shape: Tshape", "key: uint64", "counter: uint64", "rate: T"},
                           {"mask: bool"},
                           {"Tshape: {int32, int64}"}});
});

}  // namespace
}  // namespace mkl
