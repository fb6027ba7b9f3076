#include "compute/narrow_weights.h"

#include <atomic>
#include <cmath>
#include <cstring>

namespace mkl {
namespace {

constexpr int64_t kBand = 64;  // columns that are rounded together

// Calls body(k, channel, values) for each row of these columns, scaled.
template <typename Body>
void EachRow(const Context& context, const Matrix<float>& m, int64_t channels, Range part,
             const Body& body) {
  constexpr int64_t kRows = 32;
  float rows[kRows * kBand] = {};
  for (int64_t top = 0; top < m.depth; top += kRows) {
    const int64_t end = std::min(top + kRows, m.depth);
    m.Read(context.kernels<float>(), {top, end}, part, rows, kBand);
    for (int64_t k = top; k < end; ++k) body(k, k % channels, rows + (k - top) * kBand);
  }
}

template <typename Body>
void EachBand(const Context& context, int64_t columns, const Body& body) {
  context.ParallelFor(DivUp(columns, kBand), [&](int64_t i) {
    body(Range{i * kBand, std::min(columns, (i + 1) * kBand)});
  });
}

// Rounds to the nearest integer, for magnitudes below 2^22. Adding this much leaves no bits for a
// fraction.
float Nearest(float x) { return (x + 12582912.f) - 12582912.f; }

// Gives the address of each weight in the packed panels.
struct Places {
  const Tile& tile;
  const InputQuantization& in;
  const int64_t columns, pixels, groups = pixels * in.pixel_bytes() / kGroupBytes;

  // The offset is in bytes. The next column of the panel is kGroupBytes on.
  int64_t Of(int64_t k, int64_t column) const {
    const int64_t byte = k / in.channels * in.pixel_bytes() + k % in.channels * BytesOf(in.element);
    const int64_t first = column / tile.panel * tile.panel;
    const int64_t pitch = std::min(tile.panel, RoundUp(columns - first, tile.width));
    return (first * groups + byte / kGroupBytes * pitch + column - first) * kGroupBytes +
           byte % kGroupBytes;
  }

