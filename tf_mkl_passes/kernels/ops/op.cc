#include "ops/op.h"

#include <atomic>
#include <chrono>
#include <cstring>
#include <map>
#include <numeric>

#include "ops/clock.h"
#include "ops/machine.h"
#include "tensorflow/c/kernels_experimental.h"
#include "tensorflow/c/ops.h"

namespace mkl {
namespace {

struct Instance {
  std::unique_ptr<Kernel> kernel;
  std::string clock;
  std::atomic<int> threads{0};
};

template <typename Context, typename Body>
void Guard(Context* context, void (*fail)(Context*, TF_Status*), const Body& body) noexcept {
  auto report = [&](TF_Code code, const char* message) {
    const Status status;
    TF_SetStatus(status.get(), code, message);
    fail(context, status.get());
  };
  try {
    body();
  } catch (const BadInput& error) {
    report(TF_INVALID_ARGUMENT, error.what());
  } catch (const std::bad_alloc&) {
    report(TF_RESOURCE_EXHAUSTED, "Out of memory");
  } catch (const std::exception& error) {
    report(TF_INTERNAL, error.what());
  }
}

class TensorFlowCall final : public Call {
 public:
  TensorFlowCall(TF_OpKernelContext* call, const Context& context) : Call(context), call_(call) {}

  int input_count() const override { return TF_NumInputs(call_); }
  int output_count() const override { return TF_NumOutputs(call_); }

  Tensor Input(int index) const override {
    TF_Tensor* tensor = nullptr;
    TF_GetInput(call_, index, &tensor, status_.get());
    status_.Check();
    return Tensor(tensor);
  }

  bool InputIs(int index, const Tensor& tensor) const override {
    TF_Tensor* input = nullptr;
    TF_GetInput(call_, index, &input, status_.get());
    status_.Check();
    const std::unique_ptr<TF_Tensor, decltype(&TF_DeleteTensor)> owner(input, TF_DeleteTensor);
    const int64_t size = TF_TensorElementCount(input);
    return size == Count(tensor.dims()) && (size == 0 || TF_TensorData(input) == tensor.data());
  }

  void SetOutput(int index, const Tensor& tensor) const override {
    TF_SetOutput(call_, index, tensor.get(), status_.get());
    status_.Check();
  }

  // For rows, the lock puts the variable into the mode for sparse access. Getting the tensor would
  // deadlock if it had that left to do.
  void WithVariables(const std::vector<int>& indices, Access access,
                     const UseBuffers& body) const override {
    thread_local bool was_copied;
    thread_local const void* copied_from;
    const auto copy = [](TF_OpKernelContext*, TF_Tensor* from, TF_Tensor* to) {
      const size_t bytes = TF_TensorByteSize(from);
      if (bytes > 0) std::memcpy(TF_TensorData(to), TF_TensorData(from), bytes);
      was_copied = true, copied_from = bytes > 0 ? TF_TensorData(from) : nullptr;
      TF_DeleteTensor(from), TF_DeleteTensor(to);
    };
    TF_VariableInputLockHolder* lock = nullptr;
    const bool sparse = access == kRows;
    TF_MaybeLockVariableInputMutexesInOrder(call_, true, sparse, indices.data(), indices.size(),
                                            copy, &lock, status_.get());
    const std::unique_ptr<TF_VariableInputLockHolder, decltype(&TF_ReleaseVariableInputLockHolder)>
        owner(lock, TF_ReleaseVariableInputLockHolder);
    Buffers buffers;
    for (int index : indices) {
      TF_Tensor* tensor = nullptr;
      was_copied = false;
      if (lock) {
        TF_GetInputTensorFromVariable(call_, index, true, false, sparse, copy, &tensor,
                                      status_.get());
      }
      MKL_REQUIRE(tensor, "The variable has no value");  // the C API has set its own error
      buffers.emplace_back(tensor);
      // A variable that is listed twice has just moved out of the buffer that is held here.
      for (Tensor& earlier : buffers) {
        if (was_copied && copied_from && earlier.data<void>() == copied_from)
          earlier = buffers.back();
      }
      // TensorFlow always copies a variable that is in the mode for sparse access. There, scatters
      // write in place whoever holds the buffer.
      if (access == kRead && was_copied) buffers.back() = buffers.back().Copy();
    }
    body(buffers);
  }

