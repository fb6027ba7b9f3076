#include "compute/patches.h"

namespace mkl {
namespace {

template <typename T>
Array<T> Padded(const Context& context, const ConvShape& s, const T* in, const T* blanks) {
  const int64_t height = Covered(s.y), width = Covered(s.x), c = s.in_channels;
  const Array<T> padded = context.Temporary<T>(Count({s.batch, height, width, c}));
  const int64_t left = std::clamp<int64_t>(s.x.before, 0, width);
  const int64_t skipped = std::clamp<int64_t>(-s.x.before, 0, s.x.in);
  const int64_t kept = std::min(s.x.in - skipped, width - left);
  context.ParallelRanges(s.batch * height, width * c, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t y = row % height - s.y.before;
      T* out = padded.get() + row * width * c;
      T* const row_end = out + width * c;
      auto pad = [&](T* until) {
        if (!blanks) out = std::fill_n(out, until - out, T{});
        while (out < until) out = std::copy_n(blanks + row / height * c, c, out);
      };
      if (y >= 0 && y < s.y.in) {
        pad(out + left * c);
        out = std::copy_n(in + ((row / height * s.y.in + y) * s.x.in + skipped) * c, kept * c, out);
      }
      pad(row_end);
    }
  });
  return padded;
}

// The offset of one buffer from another.
template <typename T>
int64_t Distance(const T* from, const T* to) {
  return (reinterpret_cast<intptr_t>(to) - reinterpret_cast<intptr_t>(from)) / int64_t{sizeof(T)};
}

}  // namespace

template <typename T>
Patches<T>::Patches(const Context& context, const ConvShape& s, const T* image, const T* blanks,
                    bool pads_whole)
    : shape_(s), height_(s.y.in), width_(s.x.in), in_place_{0, s.x.out} {
  const bool pads_rows = s.y.before || Covered(s.y) > s.y.in;
  const bool pads_columns = s.x.before || Covered(s.x) > s.x.in;
  const Range inside = {Reach(s.x, 0).begin, Reach(s.x, s.x.window - 1).end};
  const bool is_long_sequence = s.y.window == 1 && !pads_rows && 2 * inside.size() > s.x.out;
  if (pads_columns && is_long_sequence && !pads_whole) {
    in_place_ = inside, shift_ = s.x.before;
    ends_[0] = PaddedEnd(context, image, blanks, {0, inside.begin});
    ends_[1] = PaddedEnd(context, image, blanks, {inside.end, s.x.out});
  } else if (pads_rows || pads_columns) {
    padded_ = Padded(context, s, image, blanks);
    image = padded_.get();
    height_ = Covered(s.y);
    width_ = Covered(s.x);
  }
  // Without dilation, a row of the window is one run of memory.
  const int64_t pixels = s.x.dilation == 1 ? s.x.window : 1;
  for (int64_t y = 0; y < s.y.window; ++y) {
    for (int64_t x = 0; x < s.x.window; x += pixels) {
      taps_.push_back((y * s.y.dilation * width_ + x * s.x.dilation) * s.in_channels);
    }
  }
  const int64_t taps = taps_.size();
  rows_ = {image, s.pixels(), pixels * s.in_channels, 0, nullptr, taps_.data(), taps};
}

template <typename T>
typename Patches<T>::End Patches<T>::PaddedEnd(const Context& context, const T* image,
                                               const T* blanks, Range columns) const {
  if (columns.size() == 0) return {};
  ConvShape s = shape_;
  s.x.out = columns.size(), s.x.before -= columns.begin * s.x.stride;
  return {Padded(context, s, image, blanks), columns.begin, Covered(s.x)};
}

template <typename T>
void Patches<T>::Locate(Range pixels, int64_t* offsets) const {
  const ConvShape s = shape_;
  const int64_t row = pixels.begin / s.x.out;
  int64_t x = pixels.begin % s.x.out, y = row % s.y.out, image = row / s.y.out;
  for (int64_t i = 0; i < pixels.size(); ++i) {
    if (x >= in_place_.begin && x < in_place_.end) {
      offsets[i] =
          ((image * height_ + y * s.y.stride) * width_ + x * s.x.stride - shift_) * s.in_channels;
    } else {
      const End& end = ends_[x >= in_place_.end];
      const int64_t line = image * Covered(s.y) + y * s.y.stride;
      const int64_t pixel = line * end.width + (x - end.first) * s.x.stride;
      offsets[i] = Distance(rows_.data, end.pixels.get()) + pixel * s.in_channels;
    }
    if (++x < s.x.out) continue;
    x = 0;
    if (++y == s.y.out) y = 0, ++image;
  }
}

#define MKL_INSTANTIATE(T) template class Patches<T>;
MKL_EACH_ELEMENT(MKL_INSTANTIATE)
MKL_INSTANTIATE(uint8_t)

}  // namespace mkl
