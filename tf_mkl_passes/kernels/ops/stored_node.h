// A serialized NodeDef, checked against its op's definition as TensorFlow would check it.
#pragma once

#include <string_view>

#include "ops/op.h"

namespace mkl {

// Each method throws BadInput if the node is malformed or does not fit its op.
class StoredNode final : public ListAttributes {
 public:
  explicit StoredNode(std::string_view node_def);

  const std::string& name() const { return name_; }
  const std::string& op() const { return op_; }
  // Its data inputs, each as "node" or "node:output".
  const std::vector<std::string>& inputs() const { return inputs_; }

  // Fills in the defaults of the op's definition, checks the attributes, and makes the kernel.
  std::unique_ptr<Kernel> MakeKernel();
  // These two are for a node whose kernel has been made.
  Dims InputTypes() const { return TypesOf(FindOp(op_).definition.inputs); }
  Dims OutputTypes() const { return TypesOf(FindOp(op_).definition.outputs); }

  bool Has(const std::string& attribute) const { return attributes_.count(attribute); }

  // The value of a Const node.
  Tensor Constant() const;

  std::vector<std::string> Strings(const std::string& name) const override {
    return At(name).strings;
  }
  Dims Ints(const std::string& name) const override { return At(name).ints; }
  std::vector<float> Floats(const std::string& name) const override { return At(name).floats; }

 private:
  struct Attribute {
    Dims ints;  // also booleans and types
    std::vector<float> floats;
    std::vector<std::string> strings;
    std::string tensor;
  };

  static void ReadValue(std::string_view message, bool is_list, Attribute& attribute);
  static Attribute ParseLiterals(std::string_view text);
  const Attribute& At(const std::string& name) const;
  std::string ApplyDeclaration(std::string_view declaration);
  Dims TypesOf(const std::vector<std::string>& arguments) const;

  std::string name_, op_;
  std::vector<std::string> inputs_;
  std::map<std::string, Attribute, std::less<>> attributes_;
};

}  // namespace mkl