 private:
  TF_OpKernelContext* call_;
  Status status_;
};

void Compute(void* opaque, TF_OpKernelContext* context) {
  Guard(context, TF_OpKernelContext_Failure, [&] {
    Instance& instance = *static_cast<Instance*>(opaque);
    if (instance.threads == 0) instance.threads = ThreadsFor(context);
    const KernelScope scope(instance.threads);
    using Clock = std::chrono::steady_clock;
    const bool timed = !instance.clock.empty();
    const Clock::time_point start = timed ? Clock::now() : Clock::time_point();
    instance.kernel->Compute(
        TensorFlowCall(context, {ThisMachine(Threads()), PooledAllocator(), ProcessTally()}));
    if (timed) AddTime(instance.clock, std::chrono::nanoseconds(Clock::now() - start).count());
  });
}

// Written only while the library loads.
std::map<std::string, RegisteredOp>& Entries() {
  static auto& entries = *new std::map<std::string, RegisteredOp>;
  return entries;
}

// "args: N * T" gives "mkl_args: N * uint8".
std::string MetadataFor(const std::string& argument) {
  return "mkl_" + argument.substr(0, argument.rfind(' ')) + " uint8";
}

}  // namespace

OpDefinition LayoutDependent(OpDefinition definition) {
  for (auto* arguments : {&definition.inputs, &definition.outputs}) {
    for (size_t i = 0, count = arguments->size(); i < count; ++i) {
      arguments->push_back(MetadataFor((*arguments)[i]));
    }
  }
  return definition;
}

std::vector<int> FirstInputs(int count) {
  std::vector<int> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  return indices;
}

const RegisteredOp& FindOp(const std::string& name) {
  const auto found = Entries().find(name);
  MKL_REQUIRE(found != Entries().end(), name + " is not an op of this version of the op library");
  return found->second;
}

void* detail::Construct(TF_OpKernelConstruction* context, MakeKernel make) {
  Instance* instance = nullptr;
  Guard(context, TF_OpKernelConstruction_Failure, [&] {
    const NodeAttributes node(context);
    std::unique_ptr<Kernel> kernel(make(Attributes(node)));
    const bool timed = TF_OpKernelConstruction_HasAttr(context, kClockAttribute, Status().get());
    instance = new Instance{std::move(kernel), timed ? node.String(kClockAttribute) : ""};
  });
  return instance;
}

void detail::Register(OpDefinition definition, MakeKernel make, Create create) {
  Entries()[definition.name] = {definition, make, create};
}

std::vector<std::string> OpNames() {
  std::vector<std::string> names;
  for (const auto& [name, entry] : Entries()) {
    if (entry.create) names.push_back(name);
  }
  return names;
}

void HandOver(const std::string& name) {
  const auto& [definition, make, create] = Entries().at(name);
  const Status status;
  auto check = [&] {
    MKL_REQUIRE(status.ok(), name + " was not registered: " + TF_Message(status.get()));
  };
  TF_OpDefinitionBuilder* op = TF_NewOpDefinitionBuilder(name.c_str());
  for (const auto& spec : definition.inputs) TF_OpDefinitionBuilderAddInput(op, spec.c_str());
  for (const auto& spec : definition.outputs) TF_OpDefinitionBuilderAddOutput(op, spec.c_str());
  if (definition.is_stateful) TF_OpDefinitionBuilderSetIsStateful(op, true);
  for (const auto& spec : definition.attributes) TF_OpDefinitionBuilderAddAttr(op, spec.c_str());
  // The passes record static shapes in `_output_shapes`.
  TF_OpDefinitionBuilderSetShapeInferenceFunction(op, TF_ShapeInferenceContextSetUnknownShape);
  TF_RegisterOpDefinition(op, status.get());
  check();

  TF_KernelBuilder* kernel =
      TF_NewKernelBuilder(name.c_str(), "CPU", create, Compute,
                          [](void* opaque) { delete static_cast<Instance*>(opaque); });
  TF_KernelBuilder_TypeConstraint(kernel, "T", TF_FLOAT, status.get());
  check();
  TF_RegisterKernelBuilder(name.c_str(), kernel, status.get());
  check();
}

}  // namespace mkl
