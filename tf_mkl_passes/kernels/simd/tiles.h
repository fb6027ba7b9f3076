// The instruction sets, the element types, and the register tile of each pair.
#pragma once

#include "runtime/cpu.h"

namespace mkl {

struct InstructionSet {
  const char* name;
  int vector_bytes;
  // A product keeps rows * vectors sums in registers, beside `vectors` weights and one input.
  int tile_rows, tile_vectors;
};

// In the order of Isa.
constexpr InstructionSet kInstructionSets[] = {
    {"SSE", 16, 6, 2},      // 15 of 16 registers
    {"AVX2", 32, 6, 2},     // 15 of 16
    {"AVX-512", 64, 6, 4},  // 29 of 32
};
constexpr int kIsaCount = sizeof kInstructionSets / sizeof *kInstructionSets;

// What a plan knows about an element type.
struct ElementType {
  int bytes;
};

template <typename T>
constexpr ElementType kTypeOf = {sizeof(T)};

// Applies `F` to each type that this build has kernels for. No op takes double, so only the test
// program has it.
#ifdef MKL_WITH_DOUBLE
#define MKL_EACH_ELEMENT(F) F(float) F(double)
#else
#define MKL_EACH_ELEMENT(F) F(float)
#endif

struct Tile {
  int64_t width;  // elements in a vector
  int64_t rows, vectors;
  int64_t panel;  // columns: vectors * width

  // It takes eight independent sums to keep the FMA units busy, so a product with very few rows
  // works on several panels at a time.
  __attribute__((always_inline)) constexpr int64_t PanelsAtATime(int64_t product_rows) const {
    return product_rows * vectors <= 4 ? 8 / (product_rows * vectors) : 1;
  }
};

constexpr Tile TileFor(Isa isa, ElementType type) {
  const InstructionSet set = kInstructionSets[static_cast<int>(isa)];
  const int64_t width = set.vector_bytes / type.bytes;
  return {width, set.tile_rows, set.tile_vectors, set.tile_vectors * width};
}

// Winograd's F(out, window) on each axis, where a tile reads out + window - 1 inputs.
struct WinogradTiling {
  int out_h, window_h, out_w, window_w;
};

constexpr WinogradTiling kWinogradTilings[] = {{4, 3, 4, 3}, {2, 3, 2, 3}, {2, 5, 2, 5},
                                               {1, 1, 4, 3}, {4, 3, 1, 1}, {1, 1, 2, 7},
                                               {2, 7, 1, 1}};
constexpr int kWinogradTilingCount = sizeof kWinogradTilings / sizeof *kWinogradTilings;

}  // namespace mkl
