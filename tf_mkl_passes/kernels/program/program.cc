#include "program/program.h"

#include <exception>
#include <utility>

namespace mkl {

// The state of one run.
struct Program::Frame {
  const Call& call;
  const std::vector<Tensor>& constants;
  std::vector<Tensor> values;

  const Tensor& operator[](int value) const {
    const Tensor& tensor = constants[value] ? constants[value] : values[value];
    MKL_REQUIRE(tensor, "A step expects a tensor where it is given a variable");
    return tensor;
  }
};

class Program::StepCall final : public Call {
 public:
  StepCall(const Context& context, const Program& program, const Step& step, Frame& frame)
      : Call(context), program_(program), step_(step), frame_(frame) {}

  int input_count() const override { return step_.inputs.size(); }
  int output_count() const override { return step_.outputs.size(); }

  Tensor Input(int index) const override { return frame_[Value(index)]; }
  Tensor Peek(int index) const override { return frame_[Value(index)].Borrow(); }

  Tensor Take(int index) const override {
    const int value = Value(index);
    auto count = [=](const std::vector<int>& all) {
      return std::count(all.begin(), all.end(), value);
    };
    const bool is_last = count(step_.last_uses) && count(step_.inputs) == 1 && frame_[value];
    return is_last ? std::exchange(frame_.values[value], {}) : Input(index);
  }

  bool InputIs(int index, const Tensor& tensor) const override {
    const Tensor& input = frame_[Value(index)];
    return input.size() == tensor.size() && input.data() == tensor.data();
  }

  void SetOutput(int index, const Tensor& tensor) const override {
    const int64_t value = step_.outputs.begin + index;
    MKL_REQUIRE(value < step_.outputs.end && tensor && tensor.type() == program_.types_[value],
                "A step gives a result that its op does not declare");
    frame_.values[value] = tensor;
  }

  // No step gives a handle, so each is an input of the program, and its value has that number.
  void WithVariables(const std::vector<int>& indices, Access access,
                     const UseBuffers& body) const override {
    std::vector<int> handles;
    for (int index : indices) {
      const size_t value = handles.emplace_back(Value(index));
      MKL_REQUIRE(value < program_.input_count_ && program_.types_[value] == TF_RESOURCE,
                  "A step expects a variable where it is given a tensor");
    }
    frame_.call.WithVariables(handles, access, body);
  }

 private:
  int Value(int index) const {
    MKL_REQUIRE(size_t(index) < step_.inputs.size(), "A step has too few inputs");
    return step_.inputs[index];
  }

  const Program& program_;
  const Step& step_;
  Frame& frame_;
};

std::vector<Tensor> Program::Invariants(const Call& call) const {
  Frame frame = {call, constants_, std::vector<Tensor>(types_.size())};
  for (size_t i = 0; i < input_count_; ++i) {
    if (types_[i] != TF_RESOURCE) frame.values[i] = call.Input(i);
  }
  const Arena::Scope unplanned(nullptr);
  RunSteps({0, hoisted_}, frame);
  for (size_t i = 0; i < types_.size(); ++i) {
    if (i < input_count_ || constants_[i]) frame.values[i] = constants_[i];
  }
  return frame.values;
}

std::vector<Tensor> Program::Run(const Call& call, const std::vector<Tensor>& invariants) const {
  Frame frame = {call, invariants, std::vector<Tensor>(types_.size())};
  uint64_t shapes = 1;
  for (size_t i = 0; i < input_count_; ++i) {
    if (types_[i] != TF_RESOURCE) frame.values[i] = call.Take(i);
    for (int64_t size : frame.values[i].dims()) shapes = (shapes + size) * 0x9E3779B97F4A7C15;
  }
  const std::shared_ptr<Arena> arena = plans_.Start(shapes);
  {
    const Arena::Scope scope(arena.get());
    RunSteps({hoisted_, int64_t(steps_.size())}, frame);
  }
  std::vector<Tensor> results;
  results.reserve(results_.size());
  for (int value : results_) results.push_back(frame[value]);
  if (arena) plans_.Finish(shapes, *arena);
  return results;
}

void Program::RunSteps(Range steps, Frame& frame) const {
  for (int64_t i = steps.begin; i < steps.end;) {
    const bool is_pair = i + 1 < steps.end && RunPair(i, frame);
    if (!is_pair) RunStep(frame.call.context(), steps_[i], frame);
    for (const int64_t end = i + 1 + is_pair; i < end; ++i) {
      for (int value : steps_[i].last_uses) frame.values[value] = {};
    }
  }
}

void Program::RunStep(const Context& context, const Step& step, Frame& frame) const {
  try {
    step.kernel->Compute(StepCall(context, *this, step, frame));
  } catch (const BadInput& error) {
    throw BadInput(error.what() + (", in node " + step.node));
  }
}

// Runs this step and the next side by side, if they are independent and each is for one thread.
bool Program::RunPair(size_t first, Frame& frame) const {
  const Context& context = frame.call.context();
  const Step* const pair = &steps_[first];
  auto is_ready = [&](int value) {
    return value < pair->outputs.begin || value >= pair->outputs.end;
  };
  auto is_serial = [&](const Step& step) {
    return step.kernel->IsSerial(StepCall(context, *this, step, frame));
  };
  if (!is_serial(pair[0]) || !std::all_of(pair[1].inputs.begin(), pair[1].inputs.end(), is_ready) ||
      !is_serial(pair[1])) {
    return false;
  }
  // Either thread may take either step, so their requests for buffers have no fixed order.
  const Arena::Scope unplanned(nullptr);
  Context alone = context;
  alone.machine.threads = 1;
  std::exception_ptr errors[2];
  context.ParallelFor(2, [&](int64_t i) {
    try {
      RunStep(alone, pair[i], frame);
    } catch (...) {
      errors[i] = std::current_exception();
    }
  });
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
  return true;
}

}  // namespace mkl