  // Calls body(i, address) for each column part.begin + i of row k.
  template <typename Body>
  void Each(uint32_t* panels, int64_t k, Range part, const Body& body) const {
    for (int64_t first = part.begin; first < part.end; first += tile.panel) {
      char* at = reinterpret_cast<char*>(panels) + Of(k, first);
      for (int64_t c = first; c < std::min(first + tile.panel, part.end); ++c, at += kGroupBytes) {
        body(c - part.begin, at);
      }
    }
  }
};

void PackBfloat(const Context& context, const Matrix<float>& m, const Places& places,
                const NarrowWeights& out) {
  static constexpr float kZeros[kBand] = {};
  std::fill_n(out.scales, m.columns, 1.f);
  EachBand(context, m.columns, [&](Range part) {
    const int64_t channels = places.in.channels, panel = places.tile.panel;
    float even[kBand];
    EachRow(context, m, channels, part, [&](int64_t k, int64_t channel, const float* row) {
      if (channel % 2 == 0) std::copy_n(row, kBand, even);
      if (channel % 2 == 0 && channel + 1 < channels) return;
      for (int64_t first = part.begin, i = 0; first < part.end; first += panel, i += panel) {
        NarrowKernelsFor(context.machine.isa)
            .pair_up(even + i, channel % 2 ? row + i : kZeros, std::min(panel, part.end - first),
                     out.panels + places.Of(k, first) / kGroupBytes);
      }
    });
  });
}

// `out` has the scales and the corrections already.
void PackBytes(const Context& context, const Matrix<float>& m, const int8_t* values,
               const Places& places, const NarrowWeights& out) {
  const InputQuantization& in = places.in;
  std::atomic<bool> suits_pairs{true};
  EachBand(context, m.columns, [&](Range part) {
    double at_zeros[kBand] = {};
    int32_t totals[kBand] = {}, previous[kBand] = {}, largest_pair = 0;
    for (int64_t k = 0; k < m.depth; ++k) {
      const int8_t* const row = values + k * m.depth_stride + part.begin * m.column_stride;
      const double zero = in.zero_points ? in.zero_points[k % in.channels] : 128 * in.signed_rows;
      const bool ends_pair = k % in.channels % 2;
      places.Each(out.panels, k, part, [&](int64_t i, char* at) {
        const int8_t value = *at = row[i * m.column_stride];
        at_zeros[i] += zero * value, totals[i] += value;
        if (ends_pair) largest_pair = std::max(largest_pair, std::abs(previous[i] + value));
        previous[i] = value;
      });
    }
    if (largest_pair > kPairLimit) suits_pairs = false;
    for (int64_t c = part.begin, i = 0; c < part.end; ++c, ++i) {
      out.totals[c] = totals[i] * out.scales[c];
      if (in.dynamic && !in.signed_rows) {
        out.offsets[c] -= at_zeros[i] * out.scales[c];
      } else {
        out.starts[c] = -at_zeros[i];
      }
    }
  });
  *out.suits_pairs = suits_pairs;
}

}  // namespace

void RoundWeights(const Context& context, const Matrix<float>& m, const InputQuantization& in,
                  const RoundedWeights& out) {
  // Rounding moves a pair's sum by at most 1.
  constexpr int kLimit = kPairLimit - 1;
  const bool in_pairs = !context.machine.extensions.vnni && context.machine.isa != Isa::kSse;
  EachBand(context, m.columns, [&](Range part) {
    const int64_t width = part.size();
    float largest[kBand] = {}, previous[kBand] = {}, taint[kBand] = {}, inverses[kBand],
          errors[kBand] = {};
    EachRow(context, m, in.channels, part, [&](int64_t, int64_t channel, const float* row) {
      const float channel_scale = in.scales ? in.scales[channel] : 1;
      const bool ends_pair = in_pairs && channel % 2;
      for (int64_t i = 0; i < width; ++i) {
        const float weight = row[i] * channel_scale, pair = ends_pair ? previous[i] + weight : 0;
        largest[i] = std::max({largest[i], std::abs(weight), std::abs(pair)});
        taint[i] += weight * 0, previous[i] = weight;
      }
    });
    float* const scales = out.scales + part.begin;
    for (int64_t i = 0; i < width; ++i) {
      scales[i] = largest[i] / kLimit + taint[i];
      inverses[i] = std::isnormal(scales[i]) ? 1 / scales[i] : 0;
    }
    EachRow(context, m, in.channels, part, [&](int64_t k, int64_t channel, const float* row) {
      const float channel_scale = in.scales ? in.scales[channel] : 1;
      const float mean = in.means ? in.means[channel] / channel_scale : 0;
      int8_t* const values = out.values + k * m.columns + part.begin;
      for (int64_t i = 0; i < width; ++i) {
        const float exact = inverses[i] != 0 ? row[i] * channel_scale * inverses[i] : 0;
        values[i] = Nearest(exact);
        errors[i] += mean * (exact - values[i]);
      }
    });
    for (int64_t i = 0; i < width; ++i) out.corrections[part.begin + i] = errors[i] * scales[i];
  });
}

void BalancingScales(const Context& context, const Matrix<float>& m, int64_t channels,
                     float* scales) {
  // The squared norm of each channel's weights, once every column has the norm 1.
  std::vector<float> by_band(DivUp(m.columns, kBand) * channels);
  EachBand(context, m.columns, [&](Range part) {
    float norms[kBand] = {};
    EachRow(context, m, channels, part, [&](int64_t, int64_t, const float* row) {
      for (int64_t i = 0; i < part.size(); ++i) norms[i] += row[i] * row[i];
    });
    for (float& norm : norms) norm = std::isnormal(norm) ? 1 / norm : 0;
    EachRow(context, m, channels, part, [&](int64_t, int64_t channel, const float* row) {
      float sum = 0;
      for (int64_t i = 0; i < part.size(); ++i) sum += row[i] * row[i] * norms[i];
      by_band[part.begin / kBand * channels + channel] += sum;
    });
  });
  std::vector<float> sizes(channels), used;
  for (size_t i = 0; i < by_band.size(); ++i) sizes[i % channels] += by_band[i];
  for (float& size : sizes) {
    if (std::isnormal(size = std::sqrt(size))) used.push_back(size);
  }
  std::fill_n(scales, channels, 1.f);
  if (used.empty()) return;
  std::sort(used.begin(), used.end());
  constexpr float kAlike = 8, kSlack = 2, kWidestRatio = 1e6;
  if (used.back() <= kAlike * used.front()) return;
  const float median = used[used.size() / 2];
  for (int64_t c = 0; c < channels; ++c) {
    if (!std::isnormal(sizes[c])) continue;
    const float ratio = std::clamp(sizes[c] / median, 1 / kWidestRatio, kWidestRatio);
    scales[c] = std::clamp(ratio, 1 / kSlack, kSlack) / ratio;
  }
}

NarrowWeights PackNarrow(const Context& context, const Weights<float>& weights,
                         const int8_t* rounded, const InputQuantization& in,
                         int64_t quantization_id) {
  const Matrix<float>& m = weights.matrix;
  const Tile& tile = context.kernels<float>().tile;
  const Places places = {tile, in, m.columns, m.depth / in.channels};
  constexpr int64_t kHeader = kCacheLine / sizeof(float);
  const int64_t each = RoundUp(m.columns, kBand);
  const int64_t size = kHeader + 4 * each + places.groups * RoundUp(m.columns, tile.width);
  auto view = [&](float* data) {
    float* const vectors = data + kHeader;
    return NarrowWeights{nullptr,
                         reinterpret_cast<bool*>(data),
                         reinterpret_cast<int32_t*>(vectors),
                         vectors + each,
                         vectors + 2 * each,
                         vectors + 3 * each,
                         reinterpret_cast<uint32_t*>(vectors + 4 * each),
                         m.columns};
  };
  auto fill = [&](float* data) {
    std::memset(data, 0, size * sizeof(float));
    const NarrowWeights out = view(data);
    if (in.element == Element::kBfloat) return PackBfloat(context, m, places, out);
    if (rounded) {
      for (int64_t c = 0; c < m.columns; ++c) out.scales[c] = m.scale ? m.scale[c] : 1;
      return PackBytes(context, m, rounded, places, out);
    }
    std::vector<int8_t> values(m.depth * m.columns);
    RoundWeights(context, m, in, {values.data(), out.scales, out.offsets});
    PackBytes(context, {nullptr, m.depth, m.columns, m.columns, 1}, values.data(), places, out);
  };
  const Form form = {Form::kNarrow, {quantization_id, in.channels}};
  const Array<float> packed =
      std::const_pointer_cast<float>(weights.Packed(context, form, size, std::ref(fill)));
  NarrowWeights result = view(packed.get());
  result.storage = packed;
  return result;
}

std::vector<uint8_t> Unpacked(const Context& context, const NarrowWeights& weights, Element element,
                              int64_t depth) {
  const int64_t size = BytesOf(element), columns = weights.columns;
  const InputQuantization in = {element, depth, nullptr, nullptr, nullptr, false};
  const Places places = {context.kernels<float>().tile, in, columns, 1};
  std::vector<uint8_t> plain(depth * columns * size);
  for (int64_t k = 0; k < depth; ++k) {
    places.Each(weights.panels, k, {0, columns}, [&](int64_t c, const char* at) {
      std::memcpy(&plain[(k * columns + c) * size], at, size);
    });
  }
  return plain;
}

}  // namespace mkl
