// All the features of a ranking model, looked up and written side by side.
#include <exception>
#include <optional>

#include "compute/lookup.h"
#include "ops/grouping.h"
#include "ops/op.h"

namespace mkl {
namespace {

// The state of one feature during a call.
struct Prepared {
  Prepared() {}  // so that a vector of them is not zeroed first
  Tensor table, ids, mask, weights, bags, count;
  Entries entries;
  std::vector<float> factors, divisors;
  Dims dims;  // of its result alone
  Bags<float> view;
};

// The input `table` is a matrix, of which each id picks a row of `width`. The ids are an IdSource,
// prefixed "ids/". Their last axis may be `pooled`, or a Grouping makes bags of them. The input
// `weights`, or an IdSource "mask/" of zeros and ones, weighs them, and a mask that `skips` drops
// its zeros instead. A bag is summed by its `combiner`, and one with nothing to divide by gives
// zeros unless it `divides_by_zero`. Rows may be shrunk to a `max_norm`. `distinct` says that stock
// TensorFlow gathers each id once.
//
// Without ids, `table` is any tensor, seen as rows of `pitch` whose `width` columns from `first` on
// are taken. Each run of `each` of those is a bag.
//
// The part has `size` numbers in each row of the output.
class Part {
 public:
  explicit Part(const Attributes& a)
      : size(Count({a.Int("size")})),
        table_(a.Int("table")),
        weights_(a.IntOr("weights", -1)),
        width_(Count({a.Int("width")})),
        pitch_(Count({a.IntOr("pitch", width_)})),
        first_(Count({a.IntOr("first", 0)})),
        each_(Count({a.IntOr("each", 1)})),
        combiner_(static_cast<Combiner>(a.IntOr("combiner", 0))),
        pooled_(a.IntOr("pooled", 0)),
        skips_(a.IntOr("skips", 0)),
        distinct_(a.IntOr("distinct", 0)),
        divides_by_zero_(a.IntOr("divides_by_zero", 0)),
        max_norm_(a.Floats("max_norm")),
        grouping_(a) {
    if (a.IntOr("ids/input", -1) >= 0) ids_.emplace(a.Prefixed("ids/"));
    if (a.IntOr("mask/input", -1) >= 0) mask_.emplace(a.Prefixed("mask/"));
    MKL_REQUIRE(width_ > 0 && size % width_ == 0 && first_ + width_ <= pitch_ && each_ > 0 &&
                    (!ids_ || pitch_ == width_) && (!mask_ || (pooled_ && weights_ < 0)),
                "A part of the lookup contradicts itself");
  }

  const int64_t size;

  // This runs on the caller's thread. It returns about how many ids there are.
  int64_t Fetch(const Call& call, const Call::Buffers& variables, Prepared& p) const {
    auto input = [&](int index) {
      MKL_REQUIRE(index < call.input_count(), "A part of the lookup names no input");
      if (index < 0) return Tensor();
      return size_t(index) < variables.size() ? variables[index].Borrow() : call.Peek(index);
    };
    p.table = input(table_), p.weights = input(weights_);
    p.bags = input(grouping_.bags), p.count = input(grouping_.count);
    if (ids_) p.ids = input(ids_->input());
    if (mask_) p.mask = input(mask_->input());
    MKL_REQUIRE(p.table && p.table.type() == TF_FLOAT, "A table must be float32");
    return ids_ ? ids_->CountOf(p.ids) : 0;
  }

