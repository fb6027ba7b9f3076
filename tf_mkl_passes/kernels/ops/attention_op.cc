// Attention on plain tensors whose axes may be in any order.
#include <algorithm>
#include <array>

#include "compute/attention.h"
#include "ops/op.h"

namespace mkl {
namespace {

enum { kBatch, kHead, kRow, kColumn };
enum { kQuery, kKey, kValue, kFirstMask };

// In the order of Mask::Kind. One step after the softmax may follow them: "Times" multiplies, and
// "Mul" also puts zero in place of a NaN where its factor is zero.
constexpr const char* kMaskNames[] = {"Add", "Sub", "Scale", "Select", "Causal"};

// A shape seen as [batch, head, row, column]. An axis of size 1 broadcasts.
struct View {
  Dims given;
  std::array<int64_t, 4> sizes = {1, 1, 1, 1}, strides = {};
  int64_t repeats = 1;

  // `order` is where the first three axes are in the tensor. Columns are always last.
  View(Dims dims, const Dims& order) : given(dims) {
    // The mask of grouped heads is [batch, 1, 1, row, column].
    if (dims.size() == 5 && dims[1] == 1 && dims[2] == 1) dims.erase(dims.begin() + 1);
    MKL_REQUIRE(dims.size() <= 4, "Attention takes at most 4 dimensions, not " + Show(dims));
    dims.insert(dims.begin(), 4 - dims.size(), 1);
    for (int axis = 0; axis < 4; ++axis) {
      const int at = axis == kColumn ? 3 : order[axis];
      sizes[axis] = dims[at];
      strides[axis] = dims[at] == 1 ? 0 : Count({dims.begin() + at + 1, dims.end()});
    }
  }

  template <typename T>
  Heads<T> Over(T* data) const {
    return {data, strides[kBatch], strides[kHead], strides[kRow], strides[kColumn], repeats};
  }
};

class AttentionOp : public Kernel {
 public:
  explicit AttentionOp(const Attributes& attributes)
      : scale_(attributes.Float("scale")),
        fill_(attributes.Float("fill")),
        cap_(attributes.Float("cap")),
        repeats_(attributes.Ints("repeats", 2, 1)),
        broadcasts_(attributes.Ints("broadcasts", 2, 0)) {
    for (const char* name : {"query_axes", "key_axes", "value_axes", "output_axes"}) {
      const Dims& order = orders_.emplace_back(attributes.Ints(name, 3, 0));
      MKL_REQUIRE(std::is_permutation(order.begin(), order.end(), kInOrder.begin()),
                  std::string(name) + " must be a permutation of 0, 1 and 2");
    }
    std::vector<std::string> names = attributes.Strings("masks");
    inputs_ = kFirstMask + names.size() - std::count(names.begin(), names.end(), "Causal");
    MKL_REQUIRE(inputs_ == kFirstMask + attributes.Int("num_args"), "masks must name each of args");
    selects_ = !names.empty() && names.back() == "Mul";
    multiplies_ = selects_ || (!names.empty() && names.back() == "Times");
    if (multiplies_) names.pop_back();
    for (const std::string& name : names) {
      const auto found = std::find(std::begin(kMaskNames), std::end(kMaskNames), name);
      MKL_REQUIRE(found != std::end(kMaskNames),
                  "masks cannot have " + name + " before the softmax");
      kinds_.push_back(static_cast<Mask<float>::Kind>(found - kMaskNames));
    }
  }

  void Compute(const Call& call) const override {
    std::vector<Tensor> tensors;
    const std::vector<View> views =
        Views([&](int i) { return tensors.emplace_back(call.Input(i)).dims(); });
    const AttentionShape s = ShapeOf(views);
    const Dims dims = OutputOf(s);
    if (s.keys == 0 || Count(dims) == 0) return call.SetOutput(0, Tensor::Zeros(dims));
    const Tensor out = Tensor::Floats(dims);
    int input = 0;
    auto next = [&] {
      const int i = input++;
      return views[i].Over<const float>(tensors[i].data());
    };
    Attention<float> attention = {next(),
                                  next(),
                                  next(),
                                  scale_,
                                  {},
                                  {},
                                  fill_,
                                  selects_,
                                  cap_,
                                  tensors[kKey].bound(),
                                  tensors[kValue].bound()};
    bool has_one_row = views[kQuery].sizes[kRow] == 1, has_one_key = views[kKey].sizes[kRow] == 1;
    for (const auto kind : kinds_) {
      if (kind == Mask<float>::kCausal) {
        attention.masks.push_back({kind, {}, has_one_row, has_one_key});
        continue;
      }
      has_one_row &= views[input].sizes[kRow] == 1, has_one_key &= views[input].sizes[kColumn] == 1;
      attention.masks.push_back({kind, next()});
    }
    if (multiplies_) attention.multiply = next();
    Attend(call.context(), PlanAttention(call.context().machine, kTypeOf<float>, s), s, attention,
           View(dims, orders_[3]).Over(out.data()));
    call.SetOutput(0, out);
  }

