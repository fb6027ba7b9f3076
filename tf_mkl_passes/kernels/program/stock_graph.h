// A graph of stock ops that a kernel holds, and that TensorFlow runs for it in a session of its
// own. So any op without state can be among them, and its result is TensorFlow's to the last bit.
#pragma once

#include <mutex>

#include "ops/op.h"

namespace mkl {

using Tensors = std::vector<Tensor>;

// The graph's inputs and results are the nodes named "input_N" and "result_N".
class StockGraph {
 public:
  // An op with a list of inputs, a list of outputs, and the attributes that hold a graph.
  static OpDefinition Holder(const char* name);
  explicit StockGraph(const Attributes&);
  ~StockGraph();

  const std::string& graph_def() const { return graph_def_; }
  // The session starts with the first run.
  Tensors Run(const Tensors& inputs) const;

 private:
  class Session;

  const std::string graph_def_, config_;
  const int result_count_;
  mutable std::mutex mutex_;
  mutable std::unique_ptr<Session> session_;
};

}  // namespace mkl
