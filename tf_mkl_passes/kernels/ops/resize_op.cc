// Resizing a plain NHWC tensor of floats or bytes into one of floats. The second input is the new
// height and width, or under "repeat" the factors for them.
#include "compute/resize.h"
#include "ops/op.h"

namespace mkl {
namespace {

class ResizeOp : public Kernel {
 public:
  explicit ResizeOp(const Attributes& attributes)
      : name_(attributes.String("method")),
        resampling_{name_ == "bilinear"  ? Resampling::kBilinear
                    : name_ == "nearest" ? Resampling::kNearest
                                         : Resampling::kRepeat,
                    attributes.Bool("align_corners"), attributes.Bool("half_pixel_centers")} {}

  void Compute(const Call& call) const override {
    const Tensor in = call.Input(0);
    const Dims from = in.dims(), size = Sizes(call.Input(1));
    MKL_REQUIRE(from.size() == 4 && size.size() == 2,
                "Cannot resize " + Show(from) + " to " + Show(size));
    Dims to = {from[0], size[0], size[1], from[3]};
    if (resampling_.method == Resampling::kRepeat) {
      for (int axis : {1, 2}) to[axis] = Count({from[axis], to[axis]});
    } else {
      MKL_REQUIRE(std::min({from[1], from[2], to[1], to[2]}) > 0,
                  "Heights and widths must be positive: " + Show(from) + " to " + Show(size));
    }
    // TensorFlow's bilinear kernel hands on an image of the right size, with any Inf in it.
    const bool is_float = in.type() == TF_FLOAT,
               is_nearest = resampling_.method == Resampling::kNearest;
    if (to == from && is_float && !is_nearest) return call.SetOutput(0, in);
    const Tensor out = Tensor::Floats(to);
    auto resize = [&](const auto* pixels) {
      Resize(call.context(), resampling_, pixels, from, to, out.data());
    };
    if (out.size()) is_float ? resize(in.data()) : resize(in.data<uint8_t>());
    call.SetOutput(0, out);
  }

  Route Explain(const Question&) const override { return Route::Own(name_ + " resizing"); }

 private:
  const std::string name_;
  const Resampling resampling_;
};

const OnLoad registration([] {
  for (const auto& [name, input] :
       {std::pair{"_MklResize", "images: T"}, {"_MklResizeBytes", "images: uint8"}}) {
    Register<ResizeOp>({name,
                        {input, "size: int32"},
                        {"output: T"},
                        {"method: {'bilinear', 'nearest', 'repeat'}", "align_corners: bool = false",
                         "half_pixel_centers: bool = false"}});
  }
});

}  // namespace
}  // namespace mkl
