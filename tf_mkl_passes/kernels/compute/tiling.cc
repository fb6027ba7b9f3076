#include "compute/tiling.h"

#include <numeric>

namespace mkl {
namespace {

// Shorter rows do not fill a vector, and a smaller tile does not repay its set-up.
constexpr int64_t kLongRow = 8, kLargeTile = 512;

// For each axis, whether any of the expression's reads moves along it.
std::vector<bool> Moves(const Expression* e, const Dims& shape) {
  std::vector<bool> moves(shape.size());
  for (const Modes* view : ViewsOf(e)) {
    const Dims strides = StridesOver(*view, shape);
    for (size_t axis = 0; axis < shape.size(); ++axis) moves[axis] = moves[axis] || strides[axis];
  }
  return moves;
}

// Takes the innermost axis that is long enough, or else the longest.
void ChooseColumn(ExpressionPool& pool, const Dims& innermost_first, const Modes* ids, Tiling& t) {
  const Expression* const given = t.expression;
  for (int axis : innermost_first) {
    if (t.shape[axis] <= t.SizeOf(t.column)) continue;
    if (ids && (axis != innermost_first[0] || t.StrideOf(*ids, axis))) return;
    auto stays = [&](Expression& read, bool is_inner) {
      return !is_inner || t.StrideOf(read.modes, axis) == 0;
    };
    const Expression* turned = given->has_inner_index ? pool.Rewritten(given, stays) : given;
    if (turned) t.expression = turned, t.column = axis;
    if (t.SizeOf(t.column) >= kLongRow) return;
  }
}

void ChooseRow(Dims candidates, const Modes& destination, Tiling& t) {
  auto drop_if = [&](auto test) {
    candidates.erase(std::remove_if(candidates.begin(), candidates.end(), test), candidates.end());
  };
  drop_if([&](int axis) { return axis == t.column; });
  std::vector<const Modes*> crossing;  // the views that are not contiguous along a tile's rows
  if (std::abs(t.StrideOf(destination, t.column)) > 1) crossing.push_back(&destination);
  bool has_product = false;
  for (const auto& [e, is_inner] : PartsOf(t.expression)) {
    if (e->kind == Expression::kProduct) {
      has_product = true;
      drop_if([&, second = e->operands[1]](int axis) { return t.StrideOf(second->modes, axis); });
    } else if (e->kind == Expression::kRead) {
      const int64_t stride = is_inner ? e->inner_stride : t.StrideOf(e->modes, t.column);
      if (std::abs(stride) > 1) crossing.push_back(&e->modes);
    }
  }
  if (candidates.empty()) return;
  t.row = *std::max_element(candidates.begin(), candidates.end(),
                            [&](int a, int b) { return t.shape[a] < t.shape[b]; });
  if (has_product) return;
  auto fills_tile = [&](int axis) { return t.shape[axis] * t.SizeOf(t.column) >= kLargeTile; };
  for (const Modes* view : crossing) {
    for (int axis : candidates) {
      const bool is_long = fills_tile(axis) || t.shape[axis] >= kLongRow;
      if (t.StrideOf(*view, axis) == 1 && is_long) return void(t.row = axis);
    }
  }
  if (fills_tile(candidates[0])) t.row = candidates[0];
}

}  // namespace

bool Tiling::IsEfficient() const {
  for (const auto& [e, is_inner] : PartsOf(expression)) {
    if (!e->IsInner(0)) continue;
    const bool is_product = e->kind == Expression::kProduct;
    const bool computes_first = !is_product || e->operands[0]->kind != Expression::kRead;
    const std::vector<bool> first = Moves(e->operands[0], shape);
    const std::vector<bool> second = Moves(e->operands.back(), shape);
    for (int axis = 0; axis < int(shape.size()); ++axis) {
      if (axis != column && !first[axis] && (computes_first || !second[axis])) return false;
      if (!is_product || first[axis] == second[axis]) continue;
      if (first[axis] && (row == kNone || !first[row])) return false;
      if (second[axis] && !is_inner && (column == kNone || !second[column])) return false;
    }
  }
  return true;
}

std::optional<Tiling> ChooseTiling(ExpressionPool& pool, const Expression* expression,
                                   int64_t count, const Modes& destination, const Modes* ids) {
  std::vector<const Modes*> views = ViewsOf(expression);
  views.push_back(&destination);
  if (ids) views.push_back(ids);
  const std::optional<Dims> shape = CommonShape(views, count);
  if (!shape) return {};
  Tiling tiling = {expression, *shape};
  Dims axes(shape->size());
  std::iota(axes.rbegin(), axes.rend(), 0);
  const Dims strides = StridesOver(destination, *shape);
  auto distance = [&](int axis) { return strides[axis] ? strides[axis] : INT64_MAX; };
  std::stable_sort(axes.begin(), axes.end(),
                   [&](int a, int b) { return distance(a) < distance(b); });
  ChooseColumn(pool, axes, ids, tiling);
  ChooseRow(axes, destination, tiling);
  return tiling;
}

}  // namespace mkl
