#include "compute/tile_loop.h"

#include <utility>

#include "compute/weights.h"

namespace mkl {

// One thread's run over some of the tiles.
class TileLoop::Task {
 public:
  Task(const Context& context, const TileLoop& loop, void* const* buffers, int64_t number)
      : loop_(loop),
        kernels_(context.kernels<float>()),
        buffers_(buffers),
        number_(number),
        memory_(context.Scratch<float>(loop.scratch_size_ + kSpares * loop.largest_tile_)),
        values_(loop.steps_.size()),
        index_(loop.outer_.size()) {}

  void Run(int64_t tile) {
    MoveTo(tile);
    if (loop_.out_.type != BufferType::kFloat) return CopyIntegers();
    const Strided<float> out = ViewOf(static_cast<float*>(buffers_[loop_.out_.buffer]), loop_.out_);
    const size_t last = loop_.steps_.size() - 1;
    for (size_t i = 0; i <= last; ++i) {
      const Step& step = loop_.steps_[i];
      const bool stores = i == last && CanStore(step, out);
      const Strided<float> own = {memory_ + step.scratch, WidthOf(step), 1};
      values_[i].tile = Compute(i, stores ? out : own);
      if (WidthOf(step) == 1) values_[i].tile.column_stride = 0;
      if (stores) return;
    }
    if (loop_.entries_) return Combine(values_[last].tile, out);
    kernels_.copy(values_[last].tile, out, rows_, columns_);
  }

 private:
  using In = Strided<const float>;
  struct Value {
    In tile;  // its column stride is 0 or 1
    const float* packed_from = nullptr;
    int64_t packed_columns = 0;
  };
  // Each operand of a step may need a tile to be expanded into.
  static constexpr int kSpares = 3;

  // A product goes down the rows first, since they share its packed operand.
  void MoveTo(int64_t tile) {
    auto next = [&](int64_t size) { return std::exchange(tile, tile / size) % size; };
    const Split &rows = loop_.rows_, &columns = loop_.columns_;
    int64_t row = loop_.has_product_ ? next(rows.parts) : 0;
    const Range across = columns[next(columns.parts)];
    if (!loop_.has_product_) row = next(rows.parts);
    const Range down = rows[row];
    first_row_ = down.begin, rows_ = down.size();
    first_column_ = across.begin, columns_ = across.size();
    for (size_t axis = index_.size(); axis-- > 0;) index_[axis] = next(loop_.outer_[axis]);
  }

  int64_t WidthOf(const Step& step) const {
    return step.columns == kChunk ? columns_ : step.columns;
  }

  int64_t OffsetOf(const Place& place, bool follows_chunk) const {
    int64_t offset = place.offset + first_row_ * place.row_stride;
    for (size_t axis = 0; axis < index_.size(); ++axis) {
      offset += index_[axis] * place.outer_strides[axis];
    }
    return offset + (follows_chunk ? first_column_ * place.column_stride : 0);
  }

  template <typename E>
  Strided<E> ViewOf(E* buffer, const Place& place, bool follows_chunk = true) const {
    return {buffer + OffsetOf(place, follows_chunk), place.row_stride, place.column_stride};
  }

  // Calls body(tile) with a tile of the buffer's own type.
  template <typename Body>
  void WithTile(const Place& place, bool follows_chunk, const Body& body) const {
    WithType(place.type, buffers_[place.buffer],
             [&](auto* buffer) { body(ViewOf(buffer, place, follows_chunk)); });
  }

  In FloatsOf(const Step& step) const {
    const auto* buffer = static_cast<const float*>(buffers_[step.place.buffer]);
    return ViewOf(buffer, step.place, step.columns == kChunk);
  }

  bool IsFlat(In tile, int64_t width) const {
    return (tile.column_stride == 1 || width == 1) && (tile.row_stride == width || rows_ == 1);
  }

  // Whether the step can write its result straight to the destination.
  bool CanStore(const Step& step, Strided<float> out) const {
    if (loop_.entries_ || WidthOf(step) != columns_) return false;
    if (step.kind == Expression::kNumber) return false;
    if (step.kind == Expression::kRead) return step.place.column_stride > 1;
    if (step.kind == Expression::kGather) return true;
    if (step.kind == Expression::kProduct) return out.column_stride == 1;
    return IsFlat(out, columns_);
  }

