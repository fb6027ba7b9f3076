// Storing lazy tensors, their views, and element-wise ops.
#include "compute/lazy_tensors.h"

#include <numeric>

namespace mkl {
namespace {

// A larger expression takes long to plan, and its tiles leave the cache.
constexpr size_t kMostParts = 256;

bool IsRead(const Lazy& x) { return x.expression->kind == Expression::kRead; }

}  // namespace

const Expression* LazyTensors::ReadOf(int buffer, Modes modes) {
  Expression read = {Expression::kRead};
  read.buffer = buffer, read.modes = std::move(modes);
  return pool_.Add(std::move(read));
}

Lazy LazyTensors::Input(BufferType type, const Dims& dims) {
  const int64_t count = Count(dims);
  const int buffer = plan_.AddBuffer(type, count);
  return {dims, count ? ReadOf(buffer, Contiguous(count)) : nullptr};
}

Lazy LazyTensors::Number(float number, const Dims& dims) {
  Expression e = {Expression::kNumber};
  e.number = number;
  return {dims, Count(dims) ? pool_.Add(e) : nullptr};
}

Lazy LazyTensors::Mask(const Dims& dims, const Lazy& key, const Lazy& counter, const Lazy& rate) {
  auto buffer_of = [&](const Lazy& x) {
    MKL_REQUIRE(IsRead(x) && plan_.types[x.expression->buffer] == BufferType::kUint64 &&
                    plan_.sizes[x.expression->buffer] == Count(x.dims),
                "A generator's state must be an input of the fusion");
    return x.expression->buffer;
  };
  const int64_t count = Count(dims);
  if (count == 0) return {dims};
  const int mask =
      plan_.AddBuffer(BufferType::kRandomMask, DivUp(sizeof(RandomMask), sizeof(int64_t)));
  plan_.Add(MaskSetup{mask, buffer_of(key), buffer_of(counter), Finish(rate)});
  return Floats({dims, ReadOf(mask, Contiguous(count))});
}

bool LazyTensors::IsFloatRead(const Lazy& x) const {
  return IsRead(x) && plan_.types[x.expression->buffer] == BufferType::kFloat;
}

Lazy LazyTensors::Floats(const Lazy& x) {
  if (!x.expression || !IsRead(x) || IsFloatRead(x)) return x;
  Expression identity = {Expression::kMap, {x.expression}};
  identity.op = Activation{};
  return {x.dims, pool_.Add(identity)};
}

Lazy LazyTensors::Latest(const Lazy& x) const {
  const auto found = stored_.find({x.expression, Count(x.dims)});
  return found == stored_.end() ? x : Lazy{x.dims, found->second};
}

void LazyTensors::Store(const Lazy& x, const Destination& to) {
  auto tile = [&](const Lazy& value) {
    return ChooseTiling(pool_, value.expression, Count(x.dims), to.modes,
                        to.ids ? &to.ids->modes : nullptr);
  };
  std::optional<Tiling> tiling = tile(x);
  // Every expression has an efficient tiling for a contiguous destination.
  const bool is_contiguous = to.modes.size() <= 1 && !to.ids;
  if (!tiling || (!is_contiguous && !tiling->IsEfficient())) tiling = tile(StoredInRows(x));
  plan_.Add(TileLoop(machine_, plan_.types, tiling.value(), to));
}

Lazy LazyTensors::StoredAs(const Lazy& x, const Modes& modes) {
  const int64_t count = Count(x.dims);
  const bool is_integer = IsRead(x) && !IsFloatRead(x);
  const Destination to = {
      plan_.AddBuffer(is_integer ? BufferType::kInt64 : BufferType::kFloat, count), 0, modes};
  const Tiling tiling = ChooseTiling(pool_, x.expression, count, modes).value();
  plan_.Add(TileLoop(machine_, plan_.types, tiling, to));
  return {x.dims, stored_[{x.expression, count}] = ReadOf(to.buffer, modes)};
}

Lazy LazyTensors::StoredInRows(const Lazy& given) {
  const Lazy x = Latest(given);
  const Modes& modes = x.expression->modes;
  const bool is_done = IsRead(x) && (modes.empty() || (modes.size() == 1 && modes[0].stride == 1));
  return is_done ? x : StoredAs(x, Contiguous(Count(x.dims)));
}

// A product is stored as the matrices that it computes, whatever the order of its axes.
Lazy LazyTensors::Stored(const Lazy& given) {
  const Lazy x = Latest(given);
  if (IsRead(x)) return x;
  if (!x.expression->has_inner_index) return StoredInRows(x);
  const int64_t count = Count(x.dims);
  const Tiling tiling = ChooseTiling(pool_, x.expression, count, Contiguous(count)).value();
  if (tiling.column == Tiling::kNone || tiling.column + 1 == int(tiling.shape.size())) {
    return StoredInRows(x);
  }
  Dims order(tiling.shape.size());
  std::iota(order.begin(), order.end(), 0);
  for (int last : {tiling.row, tiling.column}) {
    std::stable_partition(order.begin(), order.end(), [=](int axis) { return axis != last; });
  }
  return StoredAs(x, StoredInOrder(tiling.shape, order));
}

int LazyTensors::Finish(const Lazy& given) {
  const Lazy x = StoredInRows(Floats(Latest(given)));
  const int64_t count = Count(x.dims);
  const bool is_whole = plan_.sizes[x.expression->buffer] == count;
  return (is_whole ? x : StoredAs(x, Contiguous(count))).expression->buffer;
}

// Whether one loop can compute the expression, and without waste.
bool LazyTensors::IsSound(const Expression* e, int64_t count) {
  if (!e || PartsOf(e).size() > kMostParts) return false;
  if (!e->has_inner_index) return CommonShape(ViewsOf(e), count).has_value();
  const std::optional<Tiling> tiling = ChooseTiling(pool_, e, count, Contiguous(count));
  return tiling && tiling->IsEfficient();
}

const Expression* LazyTensors::Changed(const Lazy& x, const ChangeAxes& change) {
  return pool_.Rewritten(x.expression, [&](Expression& read, bool is_inner) {
    std::optional<std::vector<Modes>> axes = ByAxis(read.modes, x.dims);
    if (!axes || !change(*axes, read, is_inner)) return false;
    read.modes = Joined(*axes);
    return true;
  });
}

Lazy LazyTensors::View(const Lazy& given, const Dims& dims, bool may_stay_lazy,
                       const ChangeAxes& change) {
  const int64_t count = Count(dims);
  if (count == 0) return {dims};
  const Lazy x = Latest(given);
  if (may_stay_lazy) {
    if (const Expression* e = Changed(x, change); IsSound(e, count)) return {dims, e};
  }
  const Expression* e = Changed(Stored(x), change);
  return {dims, e ? e : Changed(StoredInRows(Stored(x)), change)};
}

Lazy LazyTensors::Transpose(const Lazy& x, const Dims& order) {
  Dims dims, moved;
  for (int64_t axis : order) {
    if (dims.emplace_back(x.dims[axis]) != 1) moved.push_back(axis);
  }
  if (std::is_sorted(moved.begin(), moved.end())) return Reshaped(x, dims);
  // Axes that stay neighbours count as one, so that a mode may straddle them.
  Dims starts, sizes;
  std::vector<size_t> groups;
  for (size_t i = 0; i < moved.size(); ++i) {
    auto is_between = [&](int64_t axis) { return axis > moved[i - 1] && axis < moved[i]; };
    if (i == 0 || moved[i] < moved[i - 1] || std::any_of(moved.begin(), moved.end(), is_between)) {
      starts.push_back(moved[i]), sizes.push_back(1);
    }
    sizes.back() *= x.dims[moved[i]];
  }
  Dims grouped(starts.size());
  for (size_t i = 0; i < starts.size(); ++i) {
    auto is_earlier = [&](int64_t start) { return start < starts[i]; };
    grouped[groups.emplace_back(std::count_if(starts.begin(), starts.end(), is_earlier))] =
        sizes[i];
  }
  return View(Reshaped(x, grouped), dims, true, [&](std::vector<Modes>& axes, Expression&, bool) {
    const std::vector<Modes> before = axes;
    for (size_t i = 0; i < groups.size(); ++i) axes[i] = before[groups[i]];
    return true;
  });
}

Lazy LazyTensors::Slice(const Lazy& x, size_t axis, int64_t first, int64_t count, int64_t step) {
  if (count == x.dims[axis] && (step == 1 || count <= 1)) return x;
  Dims dims = x.dims;
  dims[axis] = count;
  if (Count(dims) == 0) return {dims};
  const auto at = x.dims.begin() + axis;
  const Dims around = {Count({x.dims.begin(), at}), *at, Count({at + 1, x.dims.end()})};
  auto cut = [&](std::vector<Modes>& axes, Expression& read, bool) {
    Mode& outer = axes[1][0];
    const int64_t unit = *at / outer.size;
    if (unit > 1 && (step != 1 || first % unit || count % unit)) return false;
    read.offset += first / unit * outer.stride;
    outer = {count / unit, count > 1 ? outer.stride * step : 0};
    return true;
  };
  return View(Reshaped(x, around), dims, !x.expression->has_inner_index, cut);
}

// What is broadcast is stored first, unless a tile computes it once for each of its rows.
Lazy LazyTensors::BroadcastTo(const Lazy& x, const Dims& dims) {
  if (Count(dims) == Count(x.dims)) return Reshaped(x, dims);
  if (Count(dims) == 0) return {dims};
  const Dims own = WithRank(x.dims, dims.size());
  Dims from = {1}, to = {1};  // neighbours that are both widened, or both not, count as one
  for (size_t axis = 0; axis < dims.size(); ++axis) {
    if (dims[axis] == 1) continue;
    if ((own[axis] == dims[axis]) != (from.back() == to.back())) from.push_back(1), to.push_back(1);
    from.back() *= own[axis], to.back() *= dims[axis];
  }
  const bool may_stay_lazy = x.expression->operands.empty() || x.expression->has_inner_index;
  return View(Reshaped(x, from), dims, may_stay_lazy,
              [&](std::vector<Modes>& axes, Expression&, bool) {
                for (size_t i = 0; i < to.size(); ++i) {
                  if (from[i] != to[i]) axes[i].assign(1, {to[i], 0});
                }
                return true;
              });
}

Lazy LazyTensors::Assemble(const Dims& dims, const std::vector<std::pair<Lazy, Dims>>& pieces) {
  const int64_t count = Count(dims);
  if (count == 0) return {dims};
  for (const auto& [piece, start] : pieces) {
    if (piece.dims == dims) return piece;
  }
  const int buffer = plan_.AddBuffer(BufferType::kFloat, count);
  for (const auto& [piece, start] : pieces) {
    if (!piece.expression) continue;
    Destination to = {buffer, 0, Modes(dims.size())};
    for (int64_t axis = dims.size(), stride = 1; axis-- > 0; stride *= dims[axis]) {
      to.offset += start[axis] * stride;
      to.modes[axis] = {piece.dims[axis], stride};
    }
    to.modes = Simplified(to.modes);
    Store(Latest(piece), to);
  }
  return {dims, ReadOf(buffer, Contiguous(count))};
}

// Stores ever more of the operands, until one loop can combine them.
Lazy LazyTensors::Combine(Expression e, std::vector<Lazy> operands) {
  Dims dims;
  for (const Lazy& operand : operands) dims = Broadcast(dims, operand.dims);
  const int64_t count = Count(dims);
  if (count == 0) return {dims};
  auto attempt = [&] {
    e.operands.clear();
    for (const Lazy& x : operands) e.operands.push_back(BroadcastTo(Latest(x), dims).expression);
    const Expression* result = pool_.Add(e);
    return IsSound(result, count) ? result : nullptr;
  };
  const Expression* result = attempt();
  for (auto x = operands.rbegin(); !result && x != operands.rend(); ++x) {
    if (x->expression->operands.empty()) continue;
    *x = Stored(*x);
    result = attempt();
  }
  for (auto x = operands.rbegin(); !result && x != operands.rend(); ++x) {
    *x = StoredInRows(BroadcastTo(*x, dims));
    result = attempt();
  }
  return {dims, result};
}

Lazy LazyTensors::Map(const ElementwiseOp& op, const std::vector<Lazy>& operands) {
  Expression map = {Expression::kMap};
  map.op = op;
  return Combine(map, operands);
}

Lazy LazyTensors::Select(const Lazy& condition, const Lazy& x, const Lazy& y) {
  return Combine({Expression::kSelect}, {condition, x, y});
}

}  // namespace mkl
