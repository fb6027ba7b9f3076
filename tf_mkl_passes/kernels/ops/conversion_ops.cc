// The two ops that stand where layouts meet.
#include "ops/binary.h"

namespace mkl {
namespace {

struct ToTfOp : Kernel {
  explicit ToTfOp(const Attributes&) {}
  void Compute(const Call& call) const override { call.SetOutput(0, Read(call, 0).In(0).tensor); }
  Route Explain(const Question&) const override {
    return Route::OneDnn("reorder, if the tensor is channel-blocked; otherwise nothing runs");
  }
};

struct InputConversionOp : Kernel {
  explicit InputConversionOp(const Attributes&) {}
  void Compute(const Call& call) const override {
    Operand x = ReadNarrow(call, 0), y = ReadNarrow(call, 1);
    // Two narrow tensors need no conversion, whatever their scales, unless one is broadcast.
    if (!x.format || !y.format || x.dims != y.dims) {
      x = x.As(call.context(), {}), y = y.As(call.context(), {});
      Reconcile(x, y);
    }
    Write(call, 0, x);
    Write(call, 1, y);
  }
  Route Explain(const Question&) const override {
    return Route::OneDnn("reorder, if the layouts do not go together; otherwise nothing runs");
  }
};

const OnLoad registration([] {
  const std::string format = "data_format: {'NHWC'} = 'NHWC'";
  Register<ToTfOp>({"_MklToTf", {"input: T", "mkl_input: uint8"}, {"output: T"}, {format}});
  Register<InputConversionOp>(LayoutDependent({"_MklInputConversion",
                                               {"input_0: T", "input_1: T"},
                                               {"output_0: T", "output_1: T"},
                                               {format}}));
});

}  // namespace
}  // namespace mkl
