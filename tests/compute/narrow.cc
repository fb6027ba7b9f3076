// Layers on bytes and bfloat16, against plain loops in double on the numbers that those stand for.
#include <cstring>

#include "compute/narrow_layers.h"
#include "compute/requantize.h"
#include "harness.h"

namespace mkl::test {
namespace {

constexpr Element kElements[] = {Element::kFloat, Element::kByte, Element::kBfloat};

double NearestBfloat(double x) {
  int exponent;
  const double fraction = std::frexp(x, &exponent);
  return std::ldexp(std::nearbyint(fraction * 256) / 256, exponent);
}

// A random matrix of any element.
struct Held {
  Held(Element e, int64_t row_count, int64_t column_count, double size = 1)
      : element(e),
        rows(row_count),
        columns(column_count),
        stride(RoundUp(columns * BytesOf(e), kGroupBytes)),
        bytes(rows * stride) {
    const bool has_zeros = Pick(0, 1);
    for (int64_t c = 0; e == Element::kByte && c < columns; ++c) {
      inverses.push_back(1 / scales.emplace_back(size * Pick(50, 200) / 12800));
      if (has_zeros) zero_points.push_back(Pick(0, 255));
    }
    const Numbers numbers = Random(rows * columns, size);
    for (int64_t i = 0; i < rows * columns; ++i) {
      const float x = e == Element::kBfloat ? NearestBfloat(numbers[i]) : numbers[i];
      std::memcpy(At(i), reinterpret_cast<const char*>(&x) + 4 - BytesOf(e), BytesOf(e));
      if (e == Element::kByte) *At(i) = Pick(0, 2) ? Pick(0, 255) : 255;
    }
  }

  uint8_t* At(int64_t i) { return &bytes[i / columns * stride + i % columns * BytesOf(element)]; }
  double Zero(int64_t i) const { return zero_points.empty() ? 0 : zero_points[i % columns]; }

  Numbers Values() {
    Numbers values;
    for (int64_t i = 0; i < rows * columns; ++i) {
      float x = 0;
      std::memcpy(reinterpret_cast<char*>(&x) + 4 - BytesOf(element), At(i), BytesOf(element));
      values.push_back(scales.empty() ? x : (*At(i) - Zero(i)) * scales[i % columns]);
    }
    return values;
  }

  TypedMatrix View() {
    auto data = [](const std::vector<float>& v) { return v.empty() ? nullptr : v.data(); };
    return {bytes.data(), element, stride, data(scales), data(zero_points), data(inverses)};
  }

  // Each value is the nearest that it can hold, give or take the rounding of float32.
  void ExpectNearest(const Numbers& expected, const std::string& what) {
    const Numbers actual = Values();
    bool holds = true;
    for (size_t i = 0; i < expected.size(); ++i) {
      double x = expected[i], slack = 1e-4 * (1 + std::abs(x));
      if (element == Element::kBfloat) slack += std::abs(x) / 256;
      if (element == Element::kByte) {
        const double channel_scale = scales[i % columns];
        x = std::clamp(x, -Zero(i) * channel_scale, (255 - Zero(i)) * channel_scale),
        slack += channel_scale / 2;
      }
      holds &= std::abs(x - actual[i]) <= slack;
    }
    Expect(holds, what);
  }

  const Element element;
  const int64_t rows, columns, stride;
  std::vector<uint8_t> bytes;
  std::vector<float> scales, inverses, zero_points;
};

// A random epilogue, and the output that it goes to.
struct FusedEpilogue {
  FusedEpilogue(int64_t rows, int64_t columns, Element element)
      : out(element, rows, columns, 2),
        addend(kElements[Pick(0, element == Element::kByte ? 1 : 2)], rows, columns),
        bias(As<float>(Random(columns))),
        adds(Pick(0, 1)),
        activation{static_cast<Activation::Kind>(Pick(0, Pick(0, 1) ? 2 : Activation::kGeluTanh)),
                   0.25} {}

  Requantization View() {
    return {{},          adds ? addend.View() : TypedMatrix(),
            out.View(),  out.rows,
            out.columns, nullptr,
            bias.data(), activation};
  }

  void Check(Numbers sums, const std::string& what) {
    const Numbers added = addend.Values();
    for (size_t i = 0; i < sums.size(); ++i) {
      sums[i] = Activate(activation, sums[i] + bias[i % out.columns] + adds * added[i]);
    }
    out.ExpectNearest(sums, what);
  }

