// Compiled once for each instruction set (MKL_ISA) and element type (MKL_ELEMENT).
//
// These files use no standard library templates: the linker keeps one copy of each, and might
// keep one that this CPU cannot run.
#include "simd/kernels.h"

#ifdef __AVX512F__
#include <immintrin.h>
#endif

namespace mkl {
namespace {

using T = MKL_ELEMENT;
constexpr Tile kTile = TileFor(Isa::MKL_ISA, kTypeOf<T>);

// In order of dependence.
#include "simd/vector.h"
#include "simd/activations.h"
#include "simd/sizes.h"
#include "simd/epilogue.h"
#include "simd/rows.h"
#include "simd/arithmetic.h"
#include "simd/norms.h"
#include "simd/moves.h"
#include "simd/bags.h"
#include "simd/philox.h"
#include "simd/product.h"
#include "simd/correlate.h"
#include "simd/single_queries.h"
#include "simd/windows.h"
#include "simd/toom_cook.h"
#include "simd/winograd.h"

}  // namespace

template <>
const Kernels<T> Compiled<Isa::MKL_ISA, T>::kKernels = {
    kTile,         Affine,        Unary,    Binary,          Within,      Multiply,     Correlate,
    AddColumnDots, Depthwise,     Pool,     MaxPoolGradient, BlendPixels, Exponentials, Overwrite,
    LayerNorm,     Moments,       SumBags,  Factorize,       FindZeros,   Copy,         ReduceRows,
    Select,        RunArithmetic, DrawMask, ScoreKeys,       MixValues,   Rotate,       kWinograd};

}  // namespace mkl
