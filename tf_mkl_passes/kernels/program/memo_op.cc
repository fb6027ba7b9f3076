// An op that computes what depends only on weights and sizes, and keeps the results.
//
// TensorFlow itself runs the ops, in a session that this kernel owns. So any op without state can
// be among them, and its result is TensorFlow's to the last bit.
#include <algorithm>
#include <cstring>
#include <deque>
#include <mutex>

#include "ops/ownership.h"
#include "program/stored_steps.h"
#include "tensorflow/c/c_api.h"

namespace mkl {
namespace {

using Tensors = std::vector<Tensor>;

// Runs a graph whose inputs and results are nodes named "input_N" and "result_N".
class Session {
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

// A small input, such as a size, is known by its value, and a large one by its address. While the
// kernel holds a variable's buffer, an update moves the variable to a new one. That does not hold
// for a borrowed buffer, so nothing that follows from one is kept.
class MemoOp : public Kernel {
 public:
  explicit MemoOp(const Attributes& a)
      : graph_def_(a.String("graph")), config_(a.String("config")), types_(a.Types("Tout")) {
    MKL_REQUIRE(Checksum(graph_def_) == a.Int("checksum"),
                "This op's graph is damaged. Rewrite the model again from its original");
  }

  void Compute(const Call& call) const override {
    Tensors inputs;
    for (int i = 0; i < call.input_count(); ++i) inputs.push_back(call.Input(i));
    const int64_t exports = ExportCount();
    std::shared_ptr<const Entry> entry = Find(inputs, exports);
    if (!entry) entry = Evaluate(std::move(inputs), exports);
    for (size_t i = 0; i < types_.size(); ++i) call.SetOutput(i, entry->results[i]);
  }

  Route Explain(const Question&) const override {
    return Route::Own("a kept result, which TensorFlow computes when a weight or a size is new");
  }

 private:
  struct Entry {
    Tensors inputs, results;
    int64_t exports, bytes = 0;
  };
  // These limit the entries besides the newest.
  static constexpr int64_t kMostEntries = 64, kMostBytes = 16 << 20;

  static bool IsSmall(const Tensor& tensor) { return tensor.bytes() <= 256; }

  static bool AreSame(const Tensor& a, const Tensor& b) {
    return a.dims() == b.dims() &&
           (a.data() == b.data() || (IsSmall(a) && !std::memcmp(a.data(), b.data(), a.bytes())));
  }

  std::shared_ptr<const Entry> Find(const Tensors& inputs, int64_t exports) const {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (const auto& entry : entries_) {
      const bool fits = std::equal(inputs.begin(), inputs.end(), entry->inputs.begin(), AreSame);
      if (fits && entry->exports == exports) return entry;
    }
    return nullptr;
  }

  std::shared_ptr<const Entry> Evaluate(Tensors inputs, int64_t exports) const {
    const Arena::Scope unplanned(nullptr);  // the entry outlives this run of the program
    bool is_borrowed = false;               // asked first, since an owner may write and then let go
    for (Tensor& input : inputs) {
      if (IsSmall(input)) input = input.Copy();
      is_borrowed |= !IsSmall(input) && IsBorrowed(input);
    }
    std::unique_lock<std::mutex> lock(mutex_);
    if (!session_) session_.emplace(graph_def_, config_, inputs.size(), types_.size());
    lock.unlock();
    const auto entry = std::make_shared<Entry>(Entry{inputs, session_->Run(inputs), exports});
    for (size_t i = 0; i < types_.size(); ++i) {
      MKL_REQUIRE(entry->results[i].type() == types_[i], "The kept graph does not fit its node");
      entry->bytes += entry->results[i].bytes();
    }
    lock.lock();
    // An entry for earlier weights would only keep those alive.
    auto has_same_weights = [](const Tensor& a, const Tensor& b) {
      return (IsSmall(a) && IsSmall(b)) || AreSame(a, b);
    };
    std::deque<std::shared_ptr<const Entry>> kept;
    int64_t bytes = 0;
    for (const auto& old : entries_) {
      if (old->exports == exports && int64_t(kept.size()) < kMostEntries &&
          std::equal(inputs.begin(), inputs.end(), old->inputs.begin(), has_same_weights) &&
          (bytes += old->bytes) <= kMostBytes) {
        kept.push_back(old);
      }
    }
    if (!is_borrowed) kept.push_front(entry);
    entries_ = std::move(kept);
    return entry;
  }

  const std::string graph_def_, config_;
  const Dims types_;
  mutable std::mutex mutex_;
  mutable std::optional<Session> session_;
  mutable std::deque<std::shared_ptr<const Entry>> entries_;  // the newest first
};

const OnLoad registration([] {
  Register<MemoOp>({"_MklMemo",
                    {"inputs: Tin"},
                    {"outputs: Tout"},
                    {"Tin: list(type) >= 0", "Tout: list(type) >= 1", "graph: string",
                     "checksum: int", "config: string"}});
});

}  // namespace
}  // namespace mkl
