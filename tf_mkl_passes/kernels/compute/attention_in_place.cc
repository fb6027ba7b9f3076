// Attention for a few queries, as when a decoder makes one token. Packing the keys and values would
// take longer than the products, so they are read where they lie, once for each group of heads that
// shares them. Each run of keys gets a softmax of its own, and those are merged at the end.
#include <cmath>

#include "compute/attention_masks.h"

namespace mkl {
namespace {

constexpr int64_t kMostQueries = 16, kMostRows = 4, kRunKeys = 64;

template <typename T>
class InPlace {
 public:
  InPlace(const Context& context, const AttentionShape& s, const Attention<T>& a)
      : context_(context),
        kernels_(context.kernels<T>()),
        s_(s),
        a_(a),
        group_(a.key.repeats),
        queries_(group_ * s.rows),
        groups_(s.heads / group_) {}

  bool Run(const Heads<T>& out) {
    FindRuns();
    // For each run and query: its share of the result, then its largest score and its total weight.
    const Array<T> partials = context_.Temporary<T>(runs_.size() * queries_ * (s_.width + 2));
    partials_ = partials.get();
    context_.ParallelRanges(runs_.size(), kRunKeys * (s_.depth + s_.width),
                            [&](int64_t i, int64_t end) {
                              for (; i < end; ++i) Attend(i);
                            });
    return Merge(out);
  }

 private:
  struct KeyRun {
    int64_t batch, group;
    Range keys;
  };

  int64_t HeadOf(int64_t group, int64_t query) const { return group * group_ + query / s_.rows; }
  const T* QueryOf(int64_t batch, int64_t group, int64_t query) const {
    return a_.query.At(batch, HeadOf(group, query), query % s_.rows);
  }
  RowMasks<T> MasksOf(int64_t batch, int64_t group, int64_t query) const {
    return {kernels_, a_, batch, HeadOf(group, query), query % s_.rows};
  }

  // The most that a score's magnitude can be, or NaN.
  T ScoreBound() const {
    if (!std::isfinite(a_.largest_key) || a_.masks[0].kind != Mask<T>::kAdd) return NAN;
    T total = 0;
    for (int64_t i = 0; i < s_.batch * groups_ * queries_; ++i) {
      const T* const query = QueryOf(i / queries_ / groups_, i / queries_ % groups_, i % queries_);
      T length = 0;
      for (int64_t c = 0; c < s_.depth; ++c) length += std::abs(query[c]);
      if (!(length <= total)) total = std::isnan(length) ? INFINITY : length;
    }
    return total * a_.largest_key * std::abs(a_.scale);
  }

  // Hidden keys are left out only if their values are known to be finite.
  void FindRuns() {
    const bool may_skip = !a_.masks.empty() && std::isfinite(a_.largest_value);
    const T bound = may_skip ? ScoreBound() : NAN;
    auto varies = [](const Heads<const T>& mask) { return mask.head_stride != 0; };
    bool by_head = varies(a_.multiply);
    for (const Mask<T>& mask : a_.masks) by_head |= varies(mask.values);
    for (int64_t batch = 0; batch < s_.batch; ++batch) {
      for (int64_t first = 0; first < s_.keys; first += kRunKeys) {
        const int64_t end = std::min(first + kRunKeys, s_.keys);
        int64_t shown = may_skip ? first : end;
        for (int64_t i = 0; i < (by_head ? s_.heads : 1) * s_.rows && shown < end; ++i) {
          const RowMasks<T> masks(kernels_, a_, batch, i / s_.rows, i % s_.rows);
          shown = masks.Shown({shown, end}, bound, ceiling_).end;
          if (!masks.KeepsZeros({shown, end})) shown = end;
        }
        for (int64_t group = 0; group < groups_ && shown > first; ++group) {
          runs_.push_back({batch, group, {first, shown}});
        }
      }
    }
  }