  Held out, addend;
  std::vector<float> bias;
  bool adds;
  Activation activation;
};

ConvShape RandomShape(bool depthwise) {
  const int64_t window = PickOf({1, 3, 3, 5, 2}), stride = Pick(1, 2), dilation = PickOf({1, 1, 2});
  const int64_t least = (window - 1) * dilation + 1, pad = Pick(0, window / 2);
  const int64_t in = depthwise ? PickOf({2, 16, 40, 83}) : PickOf({1, 3, 8, 21});
  return {Pick(1, 2),
          Along(least + Pick(0, 3), window, pad, stride, dilation),
          Along(least + PickOf({0, 7, 15, 32}), window, pad, stride, dilation),
          in,
          depthwise ? in : PickOf({1, 16, 24, 50, 70}),
          depthwise ? in : 1};
}

Numbers Convolved(const ConvShape& s, const Numbers& in, const Numbers& filter) {
  Numbers out(s.pixels() * s.out_channels);
  const int64_t each = s.in_channels / s.groups;
  for (int64_t p = 0; p < s.pixels(); ++p) {
    for (int64_t tap = 0; tap < s.y.window * s.x.window; ++tap) {
      const int64_t y =
          p / s.x.out % s.y.out * s.y.stride + tap / s.x.window * s.y.dilation - s.y.before;
      const int64_t x = p % s.x.out * s.x.stride + tap % s.x.window * s.x.dilation - s.x.before;
      if (y < 0 || y >= s.y.in || x < 0 || x >= s.x.in) continue;
      const double* pixel =
          &in[((p / s.x.out / s.y.out * s.y.in + y) * s.x.in + x) * s.in_channels];
      for (int64_t i = 0; i < each * s.out_channels; ++i) {
        const int64_t c = i % s.out_channels;
        out[p * s.out_channels + c] +=
            pixel[s.groups > 1 ? c : i / s.out_channels] * filter[tap * each * s.out_channels + i];
      }
    }
  }
  return out;
}

void Products(const Context& context) {
  for (int trial = 0; trial < 12; ++trial) {
    const ConvShape s = RandomShape(false);
    const bool on_bytes = trial % 3, dynamic = trial % 3 == 2;
    Held in(on_bytes ? Element::kByte : Element::kBfloat, s.batch * s.y.in * s.x.in, s.in_channels);
    Numbers x = in.Values(), filter = Random(s.depth() * s.out_channels, 1 / std::sqrt(s.depth()));
    std::vector<RowQuantization> ranges(s.batch);
    if (dynamic) {
      in.scales.clear(), in.inverses.clear(), in.zero_points.clear();
      QuantizeDynamically(context, As<float>(x).data(), s.batch, s.y.in * s.x.in, s.in_channels,
                          in.View(), ranges.data());
      bool is_nearest = true;
      for (size_t i = 0; i < x.size(); ++i) {
        const RowQuantization range = ranges[i * s.batch / x.size()];
        const double held = (*in.At(i) - range.zero_point) * range.scale;
        is_nearest &= std::abs(held - x[i]) <= 0.51 * range.scale;
        x[i] = held;
      }
      Expect(is_nearest, "run-time ranges");
    }
    // The largest weights beside the largest bytes are what saturates a sum of 16 bits.
    const int limit = PickOf({kPairLimit / 2, 128});
    const std::vector<float> floats = As<float>(filter), scale(s.out_channels, 0.02f / s.depth());
    std::vector<int8_t> rounded;
    for (size_t i = 0; i < filter.size(); ++i) {
      rounded.push_back(std::min<int64_t>(127, PickOf({-limit, limit, Pick(-limit, limit)})));
      const double channel_scale =
          in.scales.empty() ? 1 : in.scales[i / s.out_channels % s.in_channels];
      filter[i] = on_bytes ? rounded[i] * scale[0] / channel_scale : NearestBfloat(filter[i]);
    }
    const TypedMatrix view = in.View();
    const Matrix<float> matrix = {floats.data(),  s.depth(), s.out_channels,
                                  s.out_channels, 1,         on_bytes ? scale.data() : nullptr};
    const NarrowWeights packed =
        PackNarrow(context, {matrix}, on_bytes ? rounded.data() : nullptr,
                   {in.element, s.in_channels, view.scales, view.zero_points, nullptr, dynamic}, 0);
    FusedEpilogue fused(s.pixels(), s.out_channels, kElements[dynamic ? 0 : Pick(0, 2)]);
    ConvolveNarrow(context, PlanNarrow(context.machine, in.element, s, Preference::kDirect), s,
                   {view, dynamic ? ranges.data() : nullptr}, packed, fused.View());
    fused.Check(Convolved(s, x, filter), "product " + Show({trial, s.depth(), s.out_channels}));
  }
}

void WidenedProducts(const Context& given) {
  Context context = given;
  context.machine.extensions.amx = false;
  for (int trial = 0; trial < 6; ++trial) {
    const bool by_taps = trial % 3 == 0;
    const int64_t dilation = by_taps ? 6 : 1, pad = by_taps ? dilation : Pick(0, 1);
    const int64_t width = by_taps ? 7 : PickOf({8, 27, 53});
    const ConvShape s = {Pick(1, 2),
                         Along(by_taps ? 5 : 8 + 2 * (1 - pad), 3, pad, 1, dilation),
                         Along(width, 3, pad, 1, dilation),
                         PickOf({33, 48}),
                         PickOf({19, 64, 83}),
                         1};
    Held in(Element::kBfloat, s.batch * s.y.in * s.x.in, s.in_channels);
    const Numbers filter = Random(s.depth() * s.out_channels, 1 / std::sqrt(s.depth()));
    const std::vector<float> floats = As<float>(filter);
    const Matrix<float> matrix = {floats.data(), s.depth(), s.out_channels, s.out_channels, 1};
    const auto plan = PlanWidened(context.machine, s, Preference::kWinograd);
    Expect(plan || width == 8, "a widened plan for " + Show(s.input()));
    if (!plan) continue;  // too few tiles of four by four
    FusedEpilogue fused(s.pixels(), s.out_channels,
                        PickOf({0, 1}) ? Element::kFloat : Element::kBfloat);
    Expect(ConvolveWidened(context, *plan, s, in.View(), {matrix}, fused.View()), "all is finite");
    fused.Check(Convolved(s, in.Values(), filter), "widened product " + Show(s.input()));
  }
}

// With this CPU's extensions, and without.
void NarrowProducts(const Context& given) {
  Context context = given;
  WidenedProducts(context);
  Products(context);
  Extensions& own = context.machine.extensions;
  own.vnni = HasVnni(context.machine.isa);
  own.bfloat16 = context.machine.isa == Isa::kAvx512 && __builtin_cpu_supports("avx512bf16");
  if (own.vnni || own.bfloat16) Products(context);
}

void NarrowWindows(const Context& context) {
  for (int trial = 0; trial < 12; ++trial) {
    const ConvShape s = RandomShape(true);
    Held in(kElements[1 + trial % 2], s.batch * s.y.in * s.x.in, s.in_channels);
    const Numbers filter = Random(s.depth() * s.out_channels, 0.3);
    FusedEpilogue fused(s.pixels(), s.out_channels, kElements[Pick(0, 2)]);
    DepthwiseNarrow(context, PlanNarrow(context.machine, in.element, s, Preference::kDirect), s,
                    in.View(), As<float>(filter).data(), fused.View());
    fused.Check(Convolved(s, in.Values(), filter), "depthwise " + Show(s.input()));
    if (s.x.dilation > 1) continue;

    const PoolAxis y = {s.y, Pick(0, s.y.before)}, x = {s.x, 0, Pick(0, s.x.after)};
    std::vector<float> floats(s.pixels() * s.in_channels);
    Pool<float>(context, {s.input()}, As<float>(in.Values()).data(), y, x, Pooling::kMaximum, -1e9,
                floats.data());
    Held out(in.element, s.pixels(), s.in_channels);
    out.scales = in.scales, out.zero_points = in.zero_points;
    MaxPoolNarrow(context, s.input(), in.View(), y, x, out.bytes.data());
    ExpectNear(out.Values(), floats, "max pool " + Show(s.input()));
    Pool<float>(context, {s.input()}, As<float>(in.Values()).data(), y, x, Pooling::kAverage, 0,
                floats.data());
    AveragePoolNarrow(context, s.input(), in.View(), y, x, fused.out.View());
    fused.out.ExpectNearest({floats.begin(), floats.end()}, "average pool " + Show(s.input()));
  }
}

void Requantizations(const Context& context) {
  for (Element from : kElements) {
    for (Element to : kElements) {
      Held in(from, PickOf({1, 30, 500}), Pick(0, 1) ? Pick(1, 150) : 3);
      FusedEpilogue fused(in.rows, in.columns, to);
      Requantization r = fused.View();
      r.in = in.View();
      if (in.columns == 3) {  // a colour image, with no epilogue
        fused.bias.assign(3, 0), fused.adds = false, fused.activation = {};
        r = {in.View(), {}, fused.out.View(), in.rows, 3};
      }
      uint64_t count = 0;
      const Clipping clipping = {static_cast<const char*>(r.out.data), in.rows * r.out.stride,
                                 &count};
      r.out.clipping = &clipping;
      Requantize(context, r);
      Expect(count < Clipping::kInvalid, "finite numbers are valid");
      fused.Check(in.Values(), "requantization " + Show({int(from), int(to), in.columns}));
      if (from != Element::kFloat) continue;
      // An activation may make a finite number of an infinite one.
      const float bad = r.activation.kind || Pick(0, 1) ? NAN : INFINITY;
      std::memcpy(in.At(Pick(0, in.rows * in.columns - 1)), &bad, sizeof bad);
      Requantize(context, r);
      Expect((count >= Clipping::kInvalid) == (to == Element::kByte),
             "bytes cannot hold NaN or Inf");
    }
  }
}

void Nothing(const Context&) {}
const Test kProducts("NarrowProducts", NarrowProducts, Nothing);
const Test kWindows("NarrowWindows", NarrowWindows, Nothing);
const Test kRequantizations("Requantizations", Requantizations, Nothing);

}  // namespace
}  // namespace mkl::test
