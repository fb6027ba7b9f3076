#include "runtime/onednn.h"

#include <string>

#include "simd/simd.h"

namespace mkl {

const dnnl::engine& Engine() {
  static const dnnl::engine& engine = *new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return engine;
}

void Execute(const dnnl::primitive& primitive, const std::unordered_map<int, dnnl::memory>& args) {
  dnnl::stream stream(Engine());
  primitive.execute(stream, args);
  stream.wait();
}

void Reorder(const Desc& from, const float* source, const Desc& to, float* destination) {
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  const dnnl::reorder::primitive_desc plan(Engine(), from, Engine(), to, attributes);
  Execute(dnnl::reorder(plan),
          {{DNNL_ARG_FROM, Memory(from, source)},
           {DNNL_ARG_TO, Memory(to, destination)},
           {DNNL_ARG_SCRATCHPAD, dnnl::memory(plan.scratchpad_desc(), Engine())}});
}

// Follows oneDNN, so that ONEDNN_MAX_CPU_ISA limits every kernel.
const Simd& simd() {
  static const Simd& chosen = []() -> const Simd& {
    const auto effective = static_cast<unsigned>(dnnl::get_effective_cpu_isa());
    auto has = [&](dnnl::cpu_isa isa) {
      return (effective & static_cast<unsigned>(isa)) == static_cast<unsigned>(isa);
    };
    if (has(dnnl::cpu_isa::avx512_core)) return avx512::kSimd;
    return has(dnnl::cpu_isa::avx2) ? avx2::kSimd : sse::kSimd;
  }();
  return chosen;
}

}  // namespace mkl

#pragma GCC visibility push(default)
extern "C" {

const char* tf_mkl_onednn_version() {
  const dnnl_version_t& v = *dnnl_version();
  static const std::string text =
      std::to_string(v.major) + "." + std::to_string(v.minor) + "." + std::to_string(v.patch);
  return text.c_str();
}

int tf_mkl_vector_width() { return mkl::simd().width; }

}  // extern "C"
#pragma GCC visibility pop
