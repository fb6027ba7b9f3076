#include "compute/weights.h"

#include <limits>

namespace mkl {
namespace {

int64_t PanelWidth(const Tile& tile, int64_t columns_left) {
  return std::min(tile.panel, RoundUp(columns_left, tile.width));
}

}  // namespace

template <typename T>
void Matrix<T>::Read(const Kernels<T>& kernels, Range rows, Range part, T* out,
                     int64_t out_stride) const {
  const T* in = data + rows.begin * depth_stride + part.begin * column_stride;
  const int64_t height = rows.size(), count = part.size();
  int64_t in_stride = depth_stride;
  if (column_stride != 1 || !scale) {
    kernels.copy({in, depth_stride, column_stride}, {out, out_stride, 1}, height, count);
    if (!scale) return;
    in = out, in_stride = out_stride;
  }
  kernels.affine({in, in_stride, out, out_stride, height, count, scale + part.begin, nullptr, {}});
}

template <typename T>
void Matrix<T>::ReadPanel(const Kernels<T>& kernels, Range rows, int64_t first, int64_t width,
                          T* out) const {
  const int64_t used = std::min(width, columns - first);
  if (used < width) std::fill_n(out, rows.size() * width, T{});
  Read(kernels, rows, {first, first + used}, out, width);
}

template <typename T>
Panels<T> Matrix<T>::Pack(const Kernels<T>& kernels, T* out) const {
  for (int64_t first = 0; first < columns && depth > 0; first += kernels.tile.panel) {
    const int64_t width = PanelWidth(kernels.tile, columns - first);
    ReadPanel(kernels, {0, depth}, first, width, out + first * depth);
  }
  return {out, columns};
}

template <typename T>
Array<const T> Weights<T>::Packed(const Context& context, const Form& form, int64_t size,
                                  const std::function<void(T*)>& fill) const {
  auto pack = [&] {
    const Allocator& allocator = context.allocator;
    const size_t bytes = size * sizeof(T);
    Storage storage = kept() ? allocator.Lasting(bytes) : allocator.Temporary(bytes);
    fill(static_cast<T*>(storage.get()));
    return storage;
  };
  return std::static_pointer_cast<const T>(kept() ? store->Get(form, std::ref(pack)) : pack());
}

template <typename T>
Array<const T> Weights<T>::InPanels(const Context& context) const {
  const Kernels<T>& kernels = context.kernels<T>();
  const Matrix<T>& m = matrix;
  auto fill = [&](T* out) {
    const int64_t panel = kernels.tile.panel, panels = DivUp(m.columns, panel);
    // Packing takes a band of rows at a time, so that the matrix is read nearly in order.
    const int64_t height = m.column_stride == 1 ? 8 : m.depth;
    context.ParallelRanges(DivUp(m.depth, height) * panels, height * std::min(panel, m.columns),
                           [&](int64_t i, int64_t end) {
                             for (int64_t top = i / panels * height, first = i % panels * panel;
                                  i < end; ++i) {
                               const int64_t width = PanelWidth(kernels.tile, m.columns - first);
                               m.ReadPanel(kernels, {top, std::min(top + height, m.depth)}, first,
                                           width, out + first * m.depth + top * width);
                               if ((first += panel) >= m.columns) first = 0, top += height;
                             }
                           });
  };
  return Packed(context, {Form::kPanels}, m.PackedSize(kernels.tile), std::ref(fill));
}

template <typename T>
Array<const T> Weights<T>::InRows(const Context& context) const {
  const Matrix<T>& m = matrix;
  return Packed(context, {Form::kDense}, m.depth * m.columns, [&](T* out) {
    context.ParallelRanges(m.depth, m.columns, [&](int64_t begin, int64_t end) {
      m.Read(context.kernels<T>(), {begin, end}, {0, m.columns}, out + begin * m.columns,
             m.columns);
    });
  });
}

template <typename T>
bool Weights<T>::IsFinite(const Context& context) const {
  auto fill = [&](T* answer) {
    *answer = context.kernels<T>().within(matrix.data, matrix.depth * matrix.columns,
                                          std::numeric_limits<T>::max());
  };
  return *Packed(context, {Form::kIsFinite}, 1, fill).get() != 0;
}

#define MKL_INSTANTIATE(T)   \
  template struct Matrix<T>; \
  template struct Weights<T>;
MKL_EACH_ELEMENT(MKL_INSTANTIATE)

}  // namespace mkl
