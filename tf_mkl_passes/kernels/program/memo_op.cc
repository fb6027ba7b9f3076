// An op that computes what depends only on weights and sizes, and keeps the results.
//
// A result that only dense layers read may be kept as a BlockMatrix, in place of its floats. For
// each result, `matrices` then has a depth and a count of columns, and whether the floats lie
// transposed. A depth of 0 leaves the result as it is.
#include <algorithm>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>

#include "compute/block_weights.h"
#include "ops/ownership.h"
#include "program/stock_graph.h"

namespace mkl {
namespace {

struct Entry {
  Tensors inputs, results;
  int64_t exports, bytes = 0;
};

// Kernels that do the same to the same weights share their results. A prompt and the loop after it
// have such twins, and so do two traces of one function. Never destroyed, as kernels may outlive
// it.
struct Registry {
  std::mutex mutex;
  std::map<std::string, std::vector<std::weak_ptr<const Entry>>> by_recipe;
};
Registry& registry = *new Registry;

// A small input, such as a size, is known by its value, and a large one by its address. While the
// kernel holds a variable's buffer, an update moves the variable to a new one. That does not hold
// for a borrowed buffer, so nothing that follows from one is kept.
class MemoOp : public Kernel {
 public:
  explicit MemoOp(const Attributes& a)
      : graph_(a),
        types_(a.Types("Tout")),
        matrices_(3 * types_.size(), 0),
        recipe_(graph_.graph_def()) {
    if (a.Ints("matrices").empty()) return;
    matrices_ = a.Ints("matrices", matrices_.size(), 0);
    formats_ = FormatsNamed(a.Strings("formats"));
    recipe_ += Show(matrices_);
    for (const std::string& name : a.Strings("formats")) recipe_ += name;
  }

  void Compute(const Call& call) const override {
    Tensors inputs;
    for (int i = 0; i < call.input_count(); ++i) inputs.push_back(call.Input(i));
    const int64_t exports = ExportCount();
    std::shared_ptr<const Entry> entry = Find(inputs, exports);
    if (!entry) entry = Renew(call.context(), std::move(inputs), exports);
    for (size_t i = 0; i < types_.size(); ++i) call.SetOutput(i, entry->results[i]);
  }

  Route Explain(const Question&) const override {
    return Route::Own("a kept result, which TensorFlow computes when a weight or a size is new");
  }

 private:
  // These limit the entries besides the newest.
  static constexpr int64_t kMostEntries = 64, kMostBytes = 16 << 20;

  static bool IsSmall(const Tensor& tensor) { return tensor.bytes() <= 256; }

  static bool AreSame(const Tensor& a, const Tensor& b) {
    return a.dims() == b.dims() &&
           (a.data() == b.data() || (IsSmall(a) && !std::memcmp(a.data(), b.data(), a.bytes())));
  }

  static bool Fits(const Entry& entry, const Tensors& inputs, int64_t exports) {
    return entry.exports == exports &&
           std::equal(inputs.begin(), inputs.end(), entry.inputs.begin(), entry.inputs.end(),
                      AreSame);
  }

  std::shared_ptr<const Entry> Find(const Tensors& inputs, int64_t exports) const {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (const auto& entry : entries_) {
      if (Fits(*entry, inputs, exports)) return entry;
    }
    return nullptr;
  }

  std::shared_ptr<const Entry> FindShared(const Tensors& inputs, int64_t exports) const {
    const std::lock_guard<std::mutex> lock(registry.mutex);
    for (auto at = registry.by_recipe.begin(); at != registry.by_recipe.end();) {
      auto& entries = at->second;
      entries.erase(std::remove_if(entries.begin(), entries.end(),
                                   [](const auto& each) { return each.expired(); }),
                    entries.end());
      at = entries.empty() ? registry.by_recipe.erase(at) : std::next(at);
    }
    for (const auto& each : registry.by_recipe[recipe_]) {
      if (const auto entry = each.lock(); entry && Fits(*entry, inputs, exports)) return entry;
    }
    return nullptr;
  }

  Tensor Packed(const Context& context, const Tensor& floats, const int64_t* matrix) const {
    const int64_t depth = matrix[0], columns = matrix[1], flips = matrix[2];
    MKL_REQUIRE(
        floats.type() == TF_FLOAT && columns > 0 && floats.size() == Count({depth, columns}),
        "The kept weights do not fit their layer");
    Tensor bytes;
    PackBlocks(
        context, {floats.data(), depth, columns, flips ? 1 : columns, flips ? depth : 1}, formats_,
        [&](int64_t size) { return (bytes = Tensor::Lasting(TF_INT8, {size})).data<void>(); });
    return bytes;
  }

  std::shared_ptr<const Entry> Evaluate(const Context& context, const Tensors& inputs,
                                        int64_t exports) const {
    const auto entry = std::make_shared<Entry>(Entry{inputs, graph_.Run(inputs), exports});
    for (size_t i = 0; i < types_.size(); ++i) {
      Tensor& result = entry->results[i];
      if (matrices_[3 * i]) result = Packed(context, result, &matrices_[3 * i]);
      MKL_REQUIRE(result.type() == types_[i], "The kept graph does not fit its node");
      entry->bytes += result.bytes();
    }
    return entry;
  }

  std::shared_ptr<const Entry> Renew(const Context& context, Tensors inputs,
                                     int64_t exports) const {
    const Arena::Scope unplanned(nullptr);  // the entry outlives this run of the program
    bool is_borrowed = false;               // asked first, since an owner may write and then let go
    for (Tensor& input : inputs) {
      if (IsSmall(input)) input = input.Copy();
      is_borrowed |= !IsSmall(input) && IsBorrowed(input);
    }
    std::shared_ptr<const Entry> entry = FindShared(inputs, exports);
    if (!entry) {
      entry = Evaluate(context, inputs, exports);
      const std::lock_guard<std::mutex> lock(registry.mutex);
      if (!is_borrowed) registry.by_recipe[recipe_].push_back(entry);
    }
    const std::lock_guard<std::mutex> lock(mutex_);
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

  const StockGraph graph_;
  const Dims types_;
  Dims matrices_;
  WeightFormats formats_;
  std::string recipe_;  // all that the results depend on, besides the inputs
  mutable std::mutex mutex_;
  mutable std::deque<std::shared_ptr<const Entry>> entries_;  // the newest first
};

const OnLoad registration([] {
  OpDefinition definition = StockGraph::Holder("_MklMemo");
  definition.attributes.insert(definition.attributes.end(),
                               {"matrices: list(int) = []", "formats: list(string) = []"});
  Register<MemoOp>(definition);
});

}  // namespace
}  // namespace mkl
