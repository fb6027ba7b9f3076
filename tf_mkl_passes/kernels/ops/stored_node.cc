#include "ops/stored_node.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <set>

#include "runtime/protobuf.h"

namespace mkl {
namespace {

// A node has fewer inputs or outputs than this, so a damaged count cannot exhaust the memory.
constexpr int64_t kMostArguments = 1 << 20;

// Returns 0 for any other word.
int64_t TypeNamed(std::string_view word) {
  static const auto& types = *new std::map<std::string_view, TF_DataType>{
      {"float", TF_FLOAT},    {"DT_FLOAT", TF_FLOAT}, {"int32", TF_INT32},
      {"DT_INT32", TF_INT32}, {"int64", TF_INT64},    {"int8", TF_INT8},
      {"uint8", TF_UINT8},    {"bool", TF_BOOL},      {"resource", TF_RESOURCE},
      {"uint64", TF_UINT64}};
  const auto found = types.find(word);
  return found == types.end() ? 0 : found->second;
}

// Removes the separator and what follows it from the text, and returns what followed.
std::optional<std::string_view> SplitOff(std::string_view& text, std::string_view separator) {
  const size_t at = text.find(separator);
  if (at == text.npos) return {};
  const std::string_view rest = text.substr(at + separator.size());
  text = text.substr(0, at);
  return rest;
}

template <typename T, typename List>
bool IsIn(const T& item, const List& allowed) {
  return std::count(allowed.begin(), allowed.end(), item);
}

}  // namespace

StoredNode::StoredNode(std::string_view node_def) {
  enum { kName = 1, kOp, kInput, kAttr = 5 };
  enum { kKey = 1, kValue };
  for (FieldReader field(node_def); field.Next();) {
    const std::string_view bytes = field.bytes();
    if (field.number() == kName) name_ = bytes;
    if (field.number() == kOp) op_ = bytes;
    if (field.number() == kInput && bytes.substr(0, 1) != "^") inputs_.emplace_back(bytes);
    if (field.number() != kAttr) continue;
    std::string key;
    Attribute value;
    for (FieldReader entry(bytes); entry.Next();) {
      if (entry.number() == kKey) key = entry.bytes();
      if (entry.number() == kValue) ReadValue(entry.bytes(), false, value);
    }
    attributes_[key] = std::move(value);
  }
}

// An AttrValue and its ListValue number their fields alike.
void StoredNode::ReadValue(std::string_view message, bool is_list, Attribute& attribute) {
  enum { kList = 1, kString, kInt, kFloat, kBool, kType, kTensor = 8 };
  for (FieldReader field(message); field.Next();) {
    const uint64_t number = field.number();
    std::string_view bytes = field.bytes();
    if (number == kList && !is_list) ReadValue(bytes, true, attribute);
    if (number == kString) attribute.strings.emplace_back(bytes);
    if (number == kTensor) attribute.tensor = bytes;
    if (number == kInt || number == kBool || number == kType) {
      if (field.is_varint()) attribute.ints.push_back(field.integer());
      while (!bytes.empty()) attribute.ints.push_back(TakeVarint(bytes));
    }
    for (; number == kFloat && bytes.size() >= sizeof(float); bytes.remove_prefix(sizeof(float))) {
      std::memcpy(&attribute.floats.emplace_back(), bytes.data(), sizeof(float));
    }
  }
}

// Reads a default or a set of choices from a definition, such as `[1, 1]` or `{'SAME', 'VALID'}`.
StoredNode::Attribute StoredNode::ParseLiterals(std::string_view text) {
  if (text[0] == '[' || text[0] == '{') text = text.substr(1, text.size() - 2);
  Attribute literals;
  for (std::optional<std::string_view> rest = text; rest && !rest->empty();) {
    std::string_view word = *rest;
    rest = SplitOff(word, ", ");
    if (word[0] == '\'') {
      literals.strings.emplace_back(word.substr(1, word.size() - 2));
    } else if (word == "true" || word == "false") {
      literals.ints.push_back(word == "true");
    } else {
      literals.ints.push_back(TypeNamed(word) ? TypeNamed(word) : ParseInteger(word));
      literals.floats.push_back(literals.ints.back());
    }
  }
  return literals;
}

const StoredNode::Attribute& StoredNode::At(const std::string& name) const {
  const auto found = attributes_.find(name);
  MKL_REQUIRE(found != attributes_.end(), "The attribute " + name + " is missing");
  return found->second;
}

// The declaration is "name: kind", with an optional " >= minimum" and " = default". Returns the
// name.
std::string StoredNode::ApplyDeclaration(std::string_view declaration) {
  const auto fallback = SplitOff(declaration, " = "), minimum = SplitOff(declaration, " >= ");
  const std::string_view kind = *SplitOff(declaration, ": ");
  const std::string name(declaration);
  if (fallback && !attributes_.count(name)) attributes_[name] = ParseLiterals(*fallback);
  const Attribute& given = At(name);
  bool is_valid = !minimum || kind != "int" || Int(name) >= ParseInteger(*minimum);
  if (kind[0] == '{') {
    const Attribute choices = ParseLiterals(kind);
    is_valid =
        choices.ints.empty() ? IsIn(String(name), choices.strings) : IsIn(Int(name), choices.ints);
  }
  is_valid &= kind != "type" || given.ints.size() == 1;
  MKL_REQUIRE(is_valid, "The attribute " + name + " has a value that " + op_ + " does not take");
  return name;
}

std::unique_ptr<Kernel> StoredNode::MakeKernel() {
  const RegisteredOp& registered = FindOp(op_);
  std::set<std::string> declared;
  for (const std::string& each : registered.definition.attributes) {
    declared.insert(ApplyDeclaration(each));
  }
  for (const auto& [name, value] : attributes_) {
    MKL_REQUIRE(declared.count(name) || name.substr(0, 1) == "_",
                op_ + " has no attribute " + name + " in this version of the op library");
  }
  InputTypes(), OutputTypes();  // no kernel is made from counts that are out of range
  return std::unique_ptr<Kernel>(registered.make(Attributes(*this)));
}

// Each argument is "name: type" or "name: count * type", where the type may be an attribute.
Dims StoredNode::TypesOf(const std::vector<std::string>& arguments) const {
  Dims types;
  for (std::string_view argument : arguments) {
    std::string_view first = *SplitOff(argument, ": ");
    const auto second = SplitOff(first, " * ");
    const std::string type(second.value_or(first));
    const Dims each = TypeNamed(type) ? Dims{TypeNamed(type)} : Ints(type);
    const int64_t count = second ? Int(std::string(first)) : 1;
    MKL_REQUIRE(count >= 0 && count < kMostArguments, "A count of inputs is out of range");
    for (int64_t i = 0; i < count; ++i) types.insert(types.end(), each.begin(), each.end());
  }
  return types;
}

Tensor StoredNode::Constant() const {
  enum { kDtype = 1, kShape, kContent = 4 };
  enum { kSize = 1, kDim };
  int64_t type = 0;
  Dims dims;
  std::string_view content;
  for (FieldReader field(At("value").tensor); field.Next();) {
    if (field.number() == kDtype) type = field.integer();
    if (field.number() == kContent) content = field.bytes();
    for (FieldReader dim(field.bytes()); field.number() == kShape && dim.Next();) {
      if (dim.number() != kDim) continue;
      dims.push_back(0);
      for (FieldReader size(dim.bytes()); size.Next();) {
        if (size.number() == kSize) dims.back() = size.integer();
      }
    }
  }
  MKL_REQUIRE(IsIn(type, ParseLiterals("{float, int32, int64, int8, uint8, bool}").ints) &&
                  dims.size() <= kMostAxes &&
                  Count(dims) * TF_DataTypeSize(TF_DataType(type)) == content.size(),
              "A constant's type, shape and content do not agree");
  const Tensor tensor = Tensor::Of(TF_DataType(type), dims);
  std::copy(content.begin(), content.end(), tensor.data<char>());
  return tensor;
}

}  // namespace mkl
