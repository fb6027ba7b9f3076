#include "compute/resize.h"

#include <cmath>
#include <utility>

namespace mkl {
namespace {

// Where each position of the output comes from, in steps of `stride`. The arithmetic is float32's,
// since a rounding decides which pixel is the nearest.
template <typename T>
struct Sources {
  Dims lower, upper;
  std::vector<T> weights;

  Sources(const Resampling& r, int64_t in, int64_t out, int64_t stride) {
    const int64_t ends = r.align_corners && out > 1;
    const float scale = (in - ends) / static_cast<float>(out - ends);
    auto place = [&](int64_t i) { return std::clamp<int64_t>(i, 0, in - 1) * stride; };
    for (int64_t i = 0; i < out; ++i) {
      const float at = (r.half_pixel_centers ? i + 0.5f : i) * scale;
      if (r.method == Resampling::kRepeat) {
        lower.push_back(place(i / (out / in)));
      } else if (r.method == Resampling::kNearest) {
        lower.push_back(place(r.align_corners ? std::round(at) : std::floor(at)));
      } else {
        const float centre = r.half_pixel_centers ? at - 0.5f : at;
        lower.push_back(place(std::floor(centre)));
        upper.push_back(place(std::ceil(centre)));
        weights.push_back(centre - std::floor(centre));
      }
    }
  }
};

// Brings a row of bytes to its new width, and converts only those that it needs.
template <typename T>
void BlendBytes(const uint8_t* line, const Sources<T>& xs, int64_t channels, T* out) {
  for (size_t x = 0; x < xs.weights.size(); ++x) {
    const uint8_t *left = line + xs.lower[x], *right = line + xs.upper[x];
    const T weight = xs.weights[x];
    for (int64_t c = 0; c < channels; ++c) *out++ = left[c] + T(right[c] - left[c]) * weight;
  }
}

}  // namespace

template <typename T, typename In>
void Resize(const Context& context, const Resampling& r, const In* in, const Dims& from,
            const Dims& to, T* out) {
  const Kernels<T>& kernels = context.kernels<T>();
  const int64_t c = from[3], in_row = from[2] * c, out_row = to[2] * c;
  const Sources<T> ys(r, from[1], to[1], in_row), xs(r, from[2], to[2], c);
  context.ParallelRanges(to[0] * to[1], out_row, [&](int64_t begin, int64_t end) {
    // The last two rows of the input that were brought to the new width.
    T* const memory = context.Scratch<T>(2 * out_row);
    const In* held[2] = {};
    auto widened = [&](const In* line, const In* kept) {
      const int slot = held[0] != line && (held[1] == line || held[0] == kept);
      T* const wide = memory + slot * out_row;
      if (std::exchange(held[slot], line) == line) return wide;
      if (r.method != Resampling::kBilinear) {
        for (int64_t x = 0; x < to[2]; ++x) std::copy_n(line + xs.lower[x], c, wide + x * c);
      } else if constexpr (std::is_same_v<In, T>) {
        kernels.blend(
            {line, line, xs.lower.data(), xs.upper.data(), xs.weights.data(), to[2], c, wide});
      } else {
        BlendBytes(line, xs, c, wide);
      }
      return wide;
    };
    for (int64_t row = begin; row < end; ++row) {
      const int64_t y = row % to[1], zero = 0;
      const In* const image = in + row / to[1] * from[1] * in_row;
      if (r.method != Resampling::kBilinear) {
        std::copy_n(widened(image + ys.lower[y], nullptr), out_row, out + row * out_row);
        continue;
      }
      const In *top = image + ys.lower[y], *bottom = image + ys.upper[y];
      kernels.blend({widened(top, bottom), widened(bottom, top), &zero, &zero, &ys.weights[y], 1,
                     out_row, out + row * out_row});
    }
  });
}

#define MKL_INSTANTIATE(T)                      \
  template decltype(Resize<T, T>) Resize<T, T>; \
  template decltype(Resize<T, uint8_t>) Resize<T, uint8_t>;
MKL_EACH_ELEMENT(MKL_INSTANTIATE)

}  // namespace mkl