  void Prepare(size_t row_axes, Prepared& p) const {
    p.view = {p.table.data(), pitch_, width_, each_, size / width_};
    p.view.divides_by_zero = divides_by_zero_;
    if (ids_) {
      ReadIds(p);
    } else {
      p.dims = p.table.dims();
      if (p.view.table) p.view.table += first_;
    }
    int64_t rest = 1;
    for (size_t axis = row_axes; axis < p.dims.size(); ++axis) rest *= p.dims[axis];
    MKL_REQUIRE(
        p.dims.size() >= row_axes && rest == (ids_ ? size : Count({p.view.per_row, each_, pitch_})),
        "A feature of shape " + Show(p.dims) + " does not fit its place in the result");
    const Entries& e = p.entries;
    const float* const weights = e.weights.empty() ? nullptr : e.weights.data();
    p.view.factors = weights;
    if (!max_norm_.empty()) {
      p.factors.resize(e.ids.size());
      ClipRows(p.view, e.ids.size(), weights, max_norm_[0], p.factors.data());
      p.view.factors = p.factors.data();
    }
    if (combiner_ != Combiner::kSum) {
      p.divisors.resize(Count(p.dims) / (ids_ ? width_ : each_ * pitch_));
      BagDivisors(p.view, p.divisors.size(), combiner_, weights, p.divisors.data());
      p.view.divisors = p.divisors.data();
    }
  }

 private:
  void ReadIds(Prepared& p) const {
    const Dims& table = p.table.dims();
    MKL_REQUIRE(table.size() == 2 && table[1] == width_,
                "Expected a table of width " + std::to_string(width_) + ", not " + Show(table));
    Entries& e = p.entries;
    p.dims = ids_->DimsOf(p.ids);
    e.ids = ids_->Read(p.ids);
    p.view.each = 1;
    if (p.weights) ReadWeights(p.weights, e);
    if (p.bags) {
      grouping_.Apply(p.bags, p.count, e);
      p.dims = {static_cast<int64_t>(e.ids.size())};
    }
    CheckIds(e.ids, table[0], distinct_ ? nullptr : &p.dims);
    if (p.bags) {
      p.dims = {static_cast<int64_t>(e.starts.size()) - 1};
    } else if (pooled_) {
      MKL_REQUIRE(!p.dims.empty(), "A scalar has no axis to pool");
      if (mask_) Mask(p);
      p.view.each = p.dims.back();
      p.dims.pop_back();
    }
    p.dims.push_back(width_);
    p.view.ids = e.ids.data();
    p.view.starts = e.starts.empty() ? nullptr : e.starts.data();
  }

  static void ReadWeights(const Tensor& weights, Entries& e) {
    const bool is_shared = weights.size() == 1;
    if (e.ids.size() == 1) e.ids.assign(weights.size(), int64_t{e.ids[0]});  // its row is broadcast
    MKL_REQUIRE(weights.type() == TF_FLOAT &&
                    (is_shared || weights.size() == static_cast<int64_t>(e.ids.size())),
                "Expected a weight for each id, not " + Show(weights.dims()));
    e.weights.resize(e.ids.size());
    for (size_t i = 0; i < e.ids.size(); ++i) e.weights[i] = weights.data()[is_shared ? 0 : i];
  }

  void Mask(Prepared& p) const {
    MKL_REQUIRE(mask_->DimsOf(p.mask) == p.dims, "The mask does not fit ids of " + Show(p.dims));
    const Dims mask = mask_->Read(p.mask);
    Entries& e = p.entries;
    if (!skips_) return e.weights.assign(mask.begin(), mask.end());
    e.starts.assign(Count({p.dims.begin(), p.dims.end() - 1}) + 1, 0);
    int64_t kept = 0;
    for (size_t bag = 1, i = 0; bag < e.starts.size(); e.starts[bag++] = kept) {
      for (const size_t end = i + p.dims.back(); i < end; ++i) {
        e.ids[kept] = e.ids[i];
        kept += mask[i] != 0;
      }
    }
    e.ids.resize(kept);
  }

