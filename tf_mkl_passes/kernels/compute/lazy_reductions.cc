// The operations on lazy tensors that sum over an axis, or that follow ids.
#include <limits>
#include <utility>

#include "compute/lazy_tensors.h"

namespace mkl {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr int64_t kTermsOfAPiece = 1024;

Dims WithoutLast(const Dims& dims) { return {dims.begin(), dims.end() - 1}; }

Lazy AsMatrix(const Lazy& x) { return Reshaped(x, {Count(WithoutLast(x.dims)), x.dims.back()}); }

BinaryKind BinaryOf(Reduction kind) {
  return kind == Reduction::kSum   ? BinaryKind::kAdd
         : kind == Reduction::kMax ? BinaryKind::kMaximum
                                   : BinaryKind::kMinimum;
}

// Whether every read that moves along the inner index skips through memory.
bool Skips(const Expression* e) {
  bool skips = false;
  for (const auto& [part, is_inner] : PartsOf(e)) {
    if (std::abs(part->inner_stride) == 1) return false;
    skips |= part->inner_stride != 0;
  }
  return skips && !e->has_inner_index;
}

}  // namespace

// Makes the last axis the inner index of a new reduction or product. Returns null if a read has no
// single stride along it, or if an inner read moves along it.
const Expression* LazyTensors::AlongInnerIndex(const Lazy& x) {
  return Changed(AsMatrix(x), [](std::vector<Modes>& axes, Expression& read, bool is_inner) {
    if (axes[1].size() != 1 || (is_inner && axes[1][0].stride)) return false;
    if (!is_inner) read.inner_stride = axes[1][0].stride;
    axes.pop_back();
    return true;
  });
}

Lazy LazyTensors::Reduce(Reduction kind, const Lazy& given) {
  constexpr int64_t kLongestRow = 1 << 15;  // since a tile holds whole rows
  const Dims dims = WithoutLast(given.dims);
  const int64_t length = given.dims.back(), count = Count(dims);
  if (!given.expression) {
    return Number(kind == Reduction::kSum   ? 0
                  : kind == Reduction::kMax ? -kInfinity
                                            : kInfinity,
                  dims);
  }
  if (length == 1) return Reshaped(given, dims);
  Expression e = {Expression::kReduce, {}, length};
  e.reduction = kind;
  auto attempt = [&](const Lazy& x) {
    e.operands = {AlongInnerIndex(x)};
    return e.operands[0] && IsSound(pool_.Add(e), count);
  };
  if (!attempt(Latest(given)) && !attempt(Stored(given))) attempt(StoredInRows(Stored(given)));
  if (Skips(e.operands[0])) return ReduceBySlices(kind, given);
  return length > kLongestRow ? ReduceInPieces(kind, given, kLongestRow / 2)
                              : Lazy{dims, pool_.Add(e)};
}

// Combines a few slices along the axis element by element, and then slices of that result. So each
// loop runs along the other axes, where the elements are neighbours.
Lazy LazyTensors::ReduceBySlices(Reduction kind, const Lazy& x) {
  constexpr int64_t kMostSlices = 8;
  std::vector<Lazy> odd_ones;
  Lazy lines = Transpose(AsMatrix(x), {1, 0});
  while (lines.dims[0] > 1) {
    const int64_t length = lines.dims[0], slices = std::min(length, kMostSlices);
    const int64_t each = length / slices;
    for (int64_t i = slices * each; i < length; ++i) odd_ones.push_back(Slice(lines, 0, i, 1));
    Lazy total = Slice(lines, 0, 0, each);
    for (int64_t i = 1; i < slices; ++i) {
      total = Map(BinaryOf(kind), {total, Slice(lines, 0, i * each, each)});
    }
    lines = each > 1 ? StoredInRows(total) : total;
  }
  for (const Lazy& line : odd_ones) lines = Map(BinaryOf(kind), {lines, line});
  return Reshaped(lines, WithoutLast(x.dims));
}

