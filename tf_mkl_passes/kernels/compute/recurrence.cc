#include "compute/recurrence.h"

#include <numeric>
#include <utility>

namespace mkl {
namespace {

using Instruction = Cell::Instruction;

// The values that an instruction reads.
Dims Operands(const Instruction& i) {
  if (i.kind == Instruction::kSelect) return {i.a, i.b, i.c};
  if (i.kind == Instruction::kConcat) return {i.a, i.b};
  const bool binary =
      i.kind == Instruction::kElementwise && std::holds_alternative<BinaryKind>(i.op);
  return binary ? Dims{i.a, i.b} : Dims{i.a};
}

int64_t Common(int64_t a, int64_t b) { return Broadcast({a}, {b})[0]; }

// Runs some rows of the batch through all the time steps.
template <typename T>
class Rows {
 public:
  Rows(const Context& context, const RecurrencePlan& plan, const Recurrence<T>& r,
       const std::vector<Array<const T>>& packed, Range rows)
      : context_(context),
        kernels_(context.kernels<T>()),
        plan_(plan),
        r_(r),
        packed_(packed),
        rows_(rows),
        views_(r.widths.size()) {
    // A state has two buffers, since its next value may be read from another state.
    auto size = [&](int64_t value) {
      return RoundUp(rows.size() * r.widths[value], kCacheLine / sizeof(T));
    };
    const int64_t states = r.cell.states, first = r.cell.sequences, values = r.widths.size();
    Dims sizes;
    for (int64_t i = 0; i < values; ++i) {
      const bool is_state = i >= first && i < first + states;
      const bool is_computed =
          i >= r.cell.inputs() &&
          r.cell.instructions[i - r.cell.inputs()].kind != Instruction::kColumns;
      sizes.push_back(is_state || is_computed ? size(i) : 0);
    }
    for (int64_t i = 0; i < states; ++i) sizes.push_back(size(first + i));
    T* free = context.Scratch<T>(std::accumulate(sizes.begin(), sizes.end(), int64_t{0}));
    for (int64_t each : sizes) rooms_.push_back(std::exchange(free, free + each));
  }

  void Run() {
    const Cell& cell = r_.cell;
    for (int64_t step = 0; step < r_.steps; ++step) {
      for (int64_t i = 0; i < (step ? cell.sequences : cell.inputs()); ++i) {
        views_[i] = {r_.inputs[i].At(step, rows_.begin), r_.inputs[i].row_stride};
      }
      for (size_t i = 0; i < cell.instructions.size(); ++i)
        Follow(cell.instructions[i], cell.inputs() + i);
      for (const auto& [value, out, rows] : r_.results) {
        const int64_t count = std::min(rows_.end, rows) - rows_.begin;
        if (count <= 0 || (!out.step_stride && step + 1 < r_.steps)) continue;
        Copy(value, count, out.At(step, rows_.begin), out.row_stride);
      }
      T** const spare = rooms_.data() + views_.size();
      for (int64_t i = 0; i < cell.states; ++i) {
        Copy(cell.next[i], rows_.size(), spare[i], r_.widths[cell.sequences + i]);
      }
      for (int64_t i = 0, state = cell.sequences; i < cell.states; ++i, ++state) {
        std::swap(spare[i], rooms_[state]);
        views_[state] = {rooms_[state], r_.widths[state]};
      }
    }
  }

 private:
  struct View {
    const T* data;
    int64_t stride;
  };

  void Copy(int64_t value, int64_t rows, T* out, int64_t stride) const {
    const View from = views_[value];
    kernels_.copy({from.data, from.stride, 1}, {out, stride, 1}, rows, r_.widths[value]);
  }

