// Compiled once for each instruction set (MKL_ISA). Like kernels.cc, it uses no standard templates.
#include "simd/narrow.h"

// GCC 12 warns of the undefined vectors that some of these functions start from.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop

namespace mkl {
namespace {

using T = float;
constexpr Tile kTile = TileFor(Isa::MKL_ISA, kTypeOf<T>);

// In order of dependence.
#include "simd/vector.h"
#include "simd/activations.h"
#include "simd/sizes.h"
#include "simd/epilogue.h"
#include "simd/elements.h"
#include "simd/requantize.h"
#include "simd/narrow_product.h"
#include "simd/block_packing.h"
#include "simd/block_product.h"
#include "simd/toom_cook.h"
#include "simd/narrow_windows.h"

}  // namespace

template <>
const NarrowKernels CompiledNarrow<Isa::MKL_ISA>::kKernels = {
    Requantize, ExtentOf,      Quantize,
    Multiply,   Depthwise,     Maximum,
    PairUp,     WinogradInput, kBlockKernels.by_format};

}  // namespace mkl