Lazy LazyTensors::ReduceInPieces(Reduction kind, const Lazy& x, int64_t piece) {
  const Lazy matrix = AsMatrix(x);
  const int64_t rows = matrix.dims[0], length = matrix.dims[1], whole = length / piece * piece;
  const Lazy pieces = Reshaped(Slice(matrix, 1, 0, whole), {rows, whole / piece, piece});
  const Lazy first = Stored(Reduce(kind, Stored(Reduce(kind, pieces))));
  const Lazy rest = Reduce(kind, Slice(matrix, 1, whole, length - whole));
  return Reshaped(Map(BinaryOf(kind), {first, rest}), WithoutLast(x.dims));
}

Lazy LazyTensors::Product(Lazy x, Lazy y) {
  constexpr int64_t kRepaysPacking = 256;  // multiplications
  const Dims whole = Broadcast(x.dims, y.dims), dims = WithoutLast(whole);
  if (Count(whole) == 0) return Number(0, dims);
  const int64_t length = whole.back(), count = Count(dims);
  const int64_t rows = Count(whole) / Count(y.dims), columns = Count(whole) / Count(x.dims);
  x = Latest(Floats(x)), y = Latest(Floats(y));
  if (columns == 1 && rows > 1) return Product(y, x);
  // A vector's product needs no packing, which still pays for a matrix that skips but fits in L2.
  const bool fits = length * columns * int64_t(sizeof(float)) <= machine_.caches.l2;
  const Expression* const matrix = rows == 1 && fits ? AlongInnerIndex(y) : nullptr;
  const bool packs = rows > 1 || (matrix && Skips(matrix));
  if (!packs || length == 1 || length * rows * columns < kRepaysPacking) {
    return Reduce(Reduction::kSum, Map(BinaryKind::kMul, {x, y}));
  }
  // A small result of many terms has too few tiles for the threads, and they would leave the cache.
  if (length > 4 * kTermsOfAPiece && rows * columns < kTermsOfAPiece * (rows + columns) / 4) {
    return ProductInPieces(x, y);
  }
  if (!x.expression->has_inner_index && y.expression->has_inner_index) std::swap(x, y);
  // An operand over the result's shape, with the last axis as its inner index.
  auto operand = [&](const Lazy& value) -> const Expression* {
    const Lazy inner = {WithoutLast(value.dims), AlongInnerIndex(value)};
    return !inner.expression ? nullptr
                             : Changed(inner, [&](std::vector<Modes>& axes, Expression&, bool) {
                                 for (size_t i = 0; i < dims.size(); ++i) {
                                   if (inner.dims[i] != dims[i]) axes[i] = {{dims[i], 0}};
                                 }
                                 return true;
                               });
  };
  const Expression* result = nullptr;
  auto attempt = [&](const Lazy& left, const Lazy& right) {
    const Expression *first = operand(left), *second = operand(right);
    if (!first || !second) return false;
    Expression read = *second;
    const int64_t stride = std::exchange(read.inner_stride, 0);
    result = pool_.Add({Expression::kProduct, {first, pool_.Add(read)}, length, stride});
    return IsSound(result, count);
  };
  y = Stored(y);
  // A large second operand is taken in parts, each of which would transpose the first again.
  if (!fits) {
    if (const Expression* first = AlongInnerIndex(x); first && Skips(first)) x = StoredInRows(x);
  }
  if (!(x.expression->has_inner_index && attempt(x, y)) && !attempt(Stored(x), y)) {
    attempt(StoredInRows(Stored(x)), StoredInRows(y));
  }
  return {dims, result};
}