  void Follow(const Instruction& i, int64_t value) {
    const View a = views_[i.a];
    const int64_t width = r_.widths[value], rows = rows_.size();
    T* const out = rooms_[value];
    views_[value] = {out, width};
    auto side = [&](int64_t j) -> typename BinaryRows<T>::Side {
      return {views_[j].data, views_[j].stride, r_.widths[j] < width};
    };
    if (i.kind == Instruction::kColumns) {
      views_[value] = {a.data + i.b, a.stride};
    } else if (i.kind == Instruction::kConcat) {
      Copy(i.a, rows, out, width);
      Copy(i.b, rows, out + r_.widths[i.a], width);
    } else if (i.kind == Instruction::kProduct) {
      Multiply({a.data, rows, r_.widths[i.a], a.stride}, {packed_[i.b].get(), width}, out);
    } else if (i.kind == Instruction::kSelect) {
      for (int64_t row = 0; row < rows; ++row) {
        const auto chosen = side(a.data[row * a.stride] != 0 ? i.b : i.c);
        const T* const from = chosen.data + row * chosen.row_stride;
        chosen.repeats ? std::fill_n(out + row * width, width, *from)
                       : std::copy_n(from, width, out + row * width);
      }
    } else if (const auto* binary = std::get_if<BinaryKind>(&i.op)) {
      kernels_.binary({*binary, side(i.a), side(i.b), out, rows, width});
    } else if (const auto* unary = std::get_if<UnaryKind>(&i.op)) {
      for (int64_t row = 0; row < rows; ++row) {
        kernels_.unary(*unary, a.data + row * a.stride, out + row * width, width);
      }
    } else {
      kernels_.affine({a.data, a.stride, out, width, rows, width, nullptr, nullptr,
                       std::get<Activation>(i.op)});
    }
  }

  void Multiply(const MatrixRows<T>& in, const Panels<T>& weights, T* out) const {
    const int64_t width = weights.columns, panel = kernels_.tile.panel;
    const Split split = {width, std::min(plan_.product_parts, DivUp(width, panel)), panel};
    context_.ParallelFor(split.parts, [&](int64_t part) {
      const Range own = split[part];
      kernels_.product(
          {in, weights, own.begin, own.size(), plan_.depth_block, out + own.begin, width, {}});
    });
  }

  const Context& context_;
  const Kernels<T>& kernels_;
  const RecurrencePlan& plan_;
  const Recurrence<T>& r_;
  const std::vector<Array<const T>>& packed_;
  const Range rows_;
  std::vector<View> views_;
  std::vector<T*> rooms_;  // for each value, and then each state's spare one
};

}  // namespace

Dims Cell::Widths(Dims widths, const std::vector<ProductShape>& weights) const {
  auto require_value = [&](int64_t value) {
    MKL_REQUIRE(value >= 0 && value < static_cast<int64_t>(widths.size()),
                "The cell reads a value that it lacks");
  };
  for (const Instruction& i : instructions) {
    const bool joins = i.kind == Instruction::kConcat;
    int64_t width = joins ? 0 : 1;
    for (int64_t value : Operands(i)) {
      require_value(value);
      width = joins ? Count({width + widths[value]}) : Common(width, widths[value]);
    }
    if (i.kind == Instruction::kProduct) {
      MKL_REQUIRE(
          i.b >= 0 && i.b < static_cast<int64_t>(weights.size()) && weights[i.b].depth == width,
          "No weights fit a value of " + std::to_string(width) + " columns");
      width = weights[i.b].columns;
    } else if (i.kind == Instruction::kColumns) {
      MKL_REQUIRE(i.b >= 0 && i.c <= width - i.b, "The cell reads columns that a value lacks");
      width = i.c;
    }
    MKL_REQUIRE(i.kind != Instruction::kSelect || widths[i.a] == 1, "A mask must have one column");
    widths.push_back(width);
  }
  MKL_REQUIRE(*std::min_element(widths.begin(), widths.end()) > 0, "A value has no columns");
  for (int64_t i = 0; i < states; ++i) {
    require_value(next[i]);
    MKL_REQUIRE(widths[next[i]] == widths[sequences + i], "A state changes its number of columns");
  }
  return widths;
}

Dims Cell::Heights(Dims heights, int64_t steps) const {
  // After that many steps, broadcasting between the states can change no row count.
  for (int64_t step = 0; step < std::min(steps, states + 1); ++step) {
    const Dims last = heights;
    for (int64_t i = 0; step && i < states; ++i) heights[sequences + i] = last[next[i]];
    heights.resize(inputs());
    for (const Instruction& i : instructions) {
      int64_t height = 1;
      for (int64_t value : Operands(i)) height = Common(height, heights[value]);
      heights.push_back(height);
    }
  }
  return heights;
}

template <typename T>
void Recur(const Context& context, const RecurrencePlan& plan, const Recurrence<T>& r) {
  context.tally.Add(Algorithm::kRecurrence);
  std::vector<Array<const T>> packed;
  for (const Weights<T>& weights : r.weights) packed.push_back(weights.InPanels(context));
  context.ParallelFor(plan.grid, [&](const Grid::Task& task) {
    Rows<T>(context, plan, r, packed, task.rows).Run();
  });
}

#define MKL_INSTANTIATE(T) template decltype(Recur<T>) Recur<T>;
MKL_EACH_ELEMENT(MKL_INSTANTIATE)

}  // namespace mkl
