// The oneDNN engine. Only this layer includes this file, and with it oneDNN's headers.
#pragma once

#include "compute/shapes.h"
#include "compute/weights.h"
#include "oneapi/dnnl/dnnl.hpp"

namespace mkl::onednn {

using Desc = dnnl::memory::desc;
using Tag = dnnl::memory::format_tag;
constexpr auto kF32 = dnnl::memory::data_type::f32;

const dnnl::engine& Engine();

// Returns the attributes that every primitive starts from.
dnnl::primitive_attr PrimitiveAttributes();

inline dnnl::memory Memory(const Desc& desc, const void* data) {
  return dnnl::memory(desc, Engine(), const_cast<void*>(data));
}

// An image tensor of NHWC shape `dims`.
Desc Describe(const Dims& dims, int block);

// Returns a key that differs between any two layouts of a filter.
Form FormOf(const Desc& filter);

void Execute(const dnnl::primitive& primitive, const std::unordered_map<int, dnnl::memory>& args);

void Reorder(const Desc& from, const void* source, const Desc& to, void* destination);

}  // namespace mkl::onednn