  // The tile without gaps or broadcasts.
  In Flat(In tile, int64_t width, int spare) const {
    if (IsFlat(tile, width)) return {tile.data, width, 1};
    const Strided<float> to = {memory_ + loop_.scratch_size_ + spare * loop_.largest_tile_, width,
                               1};
    kernels_.copy(tile, to, rows_, width);
    return to;
  }

  static bool IsNumber(In tile) { return !tile.row_stride && !tile.column_stride; }

  In Compute(size_t i, Strided<float> out) {
    const Step& step = loop_.steps_[i];
    const int64_t width = WidthOf(step);
    auto operand = [&](int j) { return values_[step.operands[j]].tile; };
    auto flat_or_number = [&](int j) {
      return IsNumber(operand(j)) ? operand(j) : Flat(operand(j), width, j);
    };
    auto inner_rows = [&] {
      return operand(0).column_stride ? operand(0) : Flat(operand(0), step.length, 0);
    };
    switch (step.kind) {
      case Expression::kNumber:
        return {&step.number, 0, 0};
      case Expression::kRead:
        return Read(step, out);
      case Expression::kGather:
        Gather(step, out);
        break;
      case Expression::kMap:
        if (const auto* kind = std::get_if<BinaryKind>(&step.op)) {
          const int64_t lanes = kernels_.tile.width;
          const bool is_long = width >= (width % lanes ? 16 : 4) * lanes;
          auto is_simple = [&](int j) { return IsNumber(operand(j)) || IsFlat(operand(j), width); };
          const bool by_rows = is_long && !(is_simple(0) && is_simple(1));
          auto side = [&](int j) {
            const In tile = by_rows ? operand(j) : flat_or_number(j);
            return BinaryRows<float>::Side{tile.data, tile.row_stride, !tile.column_stride};
          };
          kernels_.binary({*kind, side(0), side(1), out.data, by_rows ? rows_ : 1,
                           by_rows ? width : rows_ * width});
        } else {
          const BinaryRows<float>::Side x = {Flat(operand(0), width, 0).data, 0, false};
          Apply(kernels_, step.op, x, x, out.data, rows_ * width);
        }
        break;
      case Expression::kSelect:
        kernels_.select(Flat(operand(0), width, 0).data, flat_or_number(1), flat_or_number(2),
                        out.data, rows_ * width);
        break;
      case Expression::kReduce: {
        const In in = inner_rows();
        kernels_.reduce_rows(step.reduction, in.data, in.row_stride, rows_, step.length, out.data);
        break;
      }
      case Expression::kProduct:
        Multiply(i, inner_rows(), out);
    }
    return out;
  }

  In Read(const Step& step, Strided<float> out) const {
    const int64_t width = WidthOf(step);
    if (step.place.type == BufferType::kFloat) {
      const In in = FloatsOf(step);
      if (in.column_stride == 0 || in.column_stride == 1) return in;
      kernels_.copy(in, out, rows_, width);
    } else if (step.place.type == BufferType::kRandomMask) {
      Draw(step, out);
    } else {
      WithTile(step.place, step.columns == kChunk,
               [&](auto in) { Convert(in, out, rows_, width); });
    }
    return out;
  }

  // Neighbouring numbers are drawn together, along whichever side of the tile they lie.
  void Draw(const Step& step, Strided<float> out) const {
    constexpr int64_t kPiece = 1024, kWords = 4;  // of one counter
    const auto& mask = *static_cast<const RandomMask*>(buffers_[step.place.buffer]);
    int64_t rows = rows_, columns = WidthOf(step);
    int64_t down = step.place.row_stride, across = step.place.column_stride;
    if (down == 1 && across != 1) {
      std::swap(rows, columns), std::swap(down, across), out = out.Transposed();
    }
    const int64_t first = OffsetOf(step.place, step.columns == kChunk);
    const int64_t piece = across == 1 ? kPiece : 1;
    uint8_t flags[kPiece + kWords];
    for (int64_t r = 0; r < rows; ++r) {
      for (int64_t c = 0; c < columns; c += piece) {
        const int64_t at = first + r * down + c * across, count = std::min(piece, columns - c);
        kernels_.draw_mask(mask, at - at % kWords, at + count, flags);
        Convert(Strided<uint8_t>{flags + at % kWords, 0, 1}, out.At(r, c), 1, count);
      }
    }
  }

