// Dense layers, convolutions, their gradients and attention, against plain loops in double.
#include "compute/attention.h"
#include "compute/convolution.h"
#include "compute/product.h"
#include "harness.h"

namespace mkl::test {
namespace {

std::string Text(const ConvShape& s) {
  return Show(s.input()) + " to " + Show(s.output()) + " by " +
         Show({s.y.window, s.x.window, s.y.stride, s.x.stride, s.y.dilation, s.x.dilation});
}

// Calls body(input, filter, output) with the indices of each multiplication.
template <typename Body>
void EachTerm(const ConvShape& s, const Body& body) {
  const int64_t each = s.in_channels / s.groups, columns = s.out_channels;
  for (int64_t pixel = 0; pixel < s.pixels(); ++pixel) {
    for (int64_t tap = 0; tap < s.y.window * s.x.window; ++tap) {
      const int64_t row = pixel / s.x.out;
      const int64_t y = row % s.y.out * s.y.stride + tap / s.x.window * s.y.dilation - s.y.before;
      const int64_t x = pixel % s.x.out * s.x.stride + tap % s.x.window * s.x.dilation - s.x.before;
      if (y < 0 || y >= s.y.in || x < 0 || x >= s.x.in) continue;
      const int64_t in = ((row / s.y.out * s.y.in + y) * s.x.in + x) * s.in_channels;
      for (int64_t c = 0; c < each; ++c) {
        for (int64_t o = 0; o < columns; ++o) {
          body(in + (s.groups > 1 ? o : c), (tap * each + c) * columns + o, pixel * columns + o);
        }
      }
    }
  }
}

// A convolution with random weights and a random epilogue.
struct Layer {
  explicit Layer(const ConvShape& shape, bool may_add = true)
      : s(shape),
        filter(Random(s.depth() * s.out_channels, 1 / std::sqrt(s.depth()))),
        scale(Random(Pick(0, 1) * s.out_channels)),
        bias(Random(Pick(0, 1) * s.out_channels)),
        addend(Random(may_add * Pick(0, 1) * Count(s.output()))),
        activation{static_cast<Activation::Kind>(Pick(0, Activation::kGeluTanh)), 0.25f} {}

  Numbers Of(const Numbers& in) const {
    Numbers out(Count(s.output()));
    EachTerm(s, [&](int64_t i, int64_t w, int64_t o) { out[o] += in[i] * filter[w]; });
    for (size_t i = 0; i < out.size(); ++i) {
      if (!scale.empty()) out[i] *= scale[i % s.out_channels];
      if (!bias.empty()) out[i] += bias[i % s.out_channels];
      out[i] = Activate(activation, addend.empty() ? out[i] : out[i] + addend[i]);
    }
    return out;
  }

  ConvShape s;
  Numbers filter, scale, bias, addend;
  Activation activation;
};

// The same, as a kernel takes it.
template <typename T>
struct Typed {
  explicit Typed(const Layer& l)
      : filter(As<T>(l.filter)),
        scale(As<T>(l.scale)),
        bias(As<T>(l.bias)),
        addend(As<T>(l.addend)),
        weights{{filter.data(), l.s.depth(), l.s.out_channels, l.s.out_channels, 1, scale.data()}},
        epilogue{bias.data(), addend.data(), l.activation} {}

