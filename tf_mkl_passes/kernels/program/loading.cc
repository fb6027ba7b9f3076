// Reads a stored program, and checks all that running it relies on.
#include "program/program.h"
#include "program/stored_steps.h"

namespace mkl {

Program::Program(const Attributes& attributes, const std::string& prefix, const Dims& input_types,
                 const Dims& result_types, size_t carried) {
  auto add = [&](StoredNode& node, std::vector<int> inputs) {
    return Add(node, std::move(inputs));
  };
  ReadSteps(attributes, prefix, add, [&] {
    MKL_REQUIRE(
        TypesOf(FirstInputs(input_count_)) == input_types && TypesOf(results_) == result_types,
        "Its inputs or results do not fit its node");
  });
  constants_.resize(types_.size());
  if (carried != SIZE_MAX) HoistInvariantSteps(carried);
  FindLastUses();
}

int64_t Program::Add(StoredNode& node, std::vector<int> inputs) {
  const int64_t first = types_.size();
  if (node.op() == "_Arg") {
    MKL_REQUIRE(input_count_++ == types_.size(), "The inputs must come first");
    types_.push_back(node.Int("T"));
  } else if (node.op() == "_Retval") {
    MKL_REQUIRE(inputs.size() == 1 && types_[inputs[0]] != TF_RESOURCE,
                "A result must be one tensor");
    results_.push_back(inputs[0]);
  } else if (node.op() == "Const") {
    constants_.resize(first);
    types_.push_back(constants_.emplace_back(node.Constant()).type());
  } else if (node.op() != "NoOp") {  // the order of the steps already keeps the control edges
    std::unique_ptr<Kernel> kernel = node.MakeKernel();
    MKL_REQUIRE(TypesOf(inputs) == node.InputTypes(), "The inputs do not fit the op");
    for (int64_t type : node.OutputTypes()) types_.push_back(type);
    const Range outputs = {first, int64_t(types_.size())};
    steps_.push_back({Ascii(node.name()), std::move(kernel), std::move(inputs), outputs});
  }
  return types_.size() - first;
}

Dims Program::TypesOf(const std::vector<int>& values) const {
  Dims types;
  for (int value : values) types.push_back(types_[value]);
  return types;
}

// A step's results depend only on its inputs, unless it reaches a variable.
void Program::HoistInvariantSteps(size_t carried) {
  std::vector<bool> varies(types_.size());
  for (size_t i = 0; i < input_count_; ++i) varies[i] = i < carried || types_[i] == TF_RESOURCE;
  auto is_invariant = [&](const Step& step) {
    return std::none_of(step.inputs.begin(), step.inputs.end(), [&](int i) { return varies[i]; });
  };
  for (const Step& step : steps_) {
    std::fill_n(varies.begin() + step.outputs.begin, step.outputs.size(), !is_invariant(step));
  }
  hoisted_ = std::stable_partition(steps_.begin(), steps_.end(), is_invariant) - steps_.begin();
}

void Program::FindLastUses() {
  std::vector<bool> is_needed(types_.size());
  for (int value : results_) is_needed[value] = true;
  // What an invariant step gives must last through all iterations, if another kind of step reads
  // it.
  std::vector<bool> is_hoisted(types_.size());
  for (int64_t i = 0; i < hoisted_; ++i) {
    std::fill_n(is_hoisted.begin() + steps_[i].outputs.begin, steps_[i].outputs.size(), true);
  }
  for (auto step = steps_.rbegin(); step != steps_.rend(); ++step) {
    const bool repeats = steps_.rend() - step > hoisted_;
    std::vector<int> touched = step->inputs;
    for (int i = step->outputs.begin; i < step->outputs.end; ++i) touched.push_back(i);
    for (int value : touched) {
      const bool lasts = constants_[value] || (repeats && is_hoisted[value]);
      if (!is_needed[value] && !lasts) step->last_uses.push_back(value);
      is_needed[value] = true;
    }
  }
}

}  // namespace mkl