  const int table_, weights_;
  const int64_t width_, pitch_, first_, each_;
  const Combiner combiner_;
  const bool pooled_, skips_, distinct_, divides_by_zero_;
  const std::vector<float> max_norm_;
  const Grouping grouping_;
  std::optional<IdSource> ids_, mask_;
};

// `parts` is the text of the attributes of each Part i, prefixed "<i>/". The parts' results agree
// in their first `row_axes` axes, which the output has too, and then come the sizes in `inner`.
// The first `num_variables` inputs are handles of tables. Those are read under their locks, so the
// result has all of an update or none.
class LookupOp : public Kernel {
 public:
  explicit LookupOp(const Attributes& attributes)
      : variables_(attributes.Int("num_variables")),
        row_axes_(Count({attributes.Int("row_axes")})),
        inner_(attributes.Ints("inner")) {
    const TextAttributes text(attributes.Strings("parts"));
    for (int64_t i = 0; i < attributes.Int("num_parts"); ++i) {
      size_ += parts_.emplace_back(Attributes(text, std::to_string(i) + "/")).size;
    }
    MKL_REQUIRE(!parts_.empty() && size_ == Count(inner_), "The parts do not fill the result");
  }

  void Compute(const Call& call) const override {
    if (variables_ == 0) return LookUp(call, {});
    MKL_REQUIRE(variables_ <= call.input_count(), "num_variables is more than the inputs");
    call.WithVariables(FirstInputs(variables_), Call::kRows,
                       [&](const Call::Buffers& tables) { LookUp(call, tables); });
  }

  Route Explain(const Question&) const override { return Route::Own("table lookup"); }

 private:
  // `variables` take the place of the first inputs.
  void LookUp(const Call& call, const Call::Buffers& variables) const {
    std::vector<Prepared> prepared(parts_.size());
    int64_t ids = 0;
    for (size_t i = 0; i < parts_.size(); ++i) ids += parts_[i].Fetch(call, variables, prepared[i]);
    Prepare(call.context(), ids, prepared);

    Dims dims(prepared[0].dims.begin(), prepared[0].dims.begin() + row_axes_);
    for (const Prepared& p : prepared) {
      MKL_REQUIRE(
          std::equal(dims.begin(), dims.end(), p.dims.begin()),
          "Cannot join features of shapes " + Show(prepared[0].dims) + " and " + Show(p.dims));
    }
    const int64_t rows = Count(dims);
    dims.insert(dims.end(), inner_.begin(), inner_.end());
    const Tensor out = Tensor::Floats(dims);
    call.SetOutput(0, out);
    if (out.size() == 0) return;
    std::vector<Bags<float>> features;
    features.reserve(parts_.size());
    for (size_t i = 0, column = 0; i < parts_.size(); column += parts_[i++].size) {
      features.push_back(prepared[i].view);
      features[i].out = out.data() + column, features[i].out_stride = size_;
    }
    Lookup(call.context(), features, rows, ids);
  }

  void Prepare(const Context& context, int64_t ids, std::vector<Prepared>& prepared) const {
    constexpr int64_t kElementsAnId = 8;
    const int64_t count = parts_.size();
    std::vector<std::exception_ptr> errors(count);
    context.ParallelRanges(count, DivUp(ids, count) * kElementsAnId, [&](int64_t i, int64_t end) {
      try {
        for (; i < end; ++i) parts_[i].Prepare(row_axes_, prepared[i]);
      } catch (...) {
        errors[i] = std::current_exception();
      }
    });
    for (const std::exception_ptr& error : errors) {
      if (error) std::rethrow_exception(error);
    }
  }

  const int64_t variables_;
  const size_t row_axes_;
  const Dims inner_;
  int64_t size_ = 0;
  std::vector<Part> parts_;
};

const OnLoad registration([] {
  Register<LookupOp>({"_MklLookup",
                      {"inputs: Tin"},
                      {"output: T"},
                      {"Tin: list(type)", "num_parts: int >= 1", "parts: list(string)",
                       "row_axes: int >= 0", "inner: list(int)", "num_variables: int >= 0 = 0"}});
});

}  // namespace
}  // namespace mkl
