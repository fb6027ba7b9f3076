// The stored form of a list of steps: a serialized GraphDef in order of execution, with a checksum
// and a version. Values are numbered in the order in which the nodes give them.
#pragma once

#include "ops/stored_node.h"

namespace mkl {

// The newest version of the stored form. Every earlier one must keep loading.
constexpr int64_t kStepsVersion = 1;

// An op with a list of inputs, a list of outputs, and a version.
OpDefinition HolderOfSteps(const char* name, bool is_stateful = false);
// Appends the attributes that hold steps: <prefix>steps and <prefix>checksum.
OpDefinition WithSteps(const std::string& prefix, OpDefinition definition);

// Gets a node with the numbers of its inputs, and returns how many values it gives.
using AddStep = std::function<int64_t(StoredNode&, std::vector<int> inputs)>;

// Calls `add` for each node and then `finish`. Throws BadInput if the steps are damaged, which
// either of the two may find out.
void ReadSteps(const Attributes&, const std::string& prefix, const AddStep& add,
               const std::function<void()>& finish);

// The CRC-32 of zlib.
uint32_t Checksum(std::string_view bytes);

// Python cannot show an error whose message is not UTF-8, as the bytes of a damaged name may be.
std::string Ascii(std::string text);

}  // namespace mkl
