// Dense layers on one input whose weights are packed in blocks, with what a decoder has around
// them: a norm before, and a rotary embedding or a gate after.
//
// Weights come as floats, which are packed in the first of `formats` that can hold them, or as the
// bytes of a BlockMatrix. The last of `args` are the norm's, and then the rotation's two tables.
#include <deque>

#include "compute/block_weights.h"
#include "compute/norms.h"
#include "ops/contraction.h"
#include "ops/dense.h"
#include "ops/rotary.h"

namespace mkl {
namespace {

class BlockDenseOp : public Kernel {
 public:
  explicit BlockDenseOp(const Attributes& a)
      : formats_(FormatsNamed(a.Strings("formats"))),
        norm_(a.String("norm")),
        epsilon_(a.Float("norm_epsilon")),
        is_gated_(a.Bool("gated")),
        interleaves_(a.Bool("interleaves")),
        rotated_(a.Ints("rotated_size", a.Int("layers"), 0)) {
    const DenseLayerSpecs specs(a, 1);
    for (const DenseLayerSpec& spec : specs.layers) layers_.emplace_back(spec);
    int next = 1 + layers_.size() + specs.args;
    if (a.Bool("norm_scales")) scale_ = next++;
    if (a.Bool("norm_shifts")) bias_ = next++;
    if (*std::max_element(rotated_.begin(), rotated_.end()) > 0) cosines_ = next, next += 2;
    MKL_REQUIRE(next == 1 + a.Int("layers") + a.Int("num_args"),
                "num_args does not match the layers");
    MKL_REQUIRE(is_gated_ ? layers_.size() == 2 && a.Int("results") == 1
                          : a.Int("results") == a.Int("layers"),
                "There is a result for each layer, or one for a gate's two");
  }

  void Compute(const Call& call) const override {
    const Context& context = call.context();
    const Tensor x = Normalised(call);
    MKL_REQUIRE(x.dims().size() >= 2,
                "A dense layer's input needs two axes, not " + Show(x.dims()));
    std::vector<Bound> bound;
    std::vector<BlockLayer> together;
    bound.reserve(layers_.size());
    for (const Layer& layer : layers_) bound.push_back(Bind(call, layer, x, together));
    if (!together.empty()) BlockLayers(context, x.data(), x.size() / x.dims().back(), together);
    for (size_t i = 0; i < bound.size(); ++i) {
      if (rotated_[i]) bound[i].out = Rotate(call, bound[i].out, rotated_[i]);
      if (!is_gated_) call.SetOutput(i, bound[i].out);
    }
    if (is_gated_) call.SetOutput(0, Gated(context, bound[0].out, bound[1].out));
  }

  Route Explain(const Question&) const override {
    const FormatTraits& last = kWeightFormats[int(formats_.back())];
    return Route::Own((last.rounds() ? last.name + std::string(" ") : "") + "product in blocks");
  }

 private:
  struct Layer {
    explicit Layer(const DenseLayerSpec& spec)
        : weights(spec.weights),
          first_arg(spec.first_arg),
          contraction(spec.attributes, false),
          transposed(spec.attributes.Bool("transpose_b")) {}
    const int weights, first_arg;
    const Contraction contraction;
    const bool transposed;
  };
  // What a layer holds on to during a call.
  struct Bound {
    Tensor weights, out;
    Storage packed;
    Fusion::Args args;
  };

  Tensor Normalised(const Call& call) const {
    const Tensor x = call.Input(0);
    if (norm_ == "none") return x;
    MKL_REQUIRE(!x.dims().empty(), "The input must have at least one dimension");
    const int64_t columns = x.dims().back();
    const Tensor scale = scale_ ? call.Input(scale_) : Tensor(),
                 bias = bias_ ? call.Input(bias_) : Tensor();
    MKL_REQUIRE((!scale || scale.size() == columns) && (!bias || bias.size() == columns),
                "Expected one value for each of " + std::to_string(columns) + " channels");
    const Tensor out = Tensor::Floats(x.dims());
    LayerNorm<float>(call.context(), x.data(), x.size() ? x.size() / columns : 0, columns, epsilon_,
                     {scale.data(), bias.data(), {}}, out.data(), norm_ == "layer");
    return out;
  }

