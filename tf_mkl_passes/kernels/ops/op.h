// Defining ops and kernels. No exception crosses from here into TensorFlow.
#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "compute/context.h"
#include "ops/attributes.h"
#include "ops/route.h"
#include "ops/tensor.h"
#include "tensorflow/c/kernels.h"

namespace mkl {

// One run of a kernel, by TensorFlow or as a step of a program.
class Call {
 public:
  explicit Call(const Context& context) : context_(context) {}
  const Context& context() const { return context_; }
  virtual int input_count() const = 0;
  virtual int output_count() const = 0;
  virtual Tensor Input(int index) const = 0;
  // The input, for a kernel that only reads it during the call. It may be a Borrow().
  virtual Tensor Peek(int index) const { return Input(index); }
  // The input, for a kernel that will not ask for it again. If no later step needs it either, the
  // call gives up its own reference.
  virtual Tensor Take(int index) const { return Input(index); }
  // Whether the input is that tensor, by address and size. Cheaper than reading it.
  virtual bool InputIs(int index, const Tensor& tensor) const = 0;
  virtual void SetOutput(int index, const Tensor& tensor) const = 0;
  // These inputs are variables' handles. Calls body(buffers) under their exclusive locks, which
  // keep out TensorFlow's scatters too; those take only a shared lock.
  enum Access {
    kRows,   // the buffer that scatters write into, to which no reference may outlive the call
    kWrite,  // the same, but one that no reader holds
    kRead,   // a value that no later write changes, and that may be kept
  };
  using Buffers = std::vector<Tensor>;
  using UseBuffers = std::function<void(const Buffers&)>;
  virtual void WithVariables(const std::vector<int>&, Access, const UseBuffers&) const = 0;

 protected:
  ~Call() = default;

 private:
  const Context& context_;
};

// Compute may run on several threads at once.
class Kernel {
 public:
  virtual ~Kernel() = default;
  virtual void Compute(const Call& call) const = 0;
  // Whether this call would gain little from a second thread.
  virtual bool IsSerial(const Call&) const { return false; }
  // What Compute would run. It may throw BadInput if the shapes do not fit.
  virtual Route Explain(const Question& question) const = 0;
};

// Stored graphs name these, so a definition may only ever gain attributes that have defaults.
struct OpDefinition {
  std::string name;
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  std::vector<std::string> attributes;
  bool is_stateful = false;  // an op that takes a `resource` is so anyway
};

// The numbers of the first `count` inputs.
std::vector<int> FirstInputs(int count);

// Adds the uint8 metadata tensor that follows for each data input and output.
OpDefinition LayoutDependent(OpDefinition definition);

using MakeKernel = Kernel* (*)(const Attributes&);

template <typename K>
Kernel* New(const Attributes& attributes) {
  return new K(attributes);
}

namespace detail {
using Create = void* (*)(TF_OpKernelConstruction*);
void* Construct(TF_OpKernelConstruction* context, MakeKernel make);
void Register(OpDefinition definition, MakeKernel make, Create create);
}  // namespace detail

// Registers a float32 CPU op whose kernel comes from a function of its attributes.
template <MakeKernel kMake>
void Register(OpDefinition definition) {
  definition.attributes.insert(definition.attributes.begin(), "T: {float}");
  detail::Register(std::move(definition), kMake, [](TF_OpKernelConstruction* context) {
    return detail::Construct(context, kMake);
  });
}

// The same, for a kernel class that is constructed from `Attributes`.
template <typename K>
void Register(OpDefinition definition) {
  Register<New<K>>(std::move(definition));
}

// Lets programs run one of TensorFlow's own ops, for the types and attributes in the definition.
template <typename K>
void RegisterStep(OpDefinition definition) {
  detail::Register(std::move(definition), New<K>, nullptr);
}

struct RegisteredOp {
  OpDefinition definition;
  MakeKernel make;
  detail::Create create;  // null for an op that is only a step of programs
};

// Throws BadInput if there is no such op.
const RegisteredOp& FindOp(const std::string& name);

// ops/loading.cc gives the registered ops to TensorFlow, once it knows that they can run.
std::vector<std::string> OpNames();
void HandOver(const std::string& name);

// Runs a file's registrations when the library loads. TensorFlow cannot be called that early.
struct OnLoad {
  explicit OnLoad(void (*registrations)()) { registrations(); }
};

}  // namespace mkl
