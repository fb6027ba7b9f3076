#include "program/stock_graph.h"

#include "program/stored_steps.h"
#include "tensorflow/c/c_api.h"

namespace mkl {

class StockGraph::Session {
 public:
  Session(const std::string& graph_def, const std::string& config, int inputs, int results) {
    const Status status;
    const std::unique_ptr<TF_ImportGraphDefOptions, decltype(&TF_DeleteImportGraphDefOptions)>
        import(TF_NewImportGraphDefOptions(), TF_DeleteImportGraphDefOptions);
    const TF_Buffer buffer = {graph_def.data(), graph_def.size(), nullptr};
    TF_GraphImportGraphDef(graph_.get(), &buffer, import.get(), status.get());
    status.Check();
    inputs_ = Named("input_", inputs), results_ = Named("result_", results);
    const std::unique_ptr<TF_SessionOptions, decltype(&TF_DeleteSessionOptions)> options(
        TF_NewSessionOptions(), TF_DeleteSessionOptions);
    TF_SetConfig(options.get(), config.data(), config.size(), status.get());
    status.Check();
    session_ = TF_NewSession(graph_.get(), options.get(), status.get());
    status.Check();
  }
  Session(const Session&) = delete;
  ~Session() { TF_DeleteSession(session_, Status().get()); }

  Tensors Run(const Tensors& inputs) const {
    std::vector<TF_Tensor*> feeds, fetched(results_.size());
    for (const Tensor& input : inputs) feeds.push_back(input.get());
    const Status status;
    TF_SessionRun(session_, nullptr, inputs_.data(), feeds.data(), feeds.size(), results_.data(),
                  fetched.data(), fetched.size(), nullptr, 0, nullptr, status.get());
    if (TF_GetCode(status.get()) == TF_RESOURCE_EXHAUSTED) throw std::bad_alloc();
    status.Check();
    return Tensors(fetched.begin(), fetched.end());
  }

 private:
  std::vector<TF_Output> Named(const std::string& prefix, int count) const {
    std::vector<TF_Output> outputs;
    for (int i = 0; i < count; ++i) {
      const std::string name = prefix + std::to_string(i);
      TF_Operation* const node = TF_GraphOperationByName(graph_.get(), name.c_str());
      MKL_REQUIRE(node && TF_OperationNumOutputs(node) == 1, "The kept graph lacks " + name);
      outputs.push_back({node, 0});
    }
    return outputs;
  }

  const std::unique_ptr<TF_Graph, decltype(&TF_DeleteGraph)> graph_{TF_NewGraph(), TF_DeleteGraph};
  std::vector<TF_Output> inputs_, results_;
  TF_Session* session_ = nullptr;
};

OpDefinition StockGraph::Holder(const char* name) {
  return {name,
          {"inputs: Tin"},
          {"outputs: Tout"},
          {"Tin: list(type) >= 0", "Tout: list(type) >= 1", "graph: string", "checksum: int",
           "config: string"}};
}

StockGraph::StockGraph(const Attributes& a)
    : graph_def_(a.String("graph")),
      config_(a.String("config")),
      result_count_(a.Types("Tout").size()) {
  MKL_REQUIRE(Checksum(graph_def_) == a.Int("checksum"),
              "This op's graph is damaged. Rewrite the model again from its original");
}

StockGraph::~StockGraph() = default;

Tensors StockGraph::Run(const Tensors& inputs) const {
  std::unique_lock<std::mutex> lock(mutex_);
  if (!session_)
    session_ = std::make_unique<Session>(graph_def_, config_, inputs.size(), result_count_);
  lock.unlock();
  return session_->Run(inputs);
}

namespace {

// The ops of a loop that no step stands for.
class StockOpsOp : public Kernel {
 public:
  explicit StockOpsOp(const Attributes& a) : graph_(a), types_(a.Types("Tout")) {}

  void Compute(const Call& call) const override {
    Tensors inputs;
    for (int i = 0; i < call.input_count(); ++i) inputs.push_back(call.Input(i));
    const Tensors results = graph_.Run(inputs);
    for (size_t i = 0; i < types_.size(); ++i) {
      MKL_REQUIRE(results[i].type() == types_[i], "The graph does not fit its node");
      call.SetOutput(i, results[i]);
    }
  }

  Route Explain(const Question&) const override {
    return Route::Own("stock ops, which TensorFlow runs");
  }

 private:
  const StockGraph graph_;
  const Dims types_;
};

const OnLoad registration([] { Register<StockOpsOp>(StockGraph::Holder("_MklStockOps")); });

}  // namespace
}  // namespace mkl
