// The ops that a fusion can hold. Each refuses what TensorFlow's op refuses, and then builds its
// results as lazy tensors.
#pragma once

#include "compute/lazy_tensors.h"
#include "ops/stored_node.h"

namespace mkl {

// A value while a fusion is planned.
struct PlannedValue {
  std::optional<Lazy> lazy;  // for any tensor but one that was worked out from shapes
  Tensor known;              // for constants, sizes that are given, and what follows from shapes
};

// One step's view of the planning.
class FusionStep {
 public:
  FusionStep(LazyTensors& tensors, const StoredNode& node, std::vector<const PlannedValue*> inputs)
      : tensors(tensors), node(node), inputs_(std::move(inputs)) {}

  LazyTensors& tensors;
  const StoredNode& node;

  int input_count() const { return inputs_.size(); }
  const Lazy& Input(int index) const {
    MKL_REQUIRE(At(index).lazy, "A step expects a tensor where it is given a size");
    return *At(index).lazy;
  }
  std::vector<Lazy> FirstInputs(int count) const {
    std::vector<Lazy> first;
    for (int i = 0; i < count; ++i) first.push_back(Input(i));
    MKL_REQUIRE(count > 0, "A step has too few inputs");
    return first;
  }
  const Tensor& Integers(int index) const {
    const Tensor& known = At(index).known;
    MKL_REQUIRE(known && (known.type() == TF_INT32 || known.type() == TF_INT64),
                "A step expects a size where it is given a tensor");
    return known;
  }
  // An attribute that is false or 0 unless it is set.
  int64_t Option(const char* name) const { return node.Has(name) ? node.Int(name) : 0; }

 private:
  const PlannedValue& At(int index) const {
    MKL_REQUIRE(index >= 0 && index < input_count(), "A step has too few inputs");
    return *inputs_[index];
  }

  const std::vector<const PlannedValue*> inputs_;
};

using PlanStep = std::function<std::vector<Lazy>(const FusionStep&)>;

// The table of those ops, which fusion_views.cc and fusion_math.cc fill while the library loads.
std::map<std::string, PlanStep>& FusionSteps();

inline void RegisterFusionStep(const std::string& op, std::function<Lazy(const FusionStep&)> plan) {
  FusionSteps()[op] = [plan](const FusionStep& step) { return std::vector<Lazy>{plan(step)}; };
}

}  // namespace mkl
