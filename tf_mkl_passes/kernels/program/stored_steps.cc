#include "program/stored_steps.h"

#include <algorithm>
#include <unordered_map>

#include "runtime/protobuf.h"

namespace mkl {
namespace {

void ReadNodes(std::string_view graph_def, const AddStep& add) {
  constexpr uint64_t kNode = 1;
  std::unordered_map<std::string, Range> outputs;  // of each node
  auto value_named = [&](const std::string& name) {
    const size_t colon = name.find(':');
    const auto found = outputs.find(name.substr(0, colon));
    const int64_t index = colon == name.npos ? 0 : ParseInteger(name.substr(colon + 1));
    MKL_REQUIRE(found != outputs.end() && index >= 0 && index < found->second.size(),
                "No earlier node gives " + name);
    return found->second.begin + index;
  };
  int64_t values = 0;
  for (FieldReader field(graph_def); field.Next();) {
    if (field.number() != kNode) continue;
    StoredNode node(field.bytes());
    const std::string name = node.name();
    try {
      std::vector<int> inputs;
      for (const std::string& input : node.inputs()) inputs.push_back(value_named(input));
      const int64_t first = values;
      values += add(node, std::move(inputs));
      MKL_REQUIRE(outputs.emplace(name, Range{first, values}).second, "Two nodes have one name");
    } catch (const BadInput& error) {
      throw BadInput(error.what() + (", in node " + name));
    }
  }
}

// A step may hold steps of its own, and each level takes some of the thread's stack.
struct Nesting {
  Nesting() {
    MKL_REQUIRE(depth < 16, "Its loops are nested too deeply");
    ++depth;
  }
  ~Nesting() { --depth; }
  static inline thread_local int depth = 0;
};

}  // namespace

uint32_t Checksum(std::string_view bytes) {
  uint32_t crc = ~0u;
  for (uint8_t byte : bytes) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320 : 0);
  }
  return ~crc;
}

std::string Ascii(std::string text) {
  std::replace_if(
      text.begin(), text.end(), [](uint8_t byte) { return byte > 127; }, '?');
  return text;
}

OpDefinition HolderOfSteps(const char* name, bool is_stateful) {
  return {name,
          {"inputs: Tin"},
          {"outputs: Tout"},
          {"Tin: list(type) >= 0", "Tout: list(type) >= 0", "version: int"},
          is_stateful};
}

OpDefinition WithSteps(const std::string& prefix, OpDefinition definition) {
  definition.attributes.push_back(prefix + "steps: string");
  definition.attributes.push_back(prefix + "checksum: int");
  return definition;
}

void ReadSteps(const Attributes& attributes, const std::string& prefix, const AddStep& add,
               const std::function<void()>& finish) {
  const int64_t version = attributes.Int("version");
  MKL_REQUIRE(version >= 1 && version <= kStepsVersion,
              "This program has format version " + std::to_string(version) +
                  ", and this tf_mkl_passes reads up to " + std::to_string(kStepsVersion) +
                  ". Upgrade the package, or rewrite the model again from its original");
  try {
    const Nesting nesting;
    const Attributes own = attributes.Prefixed(prefix);
    const std::string graph_def = own.String("steps");
    MKL_REQUIRE(Checksum(graph_def) == own.Int("checksum"), "Its checksum does not match");
    ReadNodes(graph_def, add);
    finish();
  } catch (const BadInput& error) {
    throw BadInput("This program is damaged, or was written by a later tf_mkl_passes. " +
                   Ascii(error.what()) + ". Rewrite the model again from its original");
  }
}

}  // namespace mkl