  Route Explain(const Question& q) const override {
    const std::string name = "fused attention";
    for (int input = 0; input < inputs_; ++input) {
      // No size changes the algorithm, and sizes that must agree are hard to guess.
      const Dims known = q.shapes.Of(input, 4);
      if (q.guess.Any(known) != known) return Route::Own(name);
    }
    const AttentionShape s = ShapeOf(Views([&](int i) { return q.shapes.Of(i, 4); }));
    if (s.keys == 0 || Count(OutputOf(s)) == 0) return Route::Own("zeros, since a tensor is empty");
    return Route::Own(name, PlanAttention(q.machine, kTypeOf<float>, s).grid);
  }

 private:
  template <typename DimsOf>
  std::vector<View> Views(const DimsOf& dims_of) const {
    std::vector<View> views;
    for (int i = 0; i < inputs_; ++i)
      views.emplace_back(dims_of(i), i < kFirstMask ? orders_[i] : kInOrder);
    for (int i : {kKey, kValue}) {
      views[i].repeats = repeats_[i - kKey];
      views[i].sizes[kHead] = Count({views[i].sizes[kHead], views[i].repeats});
    }
    return views;
  }

  AttentionShape ShapeOf(const std::vector<View>& views) const {
    const View &q = views[kQuery], &k = views[kKey], &v = views[kValue];
    // What these sizes and those of the masks before `end` broadcast to.
    auto common = [&](int axis, Dims sizes, int end) {
      for (int i = kFirstMask; i < end; ++i) sizes.push_back(views[i].sizes[axis]);
      int64_t result = 1;
      for (int64_t size : sizes) {
        MKL_REQUIRE(size == 1 || result == 1 || size == result,
                    "Incompatible sizes in attention: " + Show(sizes));
        if (size != 1) result = size;
      }
      return result;
    };
    auto of_all = [&](int axis) {
      return common(axis, {q.sizes[axis], k.sizes[axis], v.sizes[axis]}, inputs_);
    };
    for (int axis : {kBatch, kHead}) {
      const int64_t weights = common(axis, {q.sizes[axis], k.sizes[axis]}, inputs_);
      MKL_REQUIRE((broadcasts_[0] || q.sizes[axis] == k.sizes[axis]) &&
                      (broadcasts_[1] || weights == v.sizes[axis]),
                  "Query " + Show(q.given) + ", key " + Show(k.given) + " and value " +
                      Show(v.given) + " differ in their batch or heads");
    }
    const int64_t rows = common(kRow, {q.sizes[kRow]}, inputs_);
    const int64_t keys = common(kColumn, {k.sizes[kRow]}, inputs_);
    // The mask after the softmax may widen a single score, which is then the only one in its sum.
    const int64_t scored = common(kColumn, {k.sizes[kRow]}, inputs_ - multiplies_);
    const int64_t depth = q.sizes[kColumn], width = v.sizes[kColumn];
    MKL_REQUIRE(depth == k.sizes[kColumn] && keys == v.sizes[kRow],
                "Query " + Show(q.given) + ", key " + Show(k.given) + " and value " +
                    Show(v.given) + " do not fit");
    return {of_all(kBatch), of_all(kHead), rows, keys, depth, width, scored};
  }

  Dims OutputOf(const AttentionShape& s) const {
    Dims dims = {0, 0, 0, s.width};
    dims[orders_[3][kBatch]] = s.batch;
    dims[orders_[3][kHead]] = s.heads;
    dims[orders_[3][kRow]] = s.rows;
    return dims;
  }

  const Dims kInOrder = {0, 1, 2};
  const float scale_, fill_, cap_;
  const Dims repeats_;     // of each head of the keys, and of the values
  const Dims broadcasts_;  // for each product; an Einsum refuses to
  std::vector<Dims> orders_;
  std::vector<Mask<float>::Kind> kinds_;
  bool multiplies_, selects_;
  int inputs_;
};

const OnLoad registration([] {
  Register<AttentionOp>(
      {"_MklAttention",
       {"query: T", "key: T", "value: T", "args: num_args * T"},
       {"output: T"},
       {"num_args: int >= 0", "masks: list(string) = []", "scale: float = 1", "fill: float = 0",
        "query_axes: list(int) = [0, 1, 2]", "key_axes: list(int) = [0, 1, 2]",
        "value_axes: list(int) = [0, 1, 2]", "output_axes: list(int) = [0, 1, 2]",
        "repeats: list(int) = [1, 1]", "broadcasts: list(int) = [1, 1]", "cap: float = 0"}});
});

}  // namespace
}  // namespace mkl
