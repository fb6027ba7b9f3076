// Operations on tensors that compute nothing yet. Each builds an expression, in which views have
// become strides. Where no expression can say a result, or would compute a part of it twice, an
// operand is stored first, which adds a loop to the plan.
#pragma once

#include "compute/fusion_plan.h"

namespace mkl {

// The expression of an empty tensor is null.
struct Lazy {
  Dims dims;
  const Expression* expression = nullptr;
};

// The callers check that shapes fit each other, and that axes are in range.
class LazyTensors {
 public:
  explicit LazyTensors(const Machine& machine) : machine_(machine) {}

  // The next of the buffers that the plan is given.
  Lazy Input(BufferType type, const Dims& dims);
  Lazy Number(float number, const Dims& dims = {});
  // Dropout's mask, as 0 and 1. The key and the counter must be inputs of 64-bit integers.
  Lazy Mask(const Dims& dims, const Lazy& key, const Lazy& counter, const Lazy& rate);

  Lazy Transpose(const Lazy&, const Dims& order);
  Lazy Slice(const Lazy&, size_t axis, int64_t first, int64_t count, int64_t step = 1);
  Lazy BroadcastTo(const Lazy&, const Dims& dims);
  // The pieces cover a tensor of this shape. Each comes with the index of its first element.
  Lazy Assemble(const Dims& dims, const std::vector<std::pair<Lazy, Dims>>& pieces);

  // Converts integers.
  Lazy Floats(const Lazy&);
  // These two broadcast.
  Lazy Map(const ElementwiseOp&, const std::vector<Lazy>& operands);
  Lazy Select(const Lazy& condition, const Lazy& x, const Lazy& y);

  // Reduces the last axis away.
  Lazy Reduce(Reduction, const Lazy&);
  // The sum of x * y over their last axis. They have one rank, and broadcast along the other axes.
  Lazy Product(Lazy x, Lazy y);

  // The table is [batch, outer, entry, inner], the ids are [batch, id], and the result is [batch,
  // outer, id, inner].
  Lazy Gather(const Lazy& table, const Lazy& ids);
  // Combines each row of a matrix into the one of `count` rows that its id names.
  Lazy Segments(Reduction, const Lazy& rows, const Lazy& ids, int64_t count);

  // Returns the buffer of floats that holds just this tensor, which must not be empty.
  int Finish(const Lazy&);
  FusionPlan& plan() { return plan_; }

 private:
  // Changes the modes of each axis of a read, or returns false if it cannot.
  using ChangeAxes = std::function<bool(std::vector<Modes>&, Expression& read, bool is_inner)>;

  const Expression* ReadOf(int buffer, Modes modes);
  bool IsFloatRead(const Lazy&) const;
  // The tensor's stored form, if it has one.
  Lazy Latest(const Lazy&) const;
  // As a read, from wherever it lies or is the cheapest to put.
  Lazy Stored(const Lazy&);
  // As a read of a buffer in row-major order, which allows every view.
  Lazy StoredInRows(const Lazy&);
  Lazy StoredAs(const Lazy&, const Modes&);
  void Store(const Lazy&, const Destination&);

  bool IsSound(const Expression*, int64_t count);
  const Expression* Changed(const Lazy&, const ChangeAxes&);
  Lazy View(const Lazy&, const Dims& dims, bool may_stay_lazy, const ChangeAxes&);
  const Expression* AlongInnerIndex(const Lazy&);
  Lazy Combine(Expression, std::vector<Lazy> operands);
  Lazy ReduceBySlices(Reduction, const Lazy&);
  Lazy ReduceInPieces(Reduction, const Lazy&, int64_t piece);
  Lazy ProductInPieces(const Lazy& x, const Lazy& y);
  Lazy CheckedIds(const Lazy& ids, int64_t least, int64_t limit);

  const Machine& machine_;
  ExpressionPool pool_;
  FusionPlan plan_;
  std::map<std::pair<const Expression*, int64_t>, const Expression*> stored_;
};

inline Lazy Reshaped(const Lazy& x, Dims dims) { return {std::move(dims), x.expression}; }

}  // namespace mkl
