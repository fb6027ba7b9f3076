// The argmax of a softmax over the last axis, without the softmax.
#include <algorithm>
#include <cmath>

#include "ops/op.h"

namespace mkl {
namespace {

struct MostLikelyOp : Kernel {
  explicit MostLikelyOp(const Attributes&) {}

  void Compute(const Call& call) const override {
    const Tensor logits = call.Input(0);
    const Dims& dims = logits.dims();
    MKL_REQUIRE(!dims.empty() && dims.back() > 0 && dims.back() <= INT32_MAX,
                "Reduction axis -1 is empty in shape " + Show(dims));
    const int64_t classes = dims.back();
    const Tensor out = Tensor::Of(TF_INT32, {dims.begin(), dims.end() - 1});
    call.context().ParallelRanges(out.size(), classes, [&](int64_t row, int64_t end) {
      for (; row < end; ++row) {
        out.data<int32_t>()[row] = IndexIn(call.context(), logits.data() + row * classes, classes);
      }
    });
    call.SetOutput(0, out);
  }

  static int64_t IndexIn(const Context& context, const float* logits, int64_t classes) {
    // Logits that are this close have equal probabilities, of which the first one wins.
    constexpr float kTie = 0x1p-25f;
    float top;
    context.kernels<float>().reduce_rows(Reduction::kMax, logits, 0, 1, classes, &top);
    if (!std::isfinite(top)) return 0;  // every probability is NaN
    return std::find_if(logits, logits + classes - 1, [=](float x) { return top - x <= kTie; }) -
           logits;
  }

  Route Explain(const Question&) const override { return Route::Own("the largest logit"); }
};

const OnLoad registration([] {
  Register<MostLikelyOp>({"_MklMostLikely", {"logits: T"}, {"index: int32"}, {}});
});

}  // namespace
}  // namespace mkl
