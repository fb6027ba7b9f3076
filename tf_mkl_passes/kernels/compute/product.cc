#include "compute/product.h"

namespace mkl {
namespace {

template <typename T>
Panels<T> OwnPanels(const Context& context, Matrix<T> part, Range columns) {
  part.data += columns.begin * part.column_stride, part.columns = columns.size();
  if (part.scale) part.scale += columns.begin;
  const Kernels<T>& kernels = context.kernels<T>();
  return part.Pack(kernels, context.Scratch<T>(part.PackedSize(kernels.tile)));
}

// Null if each task should pack its own columns: they are not kept, no other task needs them, and
// they stay in its cache.
template <typename T>
Array<const T> SharedPanels(const Context& context, const DenseLayer<T>& layer) {
  const Grid& grid = layer.plan.grid;
  const int64_t bytes = grid.columns.largest() * layer.weights.matrix.depth * sizeof(T);
  const bool is_private = !layer.weights.kept() && grid.rows.parts == 1;
  return is_private && bytes <= context.machine.caches.l2 / 2 ? nullptr
                                                              : layer.weights.InPanels(context);
}

template <typename T>
void RunTask(const Context& context, const Grid::Task& task, MatrixRows<T> rows,
             const LocateRows& locate, const DenseLayer<T>& layer, const T* packed) {
  int64_t offsets[kMostBlockRows];
  rows.count = task.rows.size();
  if (locate) {
    locate(task.rows, offsets);
    rows.offsets = offsets;
  } else {
    rows.data += task.rows.begin * rows.stride;
  }
  const int64_t columns = layer.weights.matrix.columns;
  const int64_t first = task.columns.begin, start = task.rows.begin * columns + first;
  const Panels<T> panels =
      packed ? Panels<T>{packed, columns} : OwnPanels(context, layer.weights.matrix, task.columns);
  context.kernels<T>().product({rows, panels, packed ? first : 0, task.columns.size(),
                                layer.plan.depth_block, layer.out + start, columns,
                                layer.epilogue.At(start, first), layer.plan.sum_length});
}

}  // namespace

template <typename T>
void Multiply(const Context& context, const ProductPlan& plan, const MatrixRows<T>& in,
              const LocateRows& locate, const Weights<T>& weights, const Epilogue<T>& epilogue,
              T* out) {
  const DenseLayer<T> layer = {plan, weights, epilogue, out};
  const Array<const T> packed = SharedPanels(context, layer);
  context.ParallelFor(plan.grid, [&](const Grid::Task& task) {
    RunTask(context, task, in, locate, layer, packed.get());
  });
}

template <typename T>
void Dense(const Context& context, const ProductPlan& plan, const T* in, const Weights<T>& weights,
           const Epilogue<T>& epilogue, T* out) {
  context.tally.Add(Algorithm::kDense);
  const int64_t depth = weights.matrix.depth;
  Multiply<T>(context, plan, {in, plan.grid.rows.size, depth, depth}, {}, weights, epilogue, out);
}

template <typename T>
void DenseThenRows(const Context& context, const T* in, int64_t rows, const Weights<T>& weights,
                   const Epilogue<T>& epilogue, T* out, const std::function<void(Range)>& finish) {
  const int64_t depth = weights.matrix.depth, columns = weights.matrix.columns;
  ProductPlan plan = PlanProduct(context.machine, kTypeOf<T>, {rows, depth, columns});
  if (!plan.grid.by_rows || plan.grid.rows.parts < context.machine.threads) {
    Dense(context, plan, in, weights, epilogue, out);
    return context.ParallelRanges(rows, columns, [&](int64_t i, int64_t end) { finish({i, end}); });
  }
  context.tally.Add(Algorithm::kDense);
  plan.grid.columns.parts = 1;
  const Array<const T> packed = weights.InPanels(context);
  context.ParallelFor(plan.grid, [&](const Grid::Task& task) {
    RunTask<T>(context, task, {in, 0, depth, depth}, {}, {plan, weights, epilogue, out},
               packed.get());
    finish(task.rows);
  });
}

template <typename T>
void DenseLayers(const Context& context, const std::vector<DenseLayer<T>>& layers) {
  context.tally.Add(Algorithm::kDense);
  std::vector<Array<const T>> packed;
  int64_t most = 0;
  double work = 0;
  for (const DenseLayer<T>& layer : layers) {
    packed.push_back(SharedPanels(context, layer));
    most = std::max(most, layer.plan.grid.tasks());
    work += layer.plan.grid.work();
  }
  // Layers that are cut by rows take turns, so that a thread reads its rows once for all of them.
  const int64_t count = layers.size();
  const bool in_turns = layers[0].plan.grid.by_rows;
  Context team = context;
  team.machine.threads = TasksWorth(work, context.machine.threads);
  team.ParallelFor(count * most, [&](int64_t i) {
    const int64_t which = in_turns ? i % count : i / most, task = in_turns ? i / count : i % most;
    const Grid& grid = layers[which].plan.grid;
    if (task >= grid.tasks()) return;
    const DenseLayer<T>& layer = layers[which];
    const int64_t depth = layer.weights.matrix.depth;
    RunTask<T>(context, grid[task], {layer.in, 0, depth, depth}, {}, layer, packed[which].get());
  });
}

#define MKL_INSTANTIATE(T)                              \
  template decltype(Multiply<T>) Multiply<T>;           \
  template decltype(Dense<T>) Dense<T>;                 \
  template decltype(DenseThenRows<T>) DenseThenRows<T>; \
  template decltype(DenseLayers<T>) DenseLayers<T>;
MKL_EACH_ELEMENT(MKL_INSTANTIATE)

}  // namespace mkl
