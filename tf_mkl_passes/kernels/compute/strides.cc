#include "compute/strides.h"

#include <algorithm>
#include <set>

namespace mkl {

Modes Simplified(const Modes& modes) {
  Modes fewest;
  for (const Mode& mode : modes) {
    if (mode.size == 1) continue;
    if (!fewest.empty() && fewest.back().stride == mode.size * mode.stride) {
      fewest.back() = {fewest.back().size * mode.size, mode.stride};
    } else {
      fewest.push_back(mode);
    }
  }
  return fewest;
}

Modes StoredInOrder(const Dims& dims, const Dims& order) {
  Modes modes(dims.size());
  int64_t stride = 1;
  for (auto axis = order.rbegin(); axis != order.rend(); stride *= dims[*axis++]) {
    modes[*axis] = {dims[*axis], stride};
  }
  return Simplified(modes);
}

std::optional<std::vector<Modes>> ByAxis(const Modes& modes, const Dims& dims) {
  std::vector<Modes> axes(dims.size());
  auto next = modes.begin();
  Mode rest = {1, 0};  // what earlier axes have left of a mode
  for (size_t axis = 0; axis < dims.size(); ++axis) {
    for (int64_t wanted = dims[axis]; wanted > 1;) {
      if (rest.size == 1) rest = *next++;
      const int64_t taken = std::min(wanted, rest.size);
      if (wanted % taken || rest.size % taken) return {};
      wanted /= taken, rest.size /= taken;
      axes[axis].push_back({taken, rest.size * rest.stride});
    }
  }
  return axes;
}

Modes Joined(const std::vector<Modes>& axes) {
  Modes all;
  for (const Modes& axis : axes) all.insert(all.end(), axis.begin(), axis.end());
  return Simplified(all);
}

std::optional<Dims> CommonShape(const std::vector<const Modes*>& views, int64_t count) {
  std::set<int64_t> cuts = {count};  // each is the number of indices outside a boundary
  for (const Modes* modes : views) {
    int64_t outside = 1;
    for (const Mode& mode : *modes) cuts.insert(outside *= mode.size);
  }
  Dims shape;
  int64_t last = 1;
  for (int64_t cut : cuts) {
    if (cut % last) return {};
    if (cut > last) shape.push_back(cut / last);
    last = cut;
  }
  return shape;
}

Dims StridesOver(const Modes& modes, const Dims& common_shape) {
  Dims strides;
  auto next = modes.begin();
  Mode rest = {1, 0};
  for (int64_t size : common_shape) {
    if (rest.size == 1) rest = *next++;
    strides.push_back((rest.size /= size) * rest.stride);
  }
  return strides;
}

}  // namespace mkl
