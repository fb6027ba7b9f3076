// The sizes of each kind of problem.
#pragma once

#include <vector>

#include "compute/tasks.h"
#include "simd/kernels.h"

namespace mkl {

// [rows, depth] times [depth, columns].
struct ProductShape {
  int64_t rows, depth, columns;
};

// Images are NHWC, and filters HWIO.
struct ConvShape {
  int64_t batch;
  Axis y, x;
  int64_t in_channels, out_channels, groups;

  Dims input() const { return {batch, y.in, x.in, in_channels}; }
  Dims output() const { return {batch, y.out, x.out, out_channels}; }
  int64_t pixels() const { return batch * y.out * x.out; }
  // The length of each dot product.
  int64_t depth() const { return y.window * x.window * (in_channels / groups); }
  bool depthwise() const { return groups == in_channels && groups == out_channels; }
  // A phase of an input gradient may be shifted or cropped although its window is 1.
  bool pointwise() const {
    auto idle = [](const Axis& a) {
      return a.window * a.stride == 1 && !a.before && a.in == a.out;
    };
    return groups == 1 && idle(y) && idle(x);
  }
};

// The extent along one axis that the windows cover, padding included.
inline int64_t Covered(const Axis& a) {
  return (a.out - 1) * a.stride + (a.window - 1) * a.dilation + 1;
}

// The positions of the output at which this tap of the window falls inside the input.
inline Range Reach(const Axis& a, int64_t tap) {
  const int64_t start = tap * a.dilation - a.before;
  const int64_t end = start < a.in ? std::min(a.out, DivUp(a.in - start, a.stride)) : 0;
  return {std::min(end, start < 0 ? DivUp(-start, a.stride) : 0), end};
}

// Volumes are NDHWC, and filters DHWIO.
struct VolumeShape {
  int64_t batch;
  Axis z, y, x;
  int64_t in_channels, out_channels;

  Dims output() const { return {batch, z.out, y.out, x.out, out_channels}; }
  ProductShape product() const {
    return {batch * z.out * y.out * x.out, z.window * y.window * x.window * in_channels,
            out_channels};
  }
};

// How the tiles of kWinogradTilings[index] cover a convolution's output. A tile's pixels lie as far
// apart as the window's taps, so under dilation that many tiles interleave.
struct TileMap {
  int index = 0;
  WinogradTiling tiling = {};
  int size_h = 0, size_w = 0, positions = 0;  // of a tile's input
  int64_t step_h = 1, step_w = 1;             // between a tile's pixels
  int64_t down = 0, across = 0, tiles = 0;

  TileMap() = default;
  TileMap(int tiling_index, const ConvShape& s)
      : index(tiling_index),
        tiling(kWinogradTilings[index]),
        size_h(tiling.out_h + tiling.window_h - 1),
        size_w(tiling.out_w + tiling.window_w - 1),
        positions(size_h * size_w),
        step_h(s.y.dilation),
        step_w(s.x.dilation),
        down(TilesAlong(s.y, tiling.out_h)),
        across(TilesAlong(s.x, tiling.out_w)),
        tiles(s.batch * down * across) {}

  struct Corner {
    int64_t image, y, x;
  };
  Corner CornerOf(int64_t tile) const {
    return {tile / across / down, Start(tile / across % down, tiling.out_h, step_h),
            Start(tile % across, tiling.out_w, step_w)};
  }

 private:
  static int64_t TilesAlong(const Axis& a, int64_t each) {
    const int64_t span = each * a.dilation;
    return a.out / span * a.dilation + std::min(a.out % span, a.dilation);
  }
  static int64_t Start(int64_t tile, int64_t each, int64_t step) {
    return step == 1 ? tile * each : tile / step * step * each + tile % step;
  }
};

// For each batch and head: queries [rows, depth], keys [keys, depth] and values [keys, width].
struct AttentionShape {
  int64_t batch, heads, rows, keys, depth, width;
  // The softmax is over this many scores: all, or a single one that a later mask widens.
  int64_t scored;
};

// Plain (block 0) is TensorFlow's own order, NHWC for images. Blocked is oneDNN's nChw8c or
// nChw16c: stored as [N, ceil(C / block), H, W, block], with zeros in the channels past C.
struct Layout {
  Dims dims;
  int block = 0;

  Dims stored() const {
    if (block == 0) return dims;
    return {dims[0], DivUp(dims[3], block), dims[1], dims[2], block};
  }
};

}  // namespace mkl
