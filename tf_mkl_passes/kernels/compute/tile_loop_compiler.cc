// Turns an expression into the steps of a loop, and sizes the loop's tiles, tasks and memory.
#include "compute/plan.h"
#include "compute/tile_loop.h"

namespace mkl {

class TileLoop::Compiler {
 public:
  Compiler(TileLoop& loop, const Machine& machine, const std::vector<BufferType>& types,
           const Tiling& tiling)
      : loop_(loop),
        machine_(machine),
        tile_(TileFor(machine.isa, kTypeOf<float>)),
        types_(types),
        tiling_(tiling),
        parts_(PartsOf(tiling.expression)) {}

  void Compile(const Destination& to) {
    OrderOuterAxes();
    loop_.out_ = PlaceOf(to.buffer, to.offset, to.modes);
    if (to.ids) loop_.out_ids_ = PlaceOf(*to.ids, kOutside);
    CutTiles();
    StepOf(tiling_.expression, kOutside);
    PlanMemory();
    const int64_t tiles = Count(loop_.outer_) * loop_.rows_.parts * loop_.columns_.parts;
    // A task packs a product's second operand again, so products get few tasks.
    const int64_t most = machine_.threads * (loop_.has_product_ ? 2 : kTasksPerThread / 2);
    loop_.tasks_ = {tiles, std::min(tiles, to.ids ? to.tasks : TasksWorth(Work(tiles), most))};
  }

 private:
  // In place of an inner index's length, for what is not an inner part.
  static constexpr int64_t kOutside = 0;

  // The axes along which no product's second operand moves go last, so that it stays packed.
  void OrderOuterAxes() {
    for (int axis = 0; axis < int(tiling_.shape.size()); ++axis) {
      if (axis != tiling_.row && axis != tiling_.column) outer_axes_.push_back(axis);
    }
    for (const auto& [e, is_inner] : parts_) {
      if (e->kind != Expression::kProduct) continue;
      loop_.has_product_ = true;
      const Modes& second = e->operands[1]->modes;
      std::stable_partition(outer_axes_.begin(), outer_axes_.end(),
                            [&](int axis) { return tiling_.StrideOf(second, axis) != 0; });
    }
    for (int axis : outer_axes_) loop_.outer_.push_back(tiling_.shape[axis]);
  }

  void CutTiles() {
    constexpr int64_t kLine = kCacheLine / sizeof(float);
    // A few tiles are alive at a time, and should stay in L1.
    constexpr int64_t kSmallestCache = 16 << 10;  // for a CPU that does not tell its own
    const int64_t area = std::max<int64_t>(machine_.caches.l1, kSmallestCache) / sizeof(float) / 4;
    const int64_t rows = tiling_.SizeOf(tiling_.row), columns = tiling_.SizeOf(tiling_.column);
    int64_t longest_inner = 1;
    bool needs_whole_rows = false, transposes = std::abs(loop_.out_.column_stride) > 1;
    for (const auto& [e, is_inner] : parts_) {
      if (e->kind == Expression::kRead) {
        transposes |= std::abs(PlaceOf(*e, is_inner).column_stride) > 1;
      } else if (e->IsInner(0)) {
        longest_inner = std::max(longest_inner, e->length);
        needs_whole_rows |=
            e->kind == Expression::kReduce || e->operands[0]->kind != Expression::kRead;
      }
    }
    // A transposing tile has enough rows to use up each cache line that it touches.
    const int64_t fewest_rows = std::min(rows, transposes ? kLine : 1);
    int64_t width = area / fewest_rows;
    if (loop_.has_product_) {  // the packed operand should stay in L2
      const int64_t room = machine_.caches.l2 / sizeof(float) / 2;
      width = std::clamp(room / longest_inner, std::max(tile_.panel, 4 * kLine), area / 4);
    }
    loop_.columns_ = {columns, needs_whole_rows ? 1 : DivUp(columns, RoundUp(width, tile_.panel)),
                      tile_.panel};
    const int64_t widest = std::max(loop_.columns_.largest(), longest_inner);
    int64_t height = std::max(fewest_rows, area / widest);
    if (loop_.has_product_) {  // past L1, tall tiles repay reading the packed operand
      height = widest > area / 8 ? 8 * tile_.rows : std::max(4 * tile_.rows, 2 * area / widest);
    }
    const int64_t unit = loop_.has_product_ ? tile_.rows : 1;
    loop_.rows_ = {rows, DivUp(rows, RoundUp(height, unit)), unit};
  }

  Place PlaceOf(int buffer, int64_t offset, const Modes& modes) const {
    Place place = {buffer, types_[buffer], offset, tiling_.StrideOf(modes, tiling_.row),
                   tiling_.StrideOf(modes, tiling_.column)};
    const Dims strides = StridesOver(modes, tiling_.shape);
    for (int axis : outer_axes_) place.outer_strides.push_back(strides[axis]);
    return place;
  }

  // An inner part's tile has a column for each value of the inner index.
  Place PlaceOf(const Expression& read, int64_t inner_length) const {
    Place place = PlaceOf(read.buffer, read.offset, read.modes);
    if (inner_length != kOutside) place.column_stride = read.inner_stride;
    return place;
  }

