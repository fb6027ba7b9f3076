// Sorting the ids of a sparse or ragged feature into bags.
#pragma once

#include "ops/ids.h"

namespace mkl {

struct Entries {
  Dims ids;
  std::vector<float> weights;  // none, or one for each id
  Dims starts;                 // of each bag, and the end of the last
};

// The input `bags` holds each id's bag, or with `splits` where each bag starts. The input `count`,
// if there is one, starts with the number of bags. Otherwise they end with the last id's, except
// that splits keep their empty ones unless the grouping `trims`.
//
// It may drop the ids that are negative, and those whose weights are not positive. One that `fills`
// takes ids in any order, and gives an empty bag its `default_id` if it has one.
class Grouping {
 public:
  explicit Grouping(const Attributes& attributes);

  const int bags, count;  // inputs, or -1
  // The second of the two tensors may be null.
  void Apply(const Tensor& bag_tensor, const Tensor& count_tensor, Entries& entries) const;

 private:
  void Prune(Dims& bag_of, Entries& entries) const;
  void Arrange(const Dims& bag_of, int64_t bag_count, Entries& entries) const;

  const bool splits_, trims_, prunes_ids_, prunes_weights_, fills_;
  const Dims default_id_;
};

}  // namespace mkl
