#include <algorithm>

#include "conv/conv.h"
#include "runtime/team.h"

namespace mkl {
namespace {

// A 1x1 convolution of one row of pixels.
class Pointwise {
 public:
  explicit Pointwise(const Stage* stage) : stage_(stage) {
    if (!stage) return;
    panels_ = stage->weights.Panels();
    for (int64_t x = 0; x < stage->shape.x.in; ++x)
      offsets_.push_back(x * stage->shape.in_channels);
  }

  // `start` is where the row is in the whole output.
  void Run(const float* in, float* out, int64_t start) const {
    constexpr int64_t kPixels = 10 * kTileRows, kNoOffset = 0;
    const ConvShape& s = stage_->shape;
    const int64_t parts = DivUp(s.x.in, kPixels);
    for (int64_t i = 0; i < parts; ++i) {
      const int64_t x = s.x.in * i / parts, count = s.x.in * (i + 1) / parts - x;
      simd().product({in, &offsets_[x], count, &kNoOffset, 1, s.in_channels, panels_.get(),
                      s.out_channels, out + x * s.out_channels, s.out_channels,
                      stage_->epilogue.At(start + x * s.out_channels, 0)});
    }
  }

 private:
  const Stage* stage_;
  Storage panels_;
  Dims offsets_;
};

}  // namespace

void SeparableConv(const float* in, const Stage* expand, const Stage& depthwise,
                   const Stage* project, float* out) {
  const ConvShape& s = depthwise.shape;
  const Pointwise before(expand), after(project);
  const Storage taps = depthwise.weights.Dense();
  const int64_t span = (s.y.window - 1) * s.y.dilation + 1, ring = std::min(span, s.y.in);
  const int64_t wide_in = s.x.in * s.in_channels, wide_out = s.x.out * s.out_channels;
  const int64_t in_row = expand ? s.x.in * expand->shape.in_channels : wide_in;
  const int64_t out_row = project ? s.x.out * project->shape.out_channels : wide_out;

  // Each task expands again the rows that it shares with the one before, so tasks are tall.
  const int64_t rows = s.batch * s.y.out, threads = Threads();
  const int64_t each = std::clamp<int64_t>(rows * s.y.stride / (threads * 6 * span), 1, 8);
  const int64_t tasks = std::min(rows, threads * each);
  ParallelFor(tasks, [&](int64_t task) {
    float* const filtered = Scratch(wide_out + ring * wide_in);
    float* const expanded = filtered + wide_out;
    int64_t ready = 0;  // the input rows above this one have been expanded, or are not needed
    for (int64_t row = rows * task / tasks; row < rows * (task + 1) / tasks; ++row) {
      const int64_t y = row % s.y.out, top = y * s.y.stride - s.y.before;
      const float* image = in + row / s.y.out * s.y.in * in_row;
      if (expand) {
        ready = std::max(y == 0 ? 0 : ready, top);
        for (; ready < std::min(top + span, s.y.in); ++ready) {
          before.Run(image + ready * in_row, expanded + ready % ring * wide_in, 0);
        }
      }
      float* const result = out + row * out_row;
      simd().depthwise({expand ? expanded : image, expand ? ring : s.y.in, s.y, s.x, s.in_channels,
                        y, taps.get(), project ? filtered : result,
                        depthwise.epilogue.At(row * wide_out, 0)});
      if (project) after.Run(filtered, result, row * out_row);
    }
  });
}

}  // namespace mkl