  int StepOf(const Expression* e, int64_t inner_length) {
    const auto* activation = std::get_if<Activation>(&e->op);
    if (e->kind == Expression::kMap && activation && activation->kind == Activation::kNone) {
      return StepOf(e->operands[0], inner_length);  // a read converts its integers by itself
    }
    if (const auto found = done_.find({e, inner_length}); found != done_.end())
      return found->second;
    Step step = {e->kind, {}, {}, {}, e->length, e->stride, e->number, e->op, e->reduction, 1};
    bool varies = false;
    if (e->kind == Expression::kRead) {
      step.place = PlaceOf(*e, inner_length);
    } else if (e->kind == Expression::kGather) {
      step.place = PlaceOf(*e->operands[0], inner_length);
      step.ids = PlaceOf(*e->operands[1], inner_length);
    } else if (e->IsInner(0)) {
      step.operands.assign(1, StepOf(e->operands[0], e->length));
      if (e->kind == Expression::kProduct) step.place = PlaceOf(*e->operands[1], inner_length);
    } else {
      for (const Expression* operand : e->operands) {
        varies |=
            loop_.steps_[step.operands.emplace_back(StepOf(operand, inner_length))].columns != 1;
      }
    }
    if (varies || step.place.column_stride || step.ids.column_stride) {
      const Split& all = loop_.columns_;
      step.columns = inner_length != kOutside ? inner_length : all.parts > 1 ? kChunk : all.size;
    }
    // A value that a reduction reads is often the same as one that is combined with its result.
    const auto [known, is_new] = by_key_.try_emplace(KeyOf(step), loop_.steps_.size());
    if (is_new) loop_.steps_.push_back(std::move(step));
    return done_[{e, inner_length}] = known->second;
  }

  static Dims KeyOf(const Step& step) {
    Dims key = {step.kind, step.length, step.stride, int(step.reduction), step.columns};
    AppendToKey(step.op, key);
    AppendToKey(Activation{Activation::kNone, step.number}, key);
    key.insert(key.end(), step.operands.begin(), step.operands.end());
    for (const Place* place : {&step.place, &step.ids}) {
      key.insert(key.end(),
                 {place->buffer, place->offset, place->row_stride, place->column_stride});
      key.insert(key.end(), place->outer_strides.begin(), place->outer_strides.end());
    }
    return key;
  }

  int64_t WidthOf(const Step& step) const {
    return step.columns == kChunk ? loop_.columns_.largest() : step.columns;
  }

  // A step takes over the memory of a value that is no longer needed, which is still in the cache.
  void PlanMemory() {
    std::vector<Step>& steps = loop_.steps_;
    auto aligned = [](int64_t size) { return RoundUp(size, kCacheLine / sizeof(float)); };
    auto size_of = [&](int64_t width) { return aligned(loop_.rows_.largest() * width); };
    auto allocate = [&](int64_t size) { return (loop_.scratch_size_ += size) - size; };
    Dims last_use(steps.size(), -1);
    for (size_t i = 0; i < steps.size(); ++i) {
      for (int operand : steps[i].operands) last_use[operand] = i;
    }
    std::map<int64_t, Dims> free_by_width;
    for (int64_t i = 0; i < int64_t(steps.size()); ++i) {
      Step& step = steps[i];
      auto release_operands = [&] {
        for (int operand : step.operands) {
          if (last_use[operand] != i) continue;
          last_use[operand] = -1;
          free_by_width[WidthOf(steps[operand])].push_back(steps[operand].scratch);
        }
      };
      const bool is_in_place = step.kind == Expression::kMap || step.kind == Expression::kSelect;
      if (is_in_place) release_operands();
      Dims& free = free_by_width[WidthOf(step)];
      if (free.empty()) free.push_back(allocate(size_of(WidthOf(step))));
      step.scratch = free.back();
      free.pop_back();
      release_operands();
      const int64_t inner = step.operands.empty() ? 0 : step.length;
      loop_.largest_tile_ = std::max(loop_.largest_tile_, size_of(std::max(WidthOf(step), inner)));
      if (step.kind == Expression::kProduct) {
        step.packed = allocate(aligned(RoundUp(WidthOf(step), tile_.width) * step.length));
      }
    }
  }

  double Work(int64_t tiles) const {
    double row = loop_.columns_.largest() * kElementWork / 2;
    for (const Step& step : loop_.steps_) {
      row += WidthOf(step) * (step.kind == Expression::kProduct ? step.length : kElementWork / 2);
    }
    return row * loop_.rows_.largest() * tiles;
  }

  TileLoop& loop_;
  const Machine& machine_;
  const Tile tile_;
  const std::vector<BufferType>& types_;
  const Tiling& tiling_;
  const std::vector<Part> parts_;
  std::vector<int> outer_axes_;
  std::map<std::pair<const Expression*, int64_t>, int> done_;
  std::map<Dims, int> by_key_;
};

TileLoop::TileLoop(const Machine& machine, const std::vector<BufferType>& types,
                   const Tiling& tiling, const Destination& to)
    : combine_(to.combine),
      entries_(to.entries),
      entry_size_(to.entry_size),
      depth_block_(PlanProduct(machine, kTypeOf<float>, {1, 1, 1}).depth_block) {
  Compiler(*this, machine, types, tiling).Compile(to);
}

std::vector<int> TileLoop::Buffers() const {
  std::vector<int> buffers = {out_.buffer, out_ids_.buffer};
  for (const Step& step : steps_)
    buffers.insert(buffers.end(), {step.place.buffer, step.ids.buffer});
  buffers.erase(std::remove(buffers.begin(), buffers.end(), -1), buffers.end());
  return buffers;
}

}  // namespace mkl
