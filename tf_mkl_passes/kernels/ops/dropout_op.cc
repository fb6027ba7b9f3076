// Dropout's mask: whether each of StatelessRandomUniformV2's numbers is at least the rate. The
// numbers are TensorFlow's, bit for bit, but are never stored.
#include "ops/dropout.h"

#include "ops/op.h"

namespace mkl {
namespace {

struct DropoutMaskOp : Kernel {
  explicit DropoutMaskOp(const Attributes&) {}

  void Compute(const Call& call) const override {
    const Tensor shape = call.Input(0), key = call.Input(1), counter = call.Input(2);
    const Tensor rate = call.Input(3);
    const Tensor mask =
        Tensor::Of(TF_BOOL, MaskShape(shape, key.dims(), counter.dims(), rate.dims()));
    const RandomMask random = {*key.data<uint64_t>(), counter.data<uint64_t>(),
                               RandomMask::LeastFor(*rate.data())};
    constexpr int64_t kRun = 1024;
    const auto draw = call.context().kernels<float>().draw_mask;
    call.context().ParallelRanges(DivUp(mask.size(), kRun), kRun, [&](int64_t begin, int64_t end) {
      draw(random, begin * kRun, std::min(end * kRun, mask.size()),
           mask.data<uint8_t>() + begin * kRun);
    });
    call.SetOutput(0, mask);
  }

  Route Explain(const Question&) const override { return Route::Own("Philox's random numbers"); }
};

const OnLoad registration([] {
  Register<DropoutMaskOp>({"_MklDropoutMask",
                           {"shape: Tshape", "key: uint64", "counter: uint64", "rate: T"},
                           {"mask: bool"},
                           {"Tshape: {int32, int64}"}});
});

}  // namespace
}  // namespace mkl
