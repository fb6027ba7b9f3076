// A fusion: TensorFlow ops that run together, tile by tile, without storing what lies between them.
//
// It holds its ops as a program does. The first call with a set of shapes goes through them to
// check the shapes and to plan the loops, and later calls find that plan. The last `num_sizes`
// inputs are shapes, axes and bounds, so a plan is also only for their values. The first result is
// a float tensor. Any others are the shapes of inner tensors, for readers outside.
#include <mutex>

#include "program/fusion_steps.h"
#include "program/list_call.h"
#include "program/stored_steps.h"

namespace mkl {

std::map<std::string, PlanStep>& FusionSteps() {
  static auto& steps = *new std::map<std::string, PlanStep>;
  return steps;
}

namespace {

BufferType BufferTypeOf(int64_t type) {
  static const auto& types = *new std::map<int64_t, BufferType>{
      {TF_FLOAT, BufferType::kFloat},  {TF_INT32, BufferType::kInt32},
      {TF_INT64, BufferType::kInt64},  {TF_INT8, BufferType::kInt8},
      {TF_UINT8, BufferType::kUint8},  {TF_BOOL, BufferType::kUint8},
      {TF_UINT64, BufferType::kUint64}};
  MKL_REQUIRE(types.count(type), "A fusion cannot take a tensor of this type");
  return types.at(type);
}

class FusionOp : public Kernel {
 public:
  explicit FusionOp(const Attributes& a) : types_(a.Types("Tin")), sizes_(a.Int("num_sizes")) {
    auto add = [&](StoredNode& node, std::vector<int> inputs) { return Add(node, inputs); };
    ReadSteps(a, "", add, [&] {
      MKL_REQUIRE(inputs_ == types_.size() && sizes_ <= inputs_ && !results_.empty() &&
                      results_.size() == a.Types("Tout").size(),
                  "Its inputs or results do not fit its node");
    });
    result_types_ = a.Types("Tout");
  }

  void Compute(const Call& call) const override {
    std::vector<Tensor> tensors;
    tensors.reserve(inputs_ + constants_.size());
    Dims key = {call.context().machine.threads};
    for (size_t i = 0; i < inputs_; ++i) {
      const Tensor& input = tensors.emplace_back(call.Input(i));
      key.push_back(input.dims().size());
      key.insert(key.end(), input.dims().begin(), input.dims().end());
      for (int64_t j = 0; IsSize(i) && j < input.size(); ++j) {
        key.push_back(input.type() == TF_INT32 ? input.data<int32_t>()[j]
                                               : input.data<int64_t>()[j]);
      }
    }
    tensors.insert(tensors.end(), constants_.begin(), constants_.end());
    const std::shared_ptr<const Plan> plan = PlanFor(call.context(), key, tensors);

    const bool is_view = plan->result >= 0 && size_t(plan->result) < tensors.size();
    const Tensor out = is_view ? tensors[plan->result].As(plan->dims) : Tensor::Floats(plan->dims);
    std::vector<void*> buffers(plan->loops.types.size());
    for (size_t i = 0; i < tensors.size(); ++i) buffers[i] = tensors[i].data<void>();
    if (plan->result >= 0) buffers[plan->result] = out.data();
    plan->loops.Run(call.context(), std::move(buffers));
    call.SetOutput(0, out);
    for (size_t i = 0; i < plan->shapes.size(); ++i) call.SetOutput(i + 1, plan->shapes[i].Copy());
  }

  Route Explain(const Question&) const override { return Route::Own("fused ops, tile by tile"); }

 private:
  struct Step {
    StoredNode node;
    std::vector<int> inputs;
    int64_t outputs = 1;
    const PlanStep* plan = nullptr;
    std::unique_ptr<Kernel> kernel = nullptr;  // for a reshape, or for arithmetic on shapes
    Dims input_types = {};                     // that the kernel takes
  };
  struct Plan {
    FusionPlan loops;
    int result = -1;  // its buffer, unless it is empty
    Dims dims;
    std::vector<Tensor> shapes;
  };

  bool IsSize(size_t input) const { return input + sizes_ >= inputs_; }

  static bool OnlyReadsShape(const std::string& op) {
    return op == "Shape" || op == "Reshape" || op == "ExpandDims" || op == "Squeeze" ||
           op == "Identity";
  }

  int64_t Add(StoredNode& node, const std::vector<int>& inputs) {
    const std::string op = node.op();
    if (op == "_Arg") {
      MKL_REQUIRE(constants_.empty() && steps_.empty() && inputs_ < types_.size(),
                  "The inputs must come first");
      const int64_t type = types_[inputs_++];
      BufferTypeOf(type);
      MKL_REQUIRE(inputs_ + sizes_ <= types_.size() || type == TF_INT32 || type == TF_INT64,
                  "A size must be an integer");
      return 1;
    }
    if (op == "Const") {
      MKL_REQUIRE(steps_.empty(), "The constants must come before the steps");
      constants_.push_back(node.Constant());
      return 1;
    }
    if (op == "_Retval") {
      MKL_REQUIRE(inputs.size() == 1, "A result must be one tensor");
      results_.push_back(inputs[0]);
      return 0;
    }
    Step& step = steps_.emplace_back(Step{node, inputs});
    if (OnlyReadsShape(op) || node.Has("_computes_size")) {
      step.kernel = node.MakeKernel();
      step.input_types = node.InputTypes();
      MKL_REQUIRE(!FindOp(op).create && step.input_types.size() == inputs.size() &&
                      !inputs.empty() && node.OutputTypes().size() == 1,
                  "The inputs do not fit the op");
      return 1;
    }
    MKL_REQUIRE(FusionSteps().count(op), op + " is not an op that a fusion can hold");
    step.plan = &FusionSteps().at(op);
    for (const char* name : {"num_split", "num"}) {
      if (node.Has(name)) step.outputs = node.Int(name);
    }
    MKL_REQUIRE(step.outputs > 0 && step.outputs <= 1024, "A count of results is out of range");
    return step.outputs;
  }