  std::vector<T> filter, scale, bias, addend;
  Weights<T> weights;
  Epilogue<T> epilogue;
};

ConvShape RandomShape(bool depthwise) {
  auto axis = [] {
    const int64_t window = PickOf({1, 2, 3, 3, 5}), dilation = PickOf({1, 1, 1, 2});
    return Along(Pick(1, 9) + (window - 1) * dilation, window, Pick(0, window / 2 + 1),
                 PickOf({1, 1, 2, 3}), dilation);
  };
  const int64_t in = depthwise ? Pick(2, 150) : Pick(1, 20);
  return {Pick(1, 2), axis(), axis(), in, depthwise ? in : Pick(1, 100), depthwise ? in : 1};
}

template <typename T>
void Check(const Context& context, const ConvPlan& plan, const ConvShape& s, Algorithm expected,
           bool with_nan = false) {
  const Layer layer(s);
  const Typed<T> typed(layer);
  Numbers in = Random(Count(s.input()));
  if (with_nan) in[in.size() / 2] = NAN;
  std::vector<T> out = Unwritten<T>(Count(s.output()));
  const int64_t before = context.tally[expected];
  Convolve(context, plan, s, As<T>(in).data(), typed.weights, typed.epilogue, out.data());
  ExpectNear(layer.Of(in), out, Text(s));
  Expect(context.tally[expected] == before + 1, Text(s) + " ran another algorithm");
}

template <typename T>
ConvPlan PlanOf(const Context& context, const ConvShape& s, Preference preference) {
  return PlanConv(context.machine, kTypeOf<T>, s, preference, true);
}

template <typename T>
void DenseProducts(const Context& context) {
  for (int i = 0; i < 12; ++i) {
    const ProductShape p = {PickOf({1, 2, Pick(3, 13), Pick(14, 300)}), Pick(1, 200),
                            PickOf({Pick(1, 200), 16 * Pick(1, 12)})};
    const Layer layer({1, Along(1, 1, 0), Along(p.rows, 1, 0), p.depth, p.columns, 1});
    Typed<T> typed(layer);
    if (i % 2) {  // stored transposed
      for (int64_t j = 0; j < p.depth * p.columns; ++j) {
        typed.filter[j % p.columns * p.depth + j / p.columns] = layer.filter[j];
      }
      typed.weights.matrix.depth_stride = 1, typed.weights.matrix.column_stride = p.depth;
    }
    const Numbers in = Random(p.rows * p.depth);
    auto run = [&](const ProductPlan& plan) {
      std::vector<T> out = Unwritten<T>(p.rows * p.columns);
      Dense(context, plan, As<T>(in).data(), typed.weights, typed.epilogue, out.data());
      return out;
    };
    ProductPlan plan = PlanProduct(context.machine, kTypeOf<T>, p);
    const std::vector<T> out = run(plan);
    const std::string what = Show({p.rows, p.depth, p.columns});
    ExpectNear(layer.Of(in), out, what);

    const int64_t width = context.kernels<T>().tile.width;
    plan.grid.columns = {p.columns, Pick(1, DivUp(p.columns, width)), width};
    Expect(run(plan) == out, what + " is rounded otherwise when it is cut otherwise");
    plan.depth_block = Pick(1, 30);
    ExpectNear(layer.Of(in), run(plan), what + " in slices");
  }
}
MKL_TEST(DenseProducts);

// Only the ends of these are copied to be padded.
template <typename T>
void LongSequences(const Context& context) {
  for (int i = 0; i < 8; ++i) {
    const int64_t window = Pick(2, 5), dilation = Pick(1, 3), span = (window - 1) * dilation;
    Axis x = Along(Pick(60, 90), window, Pick(0, span), Pick(1, 3), dilation);
    if (i % 2) x.after = 0, x.out = (x.in + x.before - span - 1) / x.stride + 1;  // causal
    const ConvShape s = {
        Pick(1, 3), Along(Pick(1, 4), 1, 0, Pick(1, 2)), x, Pick(1, 9), Pick(1, 20), 1};
    Check<T>(context, PlanOf<T>(context, s, Preference::kDirect), s, Algorithm::kDirect);
  }
}
MKL_TEST(LongSequences);

template <typename T>
void DirectAndDepthwise(const Context& context) {
  for (int i = 0; i < 12; ++i) {
    const ConvShape s = RandomShape(i % 2);
    ConvPlan plan = PlanOf<T>(context, s, Preference::kDirect);
    if (i % 4 == 0) plan.direct.depth_block = Pick(1, 100);
    const bool by_taps = plan.algorithm == Algorithm::kTapByTap;
    Check<T>(context, plan, s,
             i % 2     ? Algorithm::kDepthwise
             : by_taps ? Algorithm::kTapByTap
                       : Algorithm::kDirect);
  }
  // Few rows and many channels, which many threads have to split.
  const ConvShape s = {1, Along(7, 3, 1), Along(7, 3, 1), 999, 999, 999};
  Check<T>(context, PlanOf<T>(context, s, Preference::kAuto), s, Algorithm::kDepthwise);
}
MKL_TEST(DirectAndDepthwise);

template <typename T>
void WideDilations(const Context& context) {
  for (int64_t rate : {6, 9, 20}) {
    const ConvShape s = {Pick(1, 3),
                         Along(Pick(1, 8), 3, rate, 1, rate),
                         Along(Pick(1, 8), 3, rate, Pick(1, 2), rate),
                         Pick(32, 70),
                         Pick(1, 150),
                         1};
    Check<T>(context, PlanOf<T>(context, s, Preference::kAuto), s, Algorithm::kTapByTap);
  }
}
MKL_TEST(WideDilations);

template <typename T>
void TransposedConvolutions(const Context& context) {
  for (int i = 0; i < 6; ++i) {
    const ConvShape s = RandomShape(false);
    const Numbers in = Random(Count(s.output())), filter = Random(s.depth() * s.out_channels, 0.1);
    const Numbers scale = Random(s.in_channels), bias = Random(s.in_channels);
    Numbers expected(Count(s.input()));
    EachTerm(s, [&](int64_t o, int64_t w, int64_t x) { expected[o] += in[x] * filter[w]; });
    for (size_t j = 0; j < expected.size(); ++j) {
      expected[j] = std::max(0.0, expected[j] * scale[j % s.in_channels] + bias[j % s.in_channels]);
    }
    std::vector<T> out = Unwritten<T>(expected.size());
    ConvolveTransposed<T>(context, s, As<T>(in).data(),
                          {{As<T>(filter).data(), 0, 0, 0, 0, As<T>(scale).data()}},
                          {As<T>(bias).data(), nullptr, {Activation::kRelu}}, out.data());
    ExpectNear(expected, out, Text(s));
  }
}
MKL_TEST(TransposedConvolutions);

// Each slice of the result is a sum of 2-D convolutions.
template <typename T>
void Volumes(const Context& context) {
  for (int i = 0; i < 3; ++i) {
    ConvShape flat = RandomShape(false);
    flat.batch = 1;
    const Axis z = Along(Pick(3, 5), Pick(1, 2), Pick(0, 1), Pick(1, 2), Pick(1, 2));
    const VolumeShape s = {Pick(1, 2), z, flat.y, flat.x, flat.in_channels, flat.out_channels};
    const int64_t slice = Count(flat.input()), taps = flat.depth() * s.out_channels;
    const Numbers in = Random(s.batch * z.in * slice), filter = Random(z.window * taps, 0.1);
    Numbers expected(Count(s.output()));
    for (int64_t j = 0; j < s.batch * z.out * z.window; ++j) {
      const int64_t k = j % z.window, to = j / z.window,
                    from = to % z.out * z.stride + k * z.dilation - z.before;
      if (from < 0 || from >= z.in) continue;
      const double* image = in.data() + (to / z.out * z.in + from) * slice;
      double* sums = expected.data() + to * Count(flat.output());
      EachTerm(flat, [&](int64_t x, int64_t w, int64_t o) {
        sums[o] += image[x] * filter[k * taps + w];
      });
    }
    std::vector<T> out = Unwritten<T>(expected.size());
    ConvolveVolume<T>(
        context, PlanProduct(context.machine, kTypeOf<T>, s.product()), s, As<T>(in).data(),
        {{As<T>(filter).data(), s.product().depth, s.out_channels, s.out_channels, 1}}, {},
        out.data());
    ExpectNear(expected, out, Text(flat));
  }
}
MKL_TEST(Volumes);

template <typename T>
void EveryWinogradTilingAndSchedule(const Context& context) {
  const int64_t width = context.kernels<T>().tile.width;
  for (int i = 0; i < kWinogradTilingCount; ++i) {
    for (auto schedule :
         {WinogradPlan::kByTiles, WinogradPlan::kByChannels, WinogradPlan::kByPositions}) {
      auto axis = [](int window) {
        const int64_t dilation = PickOf({1, 1, 2, 3});
        return Along((window - 1) * dilation + Pick(1, 14), window, Pick(0, window / 2), 1,
                     dilation);
      };
      const WinogradTiling& tiling = kWinogradTilings[i];
      const ConvShape s = {Pick(1, 2),  axis(tiling.window_h), axis(tiling.window_w),
                           Pick(1, 40), Pick(1, 140),          1};
      ConvPlan plan = PlanOf<T>(context, s, Preference::kWinograd);
      WinogradPlan& w = plan.winograd;
      w.map = TileMap(i, s);
      w.schedule = schedule;
      auto cut = [&](int64_t channels) {
        return Grid{{w.map.tiles, Pick(1, w.map.tiles)},
                    {channels, Pick(1, DivUp(channels, width)), width}};
      };
      w.inputs = cut(s.in_channels), w.products = cut(s.out_channels);
      w.outputs = cut(s.out_channels);
      if (schedule == WinogradPlan::kByPositions) w.products.layers = w.map.positions;
      const int64_t fell_back = context.tally[Algorithm::kDirectAfterWinograd];
      Check<T>(context, plan, s, Algorithm::kWinograd);
      Expect(context.tally[Algorithm::kDirectAfterWinograd] == fell_back, Text(s) + " fell back");
    }
  }
}
MKL_TEST(EveryWinogradTilingAndSchedule);

template <typename T>
void WinogradAsPlanned(const Context& context) {
  const ConvShape s = {1, Along(7, 3, 1), Along(7, 3, 1), 100, 200, 1};
  const ConvPlan plan = PlanOf<T>(context, s, Preference::kAuto);
  Check<T>(context, plan, s, Algorithm::kWinograd);
  Check<T>(context, plan, s, Algorithm::kDirectAfterWinograd, true);
}
MKL_TEST(WinogradAsPlanned);

template <typename T>
void RowByRow(const Context& context) {
  for (int form = 1; form <= 3; ++form) {
    const bool expands = form & 1, projects = form & 2;
    const int64_t wide = Pick(2, 40), window = PickOf({3, 5}), stride = Pick(1, 2);
    const Axis y = Along(Pick(5, 12), window, window / 2, stride);
    const Axis x = Along(Pick(24, 70), window, window / 2, stride);
    std::vector<ConvShape> shapes = {{2, y, x, wide, wide, wide}};
    if (expands)
      shapes.insert(shapes.begin(), {2, Along(y.in, 1, 0), Along(x.in, 1, 0), 5, wide, 1});
    if (projects) shapes.push_back({2, Along(y.out, 1, 0), Along(x.out, 1, 0), wide, 7, 1});

    const Numbers in = Random(Count(shapes[0].input()));
    Numbers expected = in;
    std::vector<Typed<T>> typed;
    std::vector<Stage<T>> stages;
    typed.reserve(shapes.size());
    for (const ConvShape& s : shapes) {
      const Layer layer(s, &s == &shapes.back());
      expected = layer.Of(expected);
      const Typed<T>& stage = typed.emplace_back(layer);
      stages.push_back({s, stage.weights, stage.epilogue});
    }
    // No tensor fits in a cache of no size.
    auto plan = PlanRowByRow({context.machine.isa, {0, 0}, 1}, kTypeOf<T>, shapes);
    Expect(plan.has_value(), "no plan for " + Text(shapes[0]));
    if (!plan) continue;
    plan->grid.rows.parts = Pick(1, plan->grid.rows.size);
    std::vector<T> out = Unwritten<T>(expected.size());
    ConvolveRowByRow(context, *plan, stages, As<T>(in).data(), out.data());
    ExpectNear(expected, out, Text(shapes[0]));
  }
}
MKL_TEST(RowByRow);

template <typename T>
void Gradients(const Context& context) {
  const ConvShape many_pixels = {2, Along(20, 3, 1), Along(20, 3, 1), 17, 20, 1};
  const ConvShape many_panels = {1, Along(3, 1, 0), Along(4, 1, 0), 50, 600, 1};
  for (const ConvShape& s : {RandomShape(false), RandomShape(false), RandomShape(true),
                             RandomShape(true), many_pixels, many_panels}) {
    const Numbers in = Random(Count(s.input())), filter = Random(s.depth() * s.out_channels);
    const Numbers gradient = Random(Count(s.output()));
    Numbers by_input(in.size()), by_filter(filter.size()), by_bias(s.out_channels);
    EachTerm(s, [&](int64_t i, int64_t w, int64_t o) {
      by_input[i] += gradient[o] * filter[w];
      by_filter[w] += gradient[o] * in[i];
    });
    for (size_t i = 0; i < gradient.size(); ++i) by_bias[i % s.out_channels] += gradient[i];

    std::vector<T> x = Unwritten<T>(in.size()), w = Unwritten<T>(filter.size());
    std::vector<T> b = Unwritten<T>(s.out_channels);
    InputGradient(context, s, Preference::kAuto, As<T>(filter).data(), As<T>(gradient).data(),
                  x.data());
    FilterGradient(context, PlanFilterGradient(context.machine, kTypeOf<T>, s), s, As<T>(in).data(),
                   As<T>(gradient).data(), w.data(), b.data());
    ExpectNear(by_input, x, "input of " + Text(s));
    ExpectNear(by_filter, w, "filter of " + Text(s));
    ExpectNear(by_bias, b, "bias of " + Text(s));
  }
}
MKL_TEST(Gradients);

template <typename T>
void MaskedAttention(const Context& context) {
  for (int masks = 0; masks < 32; ++masks) {
    const bool decodes = masks & 16;  // a few queries, whose keys are read in place
    const int64_t keys = Pick(1, decodes ? 200 : 90), rows = Pick(1, decodes ? 2 : 70);
    const int64_t shared = Pick(1, 2), heads = Pick(1, 3) * (decodes ? shared : 1);
    const int64_t shared_keys = decodes ? shared : 1;
    const double cap = masks % 3 ? 0 : 2;
    const AttentionShape s = {1, heads, rows, keys, Pick(1, 40), Pick(1, 70), keys};
    const Numbers q = Random(heads * rows * s.depth), k = Random(heads * keys * s.depth);
    const Numbers v = Random(heads * keys * s.width), add = Random(rows * keys);
    Numbers select(keys), multiply = Random(rows), expected(heads * rows * s.width);
    for (double& x : select) x = Pick(0, 1);
    for (int64_t row = 0; row < heads * rows; ++row) {
      Numbers weights(keys);
      double total = 0;
      for (int64_t j = 0, key = row / rows / shared_keys * keys; j < keys; ++j, ++key) {
        double score = 0;
        for (int64_t d = 0; d < s.depth; ++d)
          score += q[row * s.depth + d] * k[key * s.depth + d] / 2;
        if (cap) score = cap * std::tanh(score / cap);
        if (masks & 1) score += add[row % rows * keys + j];
        total += weights[j] =
            std::exp((masks & 2 && !select[j]) || (masks & 8 && j > row % rows) ? -3 : score);
      }
      if (masks & 4) total /= multiply[row % rows];
      for (int64_t j = 0, key = row / rows / shared * keys; j < keys; ++j, ++key) {
        for (int64_t c = 0; c < s.width; ++c) {
          expected[row * s.width + c] += weights[j] / total * v[key * s.width + c];
        }
      }
    }
    const std::vector<T> typed[] = {As<T>(q),   As<T>(k),      As<T>(v),
                                    As<T>(add), As<T>(select), As<T>(multiply)};
    Attention<T> attention = {{typed[0].data(), 0, rows * s.depth, s.depth, 1},
                              {typed[1].data(), 0, keys * s.depth, s.depth, 1, shared_keys},
                              {typed[2].data(), 0, keys * s.width, s.width, 1, shared},
                              0.5,
                              {},
                              {},
                              -3};
    attention.cap = cap;
    if (Pick(0, 1)) attention.largest_key = attention.largest_value = 1;
    if (masks & 1) attention.masks.push_back({Mask<T>::kAdd, {typed[3].data(), 0, 0, keys, 1}});
    if (masks & 2) attention.masks.push_back({Mask<T>::kSelect, {typed[4].data(), 0, 0, 0, 1}});
    if (masks & 4) attention.multiply = {typed[5].data(), 0, 0, 1, 0};
    if (masks & 8) attention.masks.push_back({Mask<T>::kCausal});
    std::vector<T> out = Unwritten<T>(expected.size());
    Attend<T>(context, PlanAttention(context.machine, kTypeOf<T>, s), s, attention,
              {out.data(), 0, rows * s.width, s.width, 1});
    ExpectNear(expected, out, Show({masks, heads, rows, keys, s.depth, s.width}));
  }
}
MKL_TEST(MaskedAttention);

// Whether the ranges follow each other from 0 to the end, and none is empty.
bool Covers(const Split& split) {
  int64_t end = 0;
  for (int64_t i = 0; i < split.parts; end = split[i++].end) {
    if (split[i].begin != end || split[i].size() <= 0 || split[i].size() > split.largest())
      return false;
  }
  return end == split.size;
}

// For shapes too large to run here, on machines that this is not.
template <typename T>
void PlansAreWellFormed(const Context& context) {
  const int64_t width = context.kernels<T>().tile.width;
  for (int i = 0; i < 300; ++i) {
    const Caches caches = {Pick(0, 64) << 10, Pick(0, 16) << 18};
    const Machine machine = {context.machine.isa, caches,
                             static_cast<int>(Pick(1, 1 << Pick(1, 8)))};
    auto size = [] { return Pick(1, 1 << Pick(1, 11)); };
    const int64_t in = size(), groups = i % 3 ? 1 : in;
    const ConvShape s = {Pick(1, 3), Along(size(), 3, 1),      Along(size(), 3, 1),
                         in,         groups > 1 ? in : size(), groups};
    const ConvPlan plan =
        PlanConv(machine, kTypeOf<T>, s, i % 2 ? Preference::kDirect : Preference::kWinograd, true);
    std::vector<Grid> grids = {
        PlanFilterGradient(machine, kTypeOf<T>, s).grid,
        PlanRecurrence(machine, kTypeOf<T>, size(), size(), size() * size()).grid,
        PlanAttention(machine, kTypeOf<T>, {1, size(), size(), in, 8, 8, in}).grid};
    if (plan.algorithm == Algorithm::kDepthwise) grids.push_back(plan.depthwise);
    if (plan.algorithm == Algorithm::kTapByTap) grids.push_back(plan.tap_by_tap.grid);
    if (plan.algorithm == Algorithm::kDirect) {
      grids.push_back(plan.direct.grid);
      Expect(plan.direct.grid.rows.largest() <= kMostBlockRows, "tall tasks for " + Text(s));
    }
    if (const WinogradPlan& w = plan.winograd; plan.algorithm == Algorithm::kWinograd) {
      grids.push_back(w.products);
      if (w.schedule != WinogradPlan::kByTiles) grids.push_back(w.inputs);
      if (w.schedule == WinogradPlan::kByPositions) grids.push_back(w.outputs);
    }
    for (const Grid& grid : grids) {
      const bool aligned = grid.columns.parts == 1 || grid.columns.unit % width == 0;
      Expect(Covers(grid.rows) && Covers(grid.columns) && aligned, "bad tasks for " + Text(s));
    }
  }
}
MKL_TEST(PlansAreWellFormed);

}  // namespace
}  // namespace mkl::test
