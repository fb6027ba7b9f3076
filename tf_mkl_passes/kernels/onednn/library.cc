#include "onednn/library.h"

#include "onednn/engine.h"

namespace mkl::onednn {

const char* Version() {
  const dnnl_version_t& v = *dnnl_version();
  static const std::string text =
      std::to_string(v.major) + "." + std::to_string(v.minor) + "." + std::to_string(v.patch);
  return text.c_str();
}

static bool Has(dnnl::cpu_isa isa) {
  const auto effective = static_cast<unsigned>(dnnl::get_effective_cpu_isa());
  return (effective & static_cast<unsigned>(isa)) == static_cast<unsigned>(isa);
}

Isa EffectiveIsa() {
  if (Has(dnnl::cpu_isa::avx512_core)) return Isa::kAvx512;
  return Has(dnnl::cpu_isa::avx2) ? Isa::kAvx2 : Isa::kSse;
}

Extensions EffectiveExtensions() {
  const bool is_wide = EffectiveIsa() == Isa::kAvx512;
  return {Has(is_wide ? dnnl::cpu_isa::avx512_core_vnni : dnnl::cpu_isa::avx2_vnni),
          Has(dnnl::cpu_isa::avx512_core_bf16), Has(dnnl::cpu_isa::avx512_core_amx)};
}

void Reblock(const Dims& dims, int from_block, const float* from, int to_block, float* to) {
  Reorder(Describe(dims, from_block), from, Describe(dims, to_block), to);
}

}  // namespace mkl::onednn