  std::shared_ptr<const Plan> PlanFor(const Context& context, const Dims& key,
                                      const std::vector<Tensor>& tensors) const {
    constexpr size_t kMostPlans = 256;
    std::unique_lock<std::mutex> lock(mutex_);
    if (const auto found = plans_.find(key); found != plans_.end()) return found->second;
    lock.unlock();
    const auto plan = std::make_shared<const Plan>(MakePlan(context, tensors));
    lock.lock();
    if (plans_.size() >= kMostPlans) plans_.clear();
    return plans_[key] = plan;
  }

  Plan MakePlan(const Context& context, const std::vector<Tensor>& given) const {
    const Arena::Scope unplanned(nullptr);  // the plan outlives this run of the program
    LazyTensors tensors(context.machine);
    std::vector<PlannedValue> values;
    for (size_t i = 0; i < given.size(); ++i) {
      const Tensor& tensor = given[i];
      Lazy lazy = tensors.Input(BufferTypeOf(tensor.type()), tensor.dims());
      if (tensor.type() == TF_BOOL) lazy = tensors.Floats(lazy);
      if (i >= inputs_ && tensor.type() == TF_FLOAT && tensor.size() == 1) {
        lazy = tensors.Number(*tensor.data(), tensor.dims());
      }
      values.push_back({lazy, IsSize(i) ? tensor : Tensor()});
    }
    for (const Step& step : steps_) {
      try {
        const std::vector<PlannedValue> results = PlanStepOf(context, tensors, step, values);
        MKL_REQUIRE(int64_t(results.size()) == step.outputs, "The results do not fit the op");
        values.insert(values.end(), results.begin(), results.end());
      } catch (const BadInput& error) {
        throw BadInput(Ascii(error.what() + (", in node " + step.node.name())));
      }
    }
    const std::optional<Lazy>& result = values[results_[0]].lazy;
    MKL_REQUIRE(result && result->dims.size() <= kMostAxes && result_types_[0] == TF_FLOAT,
                "A fusion's first result must be a float tensor");
    Plan plan;
    plan.dims = result->dims;
    if (result->expression) plan.result = tensors.Finish(*result);
    plan.loops = std::move(tensors.plan());
    for (size_t i = 1; i < results_.size(); ++i) {
      const Tensor& shape = plan.shapes.emplace_back(values[results_[i]].known);
      MKL_REQUIRE(shape && shape.type() == result_types_[i], "A fusion's later results are shapes");
    }
    return plan;
  }

  static std::vector<PlannedValue> PlanStepOf(const Context& context, LazyTensors& tensors,
                                              const Step& step,
                                              const std::vector<PlannedValue>& values) {
    std::vector<const PlannedValue*> inputs;
    for (int input : step.inputs) inputs.push_back(&values[input]);
    const FusionStep view(tensors, step.node, inputs);
    if (step.plan) {
      std::vector<PlannedValue> results;
      for (const Lazy& result : (*step.plan)(view)) results.push_back({result, {}});
      return results;
    }
    // A program's own step works out the result, from an outline if it needs only the shape.
    const bool takes_outline = !step.node.Has("_computes_size");
    std::vector<Tensor> operands, results(1);
    for (size_t i = 0; i < inputs.size(); ++i) {
      const bool is_outline = i == 0 && takes_outline;
      operands.push_back(is_outline ? Tensor::Outline(view.Input(0).dims) : view.Integers(i));
      MKL_REQUIRE(is_outline || operands[i].type() == step.input_types[i],
                  "The inputs do not fit the op");
    }
    step.kernel->Compute(ListCall(context, operands, results));
    if (!takes_outline || step.node.op() == "Shape") return {{{}, results[0]}};
    return {{Reshaped(view.Input(0), results[0].dims()), {}}};
  }

  const Dims types_;
  const size_t sizes_;
  size_t inputs_ = 0;
  std::vector<Tensor> constants_;
  std::vector<Step> steps_;
  std::vector<int> results_;
  Dims result_types_;
  mutable std::mutex mutex_;
  mutable std::map<Dims, std::shared_ptr<const Plan>> plans_;
};

// The second name is for reports: it says that the fusion holds two products around a softmax.
const OnLoad registration([] {
  for (const char* name : {"_MklFusion", "_MklFusedAttention"}) {
    OpDefinition definition = WithSteps("", HolderOfSteps(name));
    definition.attributes.push_back("num_sizes: int >= 0");
    Register<FusionOp>(definition);
  }
});

}  // namespace
}  // namespace mkl
