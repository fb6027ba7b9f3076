// The C functions of TensorFlow and oneDNN that the library calls. It links to neither, so that it
// loads into any build of TensorFlow and cannot be bound to the wrong oneDNN.
#pragma once

#include <vector>

namespace mkl {

// A call of `name` jumps to `*address`, which ops/loading.cc fills in.
struct Import {
  const char* name;
  void** address;
};

std::vector<Import> Imports();

// Finds a function by its symbol, or returns null. This is for one that TensorFlow may lack; a weak
// symbol would not find it.
void* TensorFlowFunction(const char* name);

}  // namespace mkl