  template <typename From, typename To>
  static void Convert(Strided<From> in, Strided<To> out, int64_t rows, int64_t width) {
    constexpr int64_t kRun = 16;  // the compiler makes vector code of a fixed length
    for (int64_t r = 0; r < rows; ++r) {
      int64_t c = 0;
      for (; in.column_stride == 1 && out.column_stride == 1 && c + kRun <= width; c += kRun) {
        std::remove_const_t<From> run[kRun];
        std::copy_n(in.At(r, c).data, kRun, run);
        To* const to = out.At(r, c).data;
        for (int64_t i = 0; i < kRun; ++i) to[i] = run[i];
      }
      for (; c < width; ++c) *out.At(r, c).data = *in.At(r, c).data;
    }
  }

  void CopyIntegers() const {
    const auto out = ViewOf(static_cast<int64_t*>(buffers_[loop_.out_.buffer]), loop_.out_);
    WithTile(loop_.steps_[0].place, true, [&](auto in) { Convert(in, out, rows_, columns_); });
  }

  // The ids have been checked, but their owner may have changed them since.
  void Gather(const Step& step, Strided<float> out) const {
    const In table = FloatsOf(step);
    const int64_t width = WidthOf(step), stride = step.stride;
    const uint64_t last = step.length - 1;
    WithTile(step.ids, step.columns == kChunk, [&](auto ids) {
      auto entry = [=](int64_t id) { return int64_t(std::min<uint64_t>(id, last)) * stride; };
      for (int64_t r = 0; r < rows_; ++r) {
        In from = table.At(r, 0);
        const auto* id = ids.At(r, 0).data;
        if (!ids.column_stride && width > 1) {
          from.data += entry(*id);
          kernels_.copy(from, out.At(r, 0), 1, width);
          continue;
        }
        float* to = out.At(r, 0).data;
        for (int64_t c = 0; c < width; ++c) {
          *to = from.data[entry(*id)];
          to += out.column_stride, from.data += from.column_stride, id += ids.column_stride;
        }
      }
    });
  }

  void Multiply(size_t i, In first, Strided<float> out) {
    const Step& step = loop_.steps_[i];
    const In second = FloatsOf(step);
    const int64_t width = WidthOf(step);
    float* const packed = memory_ + step.packed;
    Value& value = values_[i];
    if (value.packed_from != second.data || value.packed_columns != width) {
      value.packed_from = second.data, value.packed_columns = width;
      Matrix<float>{second.data, step.length, width, step.stride, second.column_stride}.Pack(
          kernels_, packed);
    }
    const MatrixRows<float> rows = {first.data, rows_, step.length, first.row_stride};
    kernels_.product(
        {rows, {packed, width}, 0, width, loop_.depth_block_, out.data, out.row_stride, {}});
  }

  static float Combined(BinaryKind kind, float total, float value) {
    if (kind == BinaryKind::kAdd || value != value) return total + value;
    return kind == BinaryKind::kMaximum ? std::max(total, value) : std::min(total, value);
  }

  void Combine(In values, Strided<float> out) const {
    out.data += number_ * loop_.entries_ * loop_.entry_size_;
    WithTile(loop_.out_ids_, false, [&](auto ids) {
      for (int64_t r = 0; r < rows_; ++r) {
        const int64_t id = *ids.At(r, 0).data;
        if (id < 0 || id >= loop_.entries_) continue;
        const In from = values.At(r, 0);
        float* to = out.At(r, 0).data + id * loop_.entry_size_;
        if (columns_ == 1) {
          *to = Combined(loop_.combine_, *to, *from.data);
        } else {
          kernels_.binary({loop_.combine_,
                           {to, 0, false},
                           {from.data, 0, !from.column_stride},
                           to,
                           1,
                           columns_});
        }
      }
    });
  }

  const TileLoop& loop_;
  const Kernels<float>& kernels_;
  void* const* const buffers_;
  const int64_t number_;
  float* const memory_;
  std::vector<Value> values_;
  Dims index_;  // along each outer axis
  int64_t first_row_ = 0, rows_ = 0, first_column_ = 0, columns_ = 0;
};

void TileLoop::Run(const Context& context, void* const* buffers) const {
  context.tally.Add(Algorithm::kTileLoop);
  context.ParallelFor(tasks_.parts, [&](int64_t number) {
    Task task(context, *this, buffers, number);
    const Range tiles = tasks_[number];
    for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) task.Run(tile);
  });
}

}  // namespace mkl
