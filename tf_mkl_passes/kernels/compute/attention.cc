#include "compute/attention.h"

#include <cmath>
#include <utility>

#include "compute/attention_masks.h"
#include "compute/weights.h"

namespace mkl {
namespace {

// Some rows of one head, whose keys and values are packed.
template <typename T>
class HeadTask {
 public:
  HeadTask(const Context& context, const AttentionPlan& plan, const AttentionShape& s,
           const Attention<T>& a, const Heads<T>& out, int64_t layer)
      : kernels_(context.kernels<T>()),
        plan_(plan),
        s_(s),
        a_(a),
        out_(out),
        batch_(layer / s.heads),
        head_(layer % s.heads) {
    const Matrix<T> key = {a.key.At(batch_, head_, 0), s.depth, s.keys, 1, a.key.row_stride};
    const Matrix<T> value = {a.value.At(batch_, head_, 0), s.keys, s.width, a.value.row_stride, 1};
    const int64_t key_size = key.PackedSize(kernels_.tile),
                  value_size = value.PackedSize(kernels_.tile);
    T* const memory = context.Scratch<T>(key_size + value_size + plan.block_rows * (s.keys + 1));
    keys_ = key.Pack(kernels_, memory), values_ = value.Pack(kernels_, memory + key_size);
    scores_ = memory + key_size + value_size, totals_ = scores_ + plan.block_rows * s.keys;
    // A weight of 0 times a NaN or an Inf is not 0.
    may_skip_ = !a.masks.empty() && a.fill <= RowMasks<T>::kHiding && s.scored == s.keys &&
                kernels_.within(values_.data, value_size, std::numeric_limits<T>::max());
  }

  // Leaves out the last keys if they are hidden from all these rows, as under a causal mask.
  void Run(Range rows) {
    int64_t shown = may_skip_ ? 1 : s_.keys;
    T ceiling = -INFINITY;
    for (int64_t row = rows.end; row-- > rows.begin && shown < s_.keys;) {
      shown = MasksOf(row).Shown({shown, s_.keys}, NAN, ceiling).end;
    }
    if (!RunOn(rows, shown, ceiling)) RunOn(rows, s_.keys, ceiling);
  }

 private:
  RowMasks<T> MasksOf(int64_t row) const { return {kernels_, a_, batch_, head_, row}; }

  // Returns false if the keys after the first `count` may have a weight after all.
  bool RunOn(Range rows, int64_t count, T ceiling) {
    const MatrixRows<T> queries = {a_.query.At(batch_, head_, rows.begin), rows.size(), s_.depth,
                                   a_.query.row_stride};
    kernels_.product({queries, keys_, 0, count, plan_.depth_block, scores_, count, {}});
    for (int64_t r = 0; r < rows.size(); ++r) {
      if (!Normalise(MasksOf(rows.begin + r), count, ceiling, scores_ + r * count, totals_[r])) {
        return false;
      }
    }
    T* const out = out_.At(batch_, head_, rows.begin);
    const int64_t panel = count < s_.keys ? kernels_.tile.panel : s_.width;
    for (int64_t first = 0; first < s_.width; first += panel) {
      const int64_t columns = std::min(panel, s_.width - first);
      kernels_.product({{scores_, rows.size(), count, count},
                        {values_.data + first * s_.keys, columns},
                        0,
                        columns,
                        plan_.depth_block,
                        out + first,
                        out_.row_stride,
                        {}});
    }
    // The result has fewer numbers to divide than the weights have.
    for (int64_t r = 0; r < rows.size(); ++r) {
      T* const row = out + r * out_.row_stride;
      const T factor = 1 / totals_[r];
      kernels_.binary({BinaryKind::kMul, {row, 0, false}, {&factor, 0, true}, row, 1, s_.width});
    }
    return true;
  }

  // Turns the scores of one row into its weights times `total`.
  bool Normalise(const RowMasks<T>& masks, int64_t count, T ceiling, T* scores, T& total) const {
    const int64_t scored = std::min(count, s_.scored);
    const bool is_plain = a_.masks.empty() && a_.cap == 0;
    if (!is_plain) masks.BeforeSoftmax({0, scored}, scores);
    auto outweighs_the_rest = [&](T score) { return score > ceiling + RowMasks<T>::kVanishes; };
    if (count < s_.keys && !(std::any_of(scores, scores + count, outweighs_the_rest) &&
                             masks.KeepsZeros({count, s_.keys}))) {
      return false;
    }
    total = kernels_.exponentials(scores, is_plain ? a_.scale : 1, scores, scored);
    if (!a_.multiply.data) return true;
    std::fill(scores + scored, scores + count, scores[0]);
    // The mask may put zeros in place of NaN, which the division must then not bring back.
    if (!(total >= 1)) masks.Combine(BinaryKind::kDiv, std::exchange(total, 1), {0, count}, scores);
    masks.AfterSoftmax({0, count}, scores);
    return true;
  }

  const Kernels<T>& kernels_;
  const AttentionPlan& plan_;
  const AttentionShape& s_;
  const Attention<T>& a_;
  const Heads<T>& out_;
  const int64_t batch_, head_;
  Panels<T> keys_, values_;
  T *scores_, *totals_;
  bool may_skip_;
};

}  // namespace

template <typename T>
void Attend(const Context& context, const AttentionPlan& plan, const AttentionShape& s,
            const Attention<T>& a, const Heads<T>& out) {
  if (AttendInPlace(context, s, a, out)) return;
  context.tally.Add(Algorithm::kAttention);
  context.ParallelFor(plan.grid, [&](const Grid::Task& task) {
    HeadTask<T> head(context, plan, s, a, out, task.layer);
    const Split blocks = {task.rows.size(), DivUp(task.rows.size(), plan.block_rows)};
    for (int64_t i = 0; i < blocks.parts; ++i) {
      head.Run({task.rows.begin + blocks[i].begin, task.rows.begin + blocks[i].end});
    }
  });
}

#define MKL_INSTANTIATE(T) template decltype(Attend<T>) Attend<T>;
MKL_EACH_ELEMENT(MKL_INSTANTIATE)

}  // namespace mkl
