#include "compute/expression.h"

#include <cstring>
#include <set>
#include <utility>

namespace mkl {
namespace {

int64_t BitsOf(float number) {
  int32_t bits;
  std::memcpy(&bits, &number, sizeof bits);
  return bits;
}

}  // namespace

void AppendToKey(const ElementwiseOp& op, Dims& key) {
  key.push_back(op.index());
  if (const auto* binary = std::get_if<BinaryKind>(&op)) key.push_back(int(*binary));
  if (const auto* unary = std::get_if<UnaryKind>(&op)) key.push_back(int(*unary));
  if (const auto* activation = std::get_if<Activation>(&op)) {
    key.insert(key.end(), {activation->kind, BitsOf(activation->alpha)});
  }
}

std::vector<Part> PartsOf(const Expression* whole) {
  std::vector<Part> parts;
  std::set<std::pair<const Expression*, bool>> seen;
  auto visit = [&](auto& self, const Expression* e, bool is_inner) -> void {
    if (!seen.emplace(e, is_inner).second) return;
    for (size_t i = 0; i < e->operands.size(); ++i) {
      self(self, e->operands[i], is_inner || e->IsInner(i));
    }
    parts.push_back({e, is_inner});
  };
  visit(visit, whole, false);
  return parts;
}

std::vector<const Modes*> ViewsOf(const Expression* whole) {
  std::vector<const Modes*> views;
  for (const auto& [e, is_inner] : PartsOf(whole)) {
    if (e->kind == Expression::kRead) views.push_back(&e->modes);
  }
  return views;
}

const Expression* ExpressionPool::Add(Expression e) {
  Dims key = {e.kind,   e.length,       e.stride,         e.buffer,
              e.offset, e.inner_stride, BitsOf(e.number), int(e.reduction)};
  AppendToKey(e.op, key);
  for (const Mode& mode : e.modes) key.insert(key.end(), {mode.size, mode.stride});
  e.has_inner_index = e.IsInner(0);
  for (const Expression* operand : e.operands) {
    key.push_back(reinterpret_cast<intptr_t>(operand));
    e.has_inner_index |= operand->has_inner_index;
  }
  return &by_key_.try_emplace(std::move(key), std::move(e)).first->second;
}

const Expression* ExpressionPool::Rewritten(const Expression* whole, const ChangeRead& change) {
  std::map<std::pair<const Expression*, bool>, const Expression*> done;
  auto rewrite = [&](auto& self, const Expression* e, bool is_inner) -> const Expression* {
    if (const auto found = done.find({e, is_inner}); found != done.end()) return found->second;
    auto attempt = [&](Expression copy) -> const Expression* {
      if (copy.kind == Expression::kRead && !change(copy, is_inner)) return nullptr;
      for (size_t i = 0; i < copy.operands.size(); ++i) {
        copy.operands[i] = self(self, copy.operands[i], is_inner || copy.IsInner(i));
        if (!copy.operands[i]) return nullptr;
      }
      return Add(std::move(copy));
    };
    const Expression* result = attempt(*e);
    if (!result && !is_inner && e->kind == Expression::kProduct &&
        e->operands[0]->kind == Expression::kRead) {
      Expression swapped = *e, first = *e->operands[1], second = *e->operands[0];
      first.inner_stride = std::exchange(swapped.stride, std::exchange(second.inner_stride, 0));
      swapped.operands = {Add(first), Add(second)};
      result = attempt(swapped);
    }
    return done[{e, is_inner}] = result;
  };
  return rewrite(rewrite, whole, false);
}

}  // namespace mkl
