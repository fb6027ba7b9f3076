// A program: a list of steps that runs as one op, which spares TensorFlow's cost for each op and
// for each tensor between them.
//
// Its stored form is a serialized GraphDef in order of execution. `_Arg` nodes are its inputs and
// `_Retval` nodes its results. Any other node is a `Const`, an op of this library, or one of the
// TensorFlow ops in program/*_steps.cc.
#pragma once

#include "ops/stored_node.h"
#include "program/plan_cache.h"

namespace mkl {

class Program {
 public:
  // Reads the steps whose attributes have this prefix. Throws BadInput if the program is damaged,
  // or does not take and give these types. In a loop, only the first `carried` inputs change.
  Program(const Attributes& attributes, const std::string& prefix, const Dims& input_types,
          const Dims& result_types, size_t carried = SIZE_MAX);

  // The call's inputs are the program's. Only variables are reached through the call itself.
  std::vector<Tensor> Run(const Call& call) const { return Run(call, constants_); }

  // For a loop: runs the steps that read nothing that changes. The result has the program's
  // constants and what those steps gave, and serves each iteration.
  std::vector<Tensor> Invariants(const Call& call) const;
  std::vector<Tensor> Run(const Call& call, const std::vector<Tensor>& invariants) const;

 private:
  // Values are numbered in the order in which the nodes give them.
  struct Step {
    std::string node;
    std::unique_ptr<Kernel> kernel;
    std::vector<int> inputs;
    Range outputs;
    std::vector<int> last_uses = {};  // the values that no later step reads
  };
  class StepCall;
  struct Frame;

  // Returns how many values the node gives.
  int64_t Add(StoredNode& node, std::vector<int> inputs);
  Dims TypesOf(const std::vector<int>& values) const;
  void HoistInvariantSteps(size_t carried);
  void FindLastUses();
  void RunSteps(Range steps, Frame& frame) const;
  void RunStep(const Context& context, const Step& step, Frame& frame) const;
  bool RunPair(size_t first, Frame& frame) const;

  Dims types_;                     // of each value
  std::vector<Tensor> constants_;  // for each value, if it is one
  size_t input_count_ = 0;
  std::vector<Step> steps_;
  int64_t hoisted_ = 0;  // this many of the first steps are invariant
  std::vector<int> results_;
  PlanCache plans_;
};

}  // namespace mkl