Lazy LazyTensors::ProductInPieces(const Lazy& x, const Lazy& y) {
  const int64_t length = x.dims.back(), pieces = length / kTermsOfAPiece;
  const int64_t whole = pieces * kTermsOfAPiece;
  const size_t last = x.dims.size() - 1;
  auto in_pieces = [&](const Lazy& operand) {
    Lazy part = Slice(operand, last, 0, whole);
    part.dims.back() = pieces, part.dims.push_back(kTermsOfAPiece);
    return part;
  };
  auto rest = [&](const Lazy& operand) { return Slice(operand, last, whole, length - whole); };
  const Lazy sum = Reduce(Reduction::kSum, Stored(Product(in_pieces(x), in_pieces(y))));
  return Map(BinaryKind::kAdd, {sum, Product(rest(x), rest(y))});
}

Lazy LazyTensors::CheckedIds(const Lazy& ids, int64_t least, int64_t limit) {
  const Expression* read = ids.expression;
  MKL_REQUIRE(read->kind == Expression::kRead && !IsFloatRead(ids), "Ids must be integers");
  plan_.Add(IdCheck{read->buffer, read->offset, read->modes, least, limit});
  return ids;
}

Lazy LazyTensors::Gather(const Lazy& given, const Lazy& ids) {
  const Dims dims = {given.dims[0], given.dims[1], ids.dims[1], given.dims[3]};
  const int64_t count = Count(dims), length = given.dims[2];
  if (count == 0) return {dims};
  MKL_REQUIRE(length > 0, "Cannot gather from a table that has no entries");
  CheckedIds(ids, 0, length);
  Expression e = {Expression::kGather, {}, length};
  auto attempt = [&](const Lazy& table, const Lazy& entries) {
    e.operands = {Changed(table,
                          [&](std::vector<Modes>& axes, Expression&, bool) {
                            if (axes[2].size() > 1) return false;
                            e.stride = axes[2].empty() ? 0 : axes[2][0].stride;
                            axes[2] = {{dims[2], 0}};
                            return true;
                          }),
                  BroadcastTo(Reshaped(entries, {dims[0], 1, dims[2], 1}), dims).expression};
    return e.operands[0] && IsSound(pool_.Add(e), count);
  };
  const Lazy table = Stored(Floats(given));
  if (!attempt(table, ids)) attempt(StoredInRows(table), StoredInRows(ids));
  return {dims, pool_.Add(e)};
}

Lazy LazyTensors::Segments(Reduction kind, const Lazy& given, const Lazy& ids, int64_t count) {
  constexpr float kLargest = std::numeric_limits<float>::max();
  const float start = kind == Reduction::kSum ? 0 : kind == Reduction::kMax ? -kLargest : kLargest;
  const int64_t rows = given.dims[0], width = given.dims[1];
  if (!given.expression) return Number(start, {count, width});
  const Lazy entries = StoredInRows(CheckedIds(ids, INT64_MIN, count));
  if (count == 0) return {{count, width}};
  // Each thread takes some rows by itself, if there are enough of them to repay combining the
  // parts.
  const int64_t most = std::clamp<int64_t>(rows / count / 2, 1, machine_.threads);
  const int64_t tasks = TasksWorth(1.0 * rows * width * kElementWork, most);
  const Dims dims = {tasks, count, width};
  const int buffer = plan_.AddBuffer(BufferType::kFloat, Count(dims));
  Store(Number(start, dims), {buffer, 0, Contiguous(Count(dims))});
  Store(Latest(given), {buffer, 0, Simplified({{rows, 0}, {width, 1}}),
                        BroadcastTo(Reshaped(entries, {rows, 1}), given.dims).expression,
                        BinaryOf(kind), count, width, tasks});
  const Lazy parts = {dims, ReadOf(buffer, Contiguous(Count(dims)))};
  Lazy total = Slice(parts, 0, 0, 1);
  for (int64_t i = 1; i < tasks; ++i) total = Map(BinaryOf(kind), {total, Slice(parts, 0, i, 1)});
  return Reshaped(total, {count, width});
}

}  // namespace mkl
