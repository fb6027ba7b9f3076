// The oneDNN engine, and what the loader reports about it.
#pragma once

#include "oneapi/dnnl/dnnl.hpp"

namespace mkl {

using Desc = dnnl::memory::desc;
using Tag = dnnl::memory::format_tag;
constexpr auto kF32 = dnnl::memory::data_type::f32;

const dnnl::engine& Engine();

inline dnnl::memory Memory(const Desc& desc, const void* data) {
  return dnnl::memory(desc, Engine(), const_cast<void*>(data));
}

void Execute(const dnnl::primitive& primitive, const std::unordered_map<int, dnnl::memory>& args);

void Reorder(const Desc& from, const float* source, const Desc& to, float* destination);

}  // namespace mkl
