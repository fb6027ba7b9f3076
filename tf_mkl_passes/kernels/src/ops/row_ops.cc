// Softmax and layer normalisation along the last axis of a plain tensor.
#include "ops/elementwise.h"
#include "runtime/team.h"

namespace mkl {
namespace {

// Calls row(in, out, size) for each row, and makes the result output 0.
template <typename Row>
void MapRows(const Call& call, const Tensor& in, const Row& row) {
  MKL_REQUIRE(!in.dims().empty(), "The input must have at least one dimension");
  const Tensor out = Tensor::Floats(in.dims());
  const int64_t size = in.dims().back();
  ParallelRanges(size ? in.size() / size : 0, 2 * size, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) row(in.data() + i * size, out.data() + i * size, size);
  });
  call.SetOutput(0, out);
}

struct SoftmaxOp : Kernel {
  explicit SoftmaxOp(const Attributes&) {}
  void Compute(const Call& call) const override {
    MapRows(call, call.Input(0),
            [](const float* in, float* out, int64_t size) { simd().softmax(in, 1.f, out, size); });
  }
};

class LayerNormOp : public Kernel {
 public:
  explicit LayerNormOp(const Attributes& attributes)
      : fusion_(attributes, false), epsilon_(attributes.Float("epsilon")) {}

  void Compute(const Call& call) const override {
    const Tensor input = call.Input(0);
    const auto args = fusion_.Read(call, false, 1, Channels(input.dims()));
    MapRows(call, input, [&](const float* in, float* out, int64_t size) {
      simd().layer_norm(in, args.scale.data(), args.bias.data(), epsilon_, out, size);
      if (fusion_.activation().kind == Activation::kNone) return;
      simd().affine({out, 0, out, 0, 1, size, nullptr, nullptr, fusion_.activation()});
    });
  }

 private:
  const Fusion fusion_;
  const float epsilon_;
};

const OnLoad registration([] {
  Register<SoftmaxOp>({"_MklRowSoftmax", {"logits: T"}, {"softmax: T"}, {}});
  Register<LayerNormOp>(Fusion::Declare(
      {"_MklRowLayerNorm", {"input: T", "args: num_args * T"}, {"output: T"}, {"epsilon: float"}}));
});

}  // namespace
}  // namespace mkl
