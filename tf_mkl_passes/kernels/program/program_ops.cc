// The ops that hold programs: a straight one, and a loop.
#include <optional>
#include <utility>

#include "program/list_call.h"
#include "program/program.h"
#include "program/stored_steps.h"

namespace mkl {
namespace {

class ProgramOp : public Kernel {
 public:
  explicit ProgramOp(const Attributes& a) : program_(a, "", a.Types("Tin"), a.Types("Tout")) {}

  void Compute(const Call& call) const override {
    const std::vector<Tensor> results = program_.Run(call);
    for (size_t i = 0; i < results.size(); ++i) call.SetOutput(i, results[i]);
  }

  Route Explain(const Question&) const override { return Route::Own("each of its steps in turn"); }

 private:
  const Program program_;
};

// A run of a loop's body, whose results will replace the first `carried` of its inputs.
class BodyCall final : public ListCall {
 public:
  BodyCall(const Call& loop, std::vector<Tensor>& state, std::vector<Tensor>& no_outputs)
      : ListCall(loop.context(), state, no_outputs, &loop),
        state_(state),
        carried_(loop.output_count()) {}

  Tensor Take(int index) const override {
    return index < carried_ ? std::exchange(state_[index], {}) : Input(index);
  }

 private:
  std::vector<Tensor>& state_;
  const int carried_;
};

// Runs the body while the condition holds. Both programs take all of the op's inputs. The body's
// results replace the first of those, and their last values are the op's outputs.
class LoopOp : public Kernel {
 public:
  explicit LoopOp(const Attributes& a)
      : types_(a.Types("Tin")),
        condition_(a, "condition_", types_, {TF_BOOL}),
        body_(a, "body_", types_, a.Types("Tout"), a.Types("Tout").size()) {
    const Dims carried = a.Types("Tout");
    MKL_REQUIRE(carried.size() <= types_.size() &&
                    std::equal(carried.begin(), carried.end(), types_.begin()),
                "A loop's outputs must have the types of its first inputs");
  }

  void Compute(const Call& call) const override {
    std::vector<Tensor> state(types_.size()), no_outputs;
    for (size_t i = 0; i < state.size(); ++i) {
      if (types_[i] != TF_RESOURCE) state[i] = call.Take(i);
    }
    const ListCall iteration(call.context(), state, no_outputs, &call);
    std::optional<std::vector<Tensor>> invariants;
    while (Holds(condition_.Run(iteration)[0])) {
      if (!invariants) invariants = body_.Invariants(iteration);
      std::vector<Tensor> next = body_.Run(BodyCall(call, state, no_outputs), *invariants);
      std::move(next.begin(), next.end(), state.begin());
    }
    for (int i = 0; i < call.output_count(); ++i) call.SetOutput(i, state[i]);
  }

  Route Explain(const Question&) const override { return Route::Own("a loop over its steps"); }

 private:
  static bool Holds(const Tensor& condition) {
    MKL_REQUIRE(condition.dims().empty(), "A loop's condition must be a scalar");
    return *condition.data<uint8_t>();
  }

  const Dims types_;
  const Program condition_, body_;
};

const OnLoad registration([] {
  Register<ProgramOp>(WithSteps("", HolderOfSteps("_MklProgram")));
  // A program that reaches a variable must not be merged with another, folded or dropped.
  Register<ProgramOp>(WithSteps("", HolderOfSteps("_MklStatefulProgram", true)));
  Register<LoopOp>(WithSteps("body_", WithSteps("condition_", HolderOfSteps("_MklLoop"))));
});

}  // namespace
}  // namespace mkl
