#include "compute/narrow_layers.h"

#include <optional>

#include "compute/convolution.h"
#include "compute/patches.h"
#include "compute/requantize.h"

namespace mkl {
namespace {

void WriteZeros(const TypedMatrix& m, int64_t channels, uint8_t* out) {
  for (int64_t c = 0; m.zero_points && c < channels; ++c) {
    out[c] = m.zero_points[c] > 0 ? std::min(m.zero_points[c], 255.f) : 0;
  }
}

void Filter(const Context& context, const Grid& grid, const ConvShape& s, const TypedMatrix& in,
            const float* filter, const float* down, const float* across,
            const Requantization& finish) {
  context.ParallelFor(grid, [&](const Grid::Task& task) {
    const int64_t first = task.columns.begin, height = s.y.out, pixels = height * s.x.out;
    for (int64_t i = task.rows.begin / height; i * height < task.rows.end; ++i) {
      NarrowKernelsFor(context.machine.isa)
          .depthwise({in.At(i * s.y.in * s.x.in, first), s.y, s.x,
                      std::max<int64_t>(task.rows.begin - i * height, 0),
                      std::min(task.rows.end - i * height, height), filter + first, s.in_channels,
                      down, across, finish.Part(i * pixels, pixels, first, task.columns.size())});
    }
  });
}

}  // namespace

Requantization ForSums(const NarrowWeights& weights, bool dynamic, Requantization finish) {
  finish.in.scales = weights.scales;
  finish.offsets = weights.offsets;
  finish.totals = dynamic ? weights.totals : nullptr;
  return finish;
}

std::vector<uint8_t> BlankPixels(const ConvShape& s, const NarrowImages& in) {
  const int64_t bytes = in.pixels.stride;
  std::vector<uint8_t> blanks(s.batch * bytes);
  for (int64_t i = 0; i < s.batch; ++i) {
    if (in.ranges) std::fill_n(&blanks[i * bytes], bytes, in.ranges[i].zero_point);
    if (!in.ranges) WriteZeros(in.pixels, s.in_channels, &blanks[i * bytes]);
  }
  return blanks;
}

void ConvolveNarrow(const Context& context, const NarrowPlan& plan, const ConvShape& s,
                    const NarrowImages& in, const NarrowWeights& weights,
                    const Requantization& given) {
  const bool is_bfloat = in.pixels.element == Element::kBfloat;
  context.tally.Add(is_bfloat ? Algorithm::kBfloatProduct : Algorithm::kByteProduct);
  const Dot dot = DotFor(context.machine, in.pixels.element, *weights.suits_pairs);
  const Requantization finish = ForSums(weights, in.ranges, given);
  const uint8_t* const data = static_cast<const uint8_t*>(in.pixels.data);
  ConvShape in_bytes = s;
  in_bytes.in_channels = in.pixels.stride;
  std::optional<Patches<uint8_t>> patches;
  if (!s.pointwise()) patches.emplace(context, in_bytes, data, BlankPixels(s, in).data());

  context.ParallelFor(plan.grid, [&](const Grid::Task& task) {
    const int64_t top = task.rows.begin, count = task.rows.size(), stride = in.pixels.stride;
    int64_t offsets[kMostBlockRows];
    RowQuantization ranges[kMostBlockRows];
    MatrixRows<uint8_t> rows = {nullptr, count, stride, stride};
    if (patches) {
      patches->Locate(task.rows, offsets);
      rows = patches->rows(), rows.count = count, rows.offsets = offsets;
    } else {
      rows.data = data + top * stride;
    }
    Requantization part = finish.Part(top, count, task.columns.begin, task.columns.size());
    if (in.ranges) {
      const int64_t pixels = s.y.out * s.x.out;
      for (int64_t i = 0, image = top / pixels, at = top % pixels; i < count; ++i) {
        ranges[i] = in.ranges[image];
        if (++at == pixels) at = 0, ++image;
      }
      part.ranges = ranges;
    }
    NarrowKernelsFor(context.machine.isa)
        .product({dot,
                  rows,
                  {weights.panels, weights.columns},
                  weights.starts,
                  task.columns.begin,
                  part});
  });
}

void BfloatWeightGradient(const Context& context, const ProductShape& layer, const float* in,
                          const float* out_gradient, float* out) {
  const auto [rows, depth, columns] = layer;
  const InputQuantization halves = {Element::kBfloat, rows, nullptr, nullptr, nullptr, false};
  const int64_t stride = halves.pixel_bytes(), width = stride / BytesOf(Element::kBfloat);
  const Array<uint8_t> rounded = context.Temporary<uint8_t>(depth * stride);
  const TypedMatrix transposed = {rounded.get(), Element::kBfloat, stride};
  constexpr int64_t kBand = kCacheLine / sizeof(float);
  context.ParallelRanges(DivUp(depth, kBand), kBand * rows, [&](int64_t band, int64_t end) {
    float* const floats = context.Scratch<float>(kBand * width);
    for (int64_t k = band * kBand; k < std::min(end * kBand, depth); k += kBand) {
      const int64_t count = std::min(kBand, depth - k);
      for (int64_t i = 0; i < count; ++i) floats[(i + 1) * width - 1] = 0;  // ends an odd row
      context.kernels<float>().copy({in + k, 1, depth}, {floats, width, 1}, count, rows);
      const TypedMatrix from = {floats, Element::kFloat, width * BytesOf(Element::kFloat)};
      NarrowKernelsFor(context.machine.isa)
          .requantize({from, {}, transposed.At(k, 0), count, width});
    }
  });
  const NarrowWeights packed =
      PackNarrow(context, {{out_gradient, rows, columns, columns, 1}}, nullptr, halves, 0);
  constexpr Axis kOne = {1, 1, 1, 1, 1, 0, 0};
  const ConvShape s = {depth, kOne, kOne, rows, columns, 1};
  const TypedMatrix result = {out, Element::kFloat, columns * BytesOf(Element::kFloat)};
  ConvolveNarrow(context, PlanNarrow(context.machine, Element::kBfloat, s, Preference::kDirect), s,
                 {transposed}, packed, {{}, {}, result, depth, columns});
}

bool ConvolveWidened(const Context& context, const ConvPlan& plan, const ConvShape& s,
                     const TypedMatrix& in, const Weights<float>& weights,
                     const Requantization& given) {
  if (plan.algorithm == Algorithm::kWinograd) {
    return WinogradBfloat(context, plan.winograd, s, in, weights, given);
  }
  const Array<float> image = context.Temporary<float>(Count(s.input()));
  const Array<float> sums = context.Temporary<float>(Count(s.output()));
  const TypedMatrix floats = {image.get(), Element::kFloat,
                              s.in_channels * BytesOf(Element::kFloat)};
  Requantize(context, {in, {}, floats, s.batch * s.y.in * s.x.in, s.in_channels});
  Convolve(context, plan, s, image.get(), weights, {}, sums.get());
  Requantization finish = given;
  finish.in = {sums.get(), Element::kFloat, s.out_channels * BytesOf(Element::kFloat)};
  Requantize(context, finish);
  return true;
}

void DepthwiseNarrow(const Context& context, const NarrowPlan& plan, const ConvShape& s,
                     const TypedMatrix& in, const float* filter, const Requantization& finish) {
  context.tally.Add(Algorithm::kNarrowDepthwise);
  Filter(context, plan.grid, s, in, filter, nullptr, nullptr, finish);
}

void AveragePoolNarrow(const Context& context, const Dims& dims, const TypedMatrix& in,
                       const PoolAxis& y, const PoolAxis& x, const TypedMatrix& out) {
  const ConvShape s = {dims[0], y.axis, x.axis, dims[3], dims[3], dims[3]};
  auto shares = [](const PoolAxis& a) {
    std::vector<float> each;
    for (int64_t i = 0; i < a.axis.out; ++i) each.push_back(1.f / a.At(i).counted);
    return each;
  };
  const std::vector<float> ones(s.depth() * s.in_channels, 1), down = shares(y), across = shares(x);
  Filter(context, PlanNarrowWindows(context.machine, s), s, in, ones.data(), down.data(),
         across.data(), {{}, {}, out, s.pixels(), s.in_channels});
}

void MaxPoolNarrow(const Context& context, const Dims& dims, const TypedMatrix& in,
                   const PoolAxis& y, const PoolAxis& x, uint8_t* out) {
  const int64_t bytes = in.stride, row_bytes = x.axis.in * bytes;
  std::vector<uint8_t> zero_points(bytes);
  WriteZeros(in, dims[3], zero_points.data());
  const int64_t touched = x.axis.out * DivUp(bytes, 16) * y.axis.window * x.axis.window;
  context.ParallelRanges(dims[0] * y.axis.out, touched, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const auto ys = y.At(row % y.axis.out);
      const uint8_t* top = static_cast<const uint8_t*>(in.data) +
                           (row / y.axis.out * y.axis.in + ys.first) * row_bytes;
      for (int64_t column = 0; column < x.axis.out; ++column) {
        const auto xs = x.At(column);
        const bool has_zeros = ys.counted * xs.counted > ys.real * xs.real;
        NarrowKernelsFor(context.machine.isa)
            .maximum({in.element, top + xs.first * bytes, ys.real, xs.real, row_bytes, bytes,
                      has_zeros ? zero_points.data() : nullptr,
                      out + (row * x.axis.out + column) * bytes});
      }
    }
  });
}

}  // namespace mkl
