// What oneDNN says about itself, and its copy from one layout to another.
#pragma once

#include "runtime/cpu.h"
#include "runtime/dims.h"

namespace mkl::onednn {

const char* Version();

// The best instruction set that the CPU has and ONEDNN_MAX_CPU_ISA allows.
Isa EffectiveIsa();
Extensions EffectiveExtensions();

// Copies an image tensor of NHWC shape `dims`, which is not empty, into another layout.
void Reblock(const Dims& dims, int from_block, const float* from, int to_block, float* to);

}  // namespace mkl::onednn