  BlockMatrix Packed(const Context& context, const Layer& layer, Bound& bound) const {
    const Tensor& w = bound.weights;
    if (w.type() == TF_INT8) return BlockMatrix::Read(w.data<void>(), w.bytes());
    MKL_REQUIRE(w.dims().size() == 2 && w.size() > 0,
                "The weights must be a matrix, not " + Show(w.dims()));
    const bool flips = layer.transposed;
    const int64_t depth = w.dims()[flips], columns = w.dims()[!flips];
    const Matrix<float> matrix = {w.data(), depth, columns, flips ? 1 : columns, flips ? depth : 1};
    bound.packed = InBlocks(context, layer.contraction.cache.Find(w, matrix), formats_);
    return BlockMatrix::At(bound.packed.get());
  }

  // Adds the layer to those that run together, or runs it if its epilogue needs passes of its own.
  Bound Bind(const Call& call, const Layer& layer, const Tensor& x,
             std::vector<BlockLayer>& together) const {
    const Context& context = call.context();
    Bound bound = {call.Input(layer.weights), {}, {}, {}};
    const BlockMatrix m = Packed(context, layer, bound);
    Dims dims = x.dims();
    MKL_REQUIRE(dims.back() == m.depth,
                "Matrix size-incompatible: " + Show(dims) + " and " + Show({m.depth, m.columns}));
    dims.back() = m.columns;
    const Contraction& contraction = layer.contraction;
    const Fusion::Args& args = bound.args =
        contraction.fusion.Read(call, false, layer.first_arg, m.columns);
    const Operand in = Operand::Plain(x);
    auto multiply = [&](const Contraction::FusedEpilogue& fused) {
      return contraction.ByOwnLoops(
          in, fused, dims, [&](const float* rows, auto epilogue, float* out) {
            const BlockLayer own = {m, args.scale.data(), epilogue, out};
            fused.activates ? together.push_back(own)
                            : BlockLayers(context, rows, x.size() / m.depth, {own});
          });
    };
    bound.out = contraction.Run(context, in, args, dims, std::ref(multiply)).tensor;
    return bound;
  }

  Tensor Rotate(const Call& call, const Tensor& y, int64_t size) const {
    Dims heads = y.dims();
    MKL_REQUIRE(heads.back() % size == 0, "The layer's columns are no whole number of heads");
    heads.back() /= size, heads.push_back(size);
    return Rotated(call.context(), y.As(heads), call.Input(cosines_), call.Input(cosines_ + 1),
                   interleaves_)
        .As(y.dims());
  }

  static Tensor Gated(const Context& context, const Tensor& a, const Tensor& b) {
    MKL_REQUIRE(a.dims() == b.dims(),
                "Incompatible shapes: " + Show(a.dims()) + " vs. " + Show(b.dims()));
    context.ParallelRanges(a.size(), 1, [&](int64_t i, int64_t end) {
      float* const out = a.data() + i;
      context.kernels<float>().binary(
          {BinaryKind::kMul, {out, 0, false}, {b.data() + i, 0, false}, out, 1, end - i});
    });
    return a;
  }

  const WeightFormats formats_;
  const std::string norm_;
  const float epsilon_;
  const bool is_gated_, interleaves_;
  const Dims rotated_;  // the size of each layer's heads, or 0
  std::deque<Layer> layers_;
  int scale_ = 0, bias_ = 0, cosines_ = 0;  // the numbers of these inputs, or 0
};

const OnLoad registration([] {
  Register<BlockDenseOp>(DenseLayerSpecs::Declare(
      {"_MklBlockDense",
       {"input: T", "weights: layers * Tweights", "args: num_args * T"},
       {"products: results * T"},
       {"results: int >= 1", "formats: list(string)", "norm: {'none', 'rms', 'layer'} = 'none'",
        "norm_epsilon: float = 0", "norm_scales: bool = false", "norm_shifts: bool = false",
        "rotated_size: list(int)", "interleaves: bool = false", "gated: bool = false"}}));
});

}  // namespace
}  // namespace mkl
