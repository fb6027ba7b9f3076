#include "onednn/narrow.h"

#include <cstring>

#include "compute/patches.h"
#include "compute/requantize.h"
#include "onednn/engine.h"

namespace mkl::onednn {

using Type = dnnl::memory::data_type;

struct NarrowConvolutions::Primitive {
  ConvShape shape;
  Desc plain_filter;
  dnnl::convolution_forward::primitive_desc desc;
  dnnl::convolution_forward primitive;
};

std::shared_ptr<const NarrowConvolutions::Primitive> NarrowConvolutions::For(
    const ConvShape& s, Element element) const {
  constexpr size_t kMostPrimitives = 8;
  const std::lock_guard<std::mutex> lock(mutex_);
  for (const auto& known : primitives_) {
    if (std::memcmp(&known->shape, &s, sizeof s) == 0) return known;
  }
  const bool on_bytes = element == Element::kByte;
  const Type weight = on_bytes ? Type::s8 : Type::bf16, sum = on_bytes ? Type::s32 : kF32;
  const dnnl::memory::dims filter = {s.out_channels, s.in_channels, s.y.window, s.x.window};
  const dnnl::primitive_attr attributes = PrimitiveAttributes();
  const dnnl::convolution_forward::primitive_desc desc(
      Engine(), dnnl::prop_kind::forward_inference, dnnl::algorithm::convolution_direct,
      Desc({s.batch, s.in_channels, s.y.in, s.x.in}, on_bytes ? Type::u8 : Type::bf16, Tag::nhwc),
      Desc(filter, weight, Tag::any), Desc({s.out_channels}, sum, Tag::a),
      Desc({s.batch, s.out_channels, s.y.out, s.x.out}, sum, Tag::nhwc), {s.y.stride, s.x.stride},
      {s.y.dilation - 1, s.x.dilation - 1}, {0, 0}, {0, 0}, attributes);
  if (primitives_.size() == kMostPrimitives) primitives_.erase(primitives_.begin());
  return primitives_.emplace_back(new Primitive{s, Desc(filter, weight, Tag::hwio), desc, desc});
}

void NarrowConvolutions::Run(const Context& context, const ConvShape& s, const NarrowImages& in,
                             const NarrowWeights& weights, const Weights<float>& source,
                             int64_t quantization_id, const Requantization& given) const {
  context.tally.Add(Algorithm::kOneDnn);
  // Zero points differ from channel to channel, so the padding is added here and not by oneDNN.
  const Element element = in.pixels.element;
  ConvShape in_bytes = s;
  in_bytes.in_channels = in.pixels.stride;
  const Patches<uint8_t> patches(context, in_bytes, static_cast<const uint8_t*>(in.pixels.data),
                                 s.pointwise() ? nullptr : BlankPixels(s, in).data(), true);
  ConvShape padded = patches.padded();
  padded.in_channels /= BytesOf(element);
  if (s.pointwise()) {  // a dense layer's rows are quicker as one image
    padded.x.in = padded.x.out = s.pixels();
    padded.batch = padded.y.in = padded.y.out = 1;
  }
  const auto made = For(padded, element);
  const Desc filter = made->desc.weights_desc(), scratch_desc = made->desc.scratchpad_desc();

  Form form = FormOf(filter);
  form.details.push_back(quantization_id);
  const Array<const float> packed =
      source.Packed(context, form, DivUp(filter.get_size(), sizeof(float)), [&](float* to) {
        const auto plain = Unpacked(context, weights, element, padded.depth());
        Reorder(made->plain_filter, plain.data(), filter, to);
      });
  const Storage scratch = context.allocator.Temporary(scratch_desc.get_size());
  const Array<int32_t> sums = context.Temporary<int32_t>(s.pixels() * s.out_channels);
  Execute(made->primitive, {{DNNL_ARG_SRC, Memory(made->desc.src_desc(), patches.rows().data)},
                            {DNNL_ARG_WEIGHTS, Memory(filter, packed.get())},
                            {DNNL_ARG_BIAS, Memory(made->desc.bias_desc(), weights.starts)},
                            {DNNL_ARG_DST, Memory(made->desc.dst_desc(), sums.get())},
                            {DNNL_ARG_SCRATCHPAD, Memory(scratch_desc, scratch.get())}});

  Requantization finish = ForSums(weights, in.ranges, given);
  finish.in.data = sums.get();
  finish.in.element = element == Element::kByte ? Element::kSum : Element::kFloat;
  finish.in.stride = s.out_channels * sizeof(int32_t);
  std::vector<RowQuantization> ranges;
  for (int64_t i = 0; in.ranges && i < s.batch; ++i) {
    ranges.insert(ranges.end(), s.y.out * s.x.out, in.ranges[i]);
  }
  finish.ranges = in.ranges ? ranges.data() : nullptr;
  Requantize(context, finish);
}

}  // namespace mkl::onednn
