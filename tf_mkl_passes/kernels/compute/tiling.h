// Chooses the two axes along which a loop cuts an expression into tiles.
#pragma once

#include "compute/expression.h"

namespace mkl {

// No inner read moves along the columns, and no product's second operand moves along the rows. So a
// reduction gives one number for each row of a tile, and a product is one of matrices.
struct Tiling {
  static constexpr int kNone = -1;  // a tile then has a single row, or a single column

  const Expression* expression;
  Dims shape;  // each read, and the destination, has one stride on each of its axes
  int row = kNone, column = kNone;

  int64_t SizeOf(int axis) const { return axis == kNone ? 1 : shape[axis]; }
  int64_t StrideOf(const Modes& modes, int axis) const {
    return axis == kNone ? 0 : StridesOver(modes, shape)[axis];
  }
  // Whether no reduction or product is computed twice, and no product is reduced to vectors.
  bool IsEfficient() const;
};

// There is none if the reads and the destination have no common shape. A destination that ids
// choose among comes with their view. Its columns are then contiguous, and share one id.
std::optional<Tiling> ChooseTiling(ExpressionPool&, const Expression*, int64_t count,
                                   const Modes& destination, const Modes* ids = nullptr);

}  // namespace mkl
