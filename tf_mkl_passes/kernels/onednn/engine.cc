#include "onednn/engine.h"

namespace mkl::onednn {

const dnnl::engine& Engine() {
  static const dnnl::engine& engine = *new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return engine;
}

dnnl::primitive_attr PrimitiveAttributes() {
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);  // the default is not thread-safe
  // By default, ONEDNN_DEFAULT_FPMATH_MODE could make float32 run in bfloat16 or TF32.
  attributes.set_fpmath_mode(dnnl::fpmath_mode::strict);
  return attributes;
}

Form FormOf(const Desc& filter) {
  Form form = {Form::kOneDnn, {static_cast<int64_t>(filter.get_size())}};
  for (const auto& part : {filter.get_dims(), filter.get_padded_dims(), filter.get_strides(),
                           filter.get_inner_blks(), filter.get_inner_idxs()}) {
    form.details.push_back(part.size());
    form.details.insert(form.details.end(), part.begin(), part.end());
  }
  return form;
}

void Execute(const dnnl::primitive& primitive, const std::unordered_map<int, dnnl::memory>& args) {
  dnnl::stream stream(Engine());
  primitive.execute(stream, args);
  stream.wait();
}

void Reorder(const Desc& from, const void* source, const Desc& to, void* destination) {
  const dnnl::reorder::primitive_desc plan(Engine(), from, Engine(), to, PrimitiveAttributes());
  Execute(dnnl::reorder(plan),
          {{DNNL_ARG_FROM, Memory(from, source)},
           {DNNL_ARG_TO, Memory(to, destination)},
           {DNNL_ARG_SCRATCHPAD, dnnl::memory(plan.scratchpad_desc(), Engine())}});
}

Desc Describe(const Dims& dims, int block) {
  const Tag tag = block == 0 ? Tag::nhwc : block == 8 ? Tag::nChw8c : Tag::nChw16c;
  return Desc({dims[0], dims[3], dims[1], dims[2]}, kF32, tag);
}

}  // namespace mkl::onednn