  void Attend(int64_t index) const {
    const auto [batch, group, keys] = runs_[index];
    T* const mixed = partials_ + index * queries_ * (s_.width + 2);
    T* const statistics = mixed + queries_ * s_.width;
    const T* queries[kMostQueries];
    T scores[kMostQueries][kRunKeys];
    for (int64_t q = 0; q < queries_; ++q) queries[q] = QueryOf(batch, group, q);
    auto rows_of = [&, batch = batch, head = HeadOf(group, 0), keys = keys](
                       const Heads<const T>& cache, int64_t size) {
      return CachedRows<T>{cache.At(batch, head, keys.begin), keys.size(), size, cache.row_stride};
    };
    kernels_.score_keys(rows_of(a_.key, s_.depth), queries, queries_, scores[0], kRunKeys);
    for (int64_t q = 0; q < queries_; ++q) {
      const RowMasks<T> masks = MasksOf(batch, group, q);
      masks.BeforeSoftmax(keys, scores[q]);
      kernels_.reduce_rows(Reduction::kMax, scores[q], 0, 1, keys.size(), statistics + 2 * q);
      if (statistics[2 * q] == -INFINITY) {
        std::fill_n(scores[q], keys.size(), statistics[2 * q + 1] = 0);
      } else {
        statistics[2 * q + 1] = kernels_.exponentials(scores[q], 1, scores[q], keys.size());
      }
      masks.AfterSoftmax(keys, scores[q]);
    }
    kernels_.mix_values(rows_of(a_.value, s_.width), scores[0], queries_, kRunKeys, mixed);
  }

  // Returns false if a result is not finite, or a key that was left out may have a weight.
  bool Merge(const Heads<T>& out) const {
    const int64_t each = queries_ * (s_.width + 2);
    for (int64_t batch = 0, first = 0, end = 0; batch < s_.batch; ++batch, first = end) {
      while (end < int64_t(runs_.size()) && runs_[end].batch == batch) ++end;
      for (int64_t i = 0; i < groups_ * queries_; ++i) {
        const int64_t group = i / queries_, q = i % queries_;
        auto statistics = [&](int64_t run) {
          return partials_ + run * each + queries_ * s_.width + 2 * q;
        };
        T top = -INFINITY, total = 0;
        for (int64_t run = first + group; run < end; run += groups_)
          top = std::max(top, *statistics(run));
        if (!(top > ceiling_ + RowMasks<T>::kVanishes)) return false;
        T factors[kRunKeys];
        T* const result = out.At(batch, HeadOf(group, q), q % s_.rows);
        std::fill_n(result, s_.width, 0);
        for (int64_t run = first + group; run < end;) {
          const T* const mixed = partials_ + run * each + q * s_.width;
          int64_t count = 0;
          for (; count < kRunKeys && run < end; ++count, run += groups_) {
            total += (factors[count] = std::exp(*statistics(run) - top)) * statistics(run)[1];
          }
          T* const sum = context_.Scratch<T>(s_.width);
          kernels_.mix_values({mixed, count, s_.width, groups_ * each}, factors, 1, 0, sum);
          kernels_.binary(
              {BinaryKind::kAdd, {result, 0, false}, {sum, 0, false}, result, 1, s_.width});
        }
        kernels_.binary(
            {BinaryKind::kDiv, {result, 0, false}, {&total, 0, true}, result, 1, s_.width});
        if (!kernels_.within(result, s_.width, std::numeric_limits<T>::max())) return false;
      }
    }
    return true;
  }

  const Context& context_;
  const Kernels<T>& kernels_;
  const AttentionShape& s_;
  const Attention<T>& a_;
  const int64_t group_, queries_, groups_;
  std::vector<KeyRun> runs_;
  T ceiling_ = -INFINITY;  // of the scores that are left out
  T* partials_ = nullptr;
};

}  // namespace

template <typename T>
bool AttendInPlace(const Context& context, const AttentionShape& s, const Attention<T>& a,
                   const Heads<T>& out) {
  const int64_t group = a.key.repeats;
  const bool suits = s.rows <= kMostRows && s.rows < s.keys && group * s.rows <= kMostQueries &&
                     group == a.value.repeats && s.heads % group == 0 && s.scored == s.keys;
  if (!suits) return false;
  context.tally.Add(Algorithm::kAttentionInPlace);
  return InPlace<T>(context, s, a).Run(out);
}

#define MKL_INSTANTIATE(T) template decltype(AttendInPlace<T>) AttendInPlace<T>;
MKL_EACH_ELEMENT(MKL_INSTANTIATE)

}  // namespace mkl
