// Sliding windows that treat each channel alone: depthwise convolution and pooling.
#pragma once

// The taps of the window at output `position` that fall inside the input.
struct Taps {
  int64_t origin, first, end;
  MKL_INLINE Taps(const Axis& a, int64_t position)
      : origin(position * a.stride - a.before), first(0), end(a.window) {
    while (first < end && origin + first * a.dilation < 0) ++first;
    while (first < end && origin + (end - 1) * a.dilation >= a.in) --end;
  }
};

// `Pixels` neighbouring outputs that use the same taps, by `Vectors` vectors of channels.
template <int Pixels, int Vectors, typename Lanes>
MKL_INLINE void DepthwiseBlock(const DepthwiseRow& d, const Finisher& finisher, const Taps& ys,
                               const Taps& xs, int64_t x, int64_t channel, Lanes lanes) {
  const int64_t channels = d.channels, pixel_step = d.x.stride * channels;
  const int64_t tap_step = d.x.dilation * channels;
  Vec sums[Pixels][Vectors] = {};
  for (int64_t ky = ys.first; ky < ys.end; ++ky) {
    const float* in = d.image + ((ys.origin + ky * d.y.dilation) * d.x.in + xs.origin) * channels +
                      xs.first * tap_step + channel;
    const float* weights = d.weights + (ky * d.x.window + xs.first) * channels + channel;
    for (int64_t kx = xs.first; kx < xs.end; ++kx, in += tap_step, weights += channels) {
      MKL_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const Vec weight = Load(weights + v * kWidth, lanes);
        MKL_UNROLL
        for (int p = 0; p < Pixels; ++p) {
          sums[p][v] += weight * Load(in + p * pixel_step + v * kWidth, lanes);
        }
      }
    }
  }
  MKL_UNROLL
  for (int p = 0; p < Pixels; ++p) {
    MKL_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const int64_t c = channel + v * kWidth;
      finisher.Put(sums[p][v], d.out, (x + p) * channels + c, c, lanes);
    }
  }
}

template <int Pixels, int Vectors>
void DepthwisePixels(const DepthwiseRow& given, const Taps ys, const Taps xs, int64_t x) {
  const DepthwiseRow d = given;
  const Finisher finisher(d.epilogue);
  int64_t channel = 0;
  for (; channel + Vectors * kWidth <= d.channels; channel += Vectors * kWidth) {
    DepthwiseBlock<Pixels, Vectors>(d, finisher, ys, xs, x, channel, Whole{});
  }
  EachVector(channel, d.channels, [&](int64_t c, auto lanes) MKL_LAMBDA {
    DepthwiseBlock<Pixels, 1>(d, finisher, ys, xs, x, c, lanes);
  });
}

void Depthwise(const DepthwiseRow& d) {
  constexpr int kPixels = 4;
  const Taps ys(d.y, d.row);
  for (int64_t x = 0; x < d.x.out;) {
    const Taps xs(d.x, x);
    if (x + kPixels <= d.x.out && xs.first == 0 && Taps(d.x, x + kPixels - 1).end == d.x.window &&
        xs.end == d.x.window) {
      DepthwisePixels<kPixels, 2>(d, ys, xs, x);
      x += kPixels;
    } else {
      DepthwisePixels<1, 6>(d, ys, xs, x++);
    }
  }
  Finisher(d.epilogue).Complete(d.out, d.channels, d.x.out, d.channels);
}

template <int Vectors, bool Maximum, typename Lanes>
MKL_INLINE void PoolBlock(const PoolPixel& p, int64_t channel, Lanes lanes) {
  Vec results[Vectors];
  MKL_UNROLL
  for (int v = 0; v < Vectors; ++v) results[v] = Splat(p.initial);
  for (int64_t y = 0; y < p.rows; ++y) {
    const float* in = p.in + y * p.row_stride + channel;
    for (int64_t x = 0; x < p.columns; ++x, in += p.channels) {
      MKL_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const Vec value = Load(in + v * kWidth, lanes);
        results[v] = Maximum ? AtLeast(results[v], value) : results[v] + value;
      }
    }
  }
  MKL_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    Store(p.out + channel + v * kWidth, results[v] * p.factor, lanes);
  }
}

template <bool Maximum>
MKL_INLINE void PoolChannels(const PoolPixel p) {
  int64_t channel = 0;
  for (; channel + 4 * kWidth <= p.channels; channel += 4 * kWidth) {
    PoolBlock<4, Maximum>(p, channel, Whole{});
  }
  EachVector(channel, p.channels,
             [&](int64_t c, auto lanes) MKL_LAMBDA { PoolBlock<1, Maximum>(p, c, lanes); });
}

void Pool(const PoolPixel& p) { p.maximum ? PoolChannels<true>(p) : PoolChannels<false>(p); }
