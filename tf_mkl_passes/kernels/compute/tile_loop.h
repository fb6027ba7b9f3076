// A loop that takes one tile at a time through all the steps of an expression, and stores it.
#pragma once

#include "compute/tiling.h"

namespace mkl {

// Where a loop's results go. With `ids`, each is combined into the entry that its id chooses, and
// dropped if that is negative. Each of the `tasks` then has entries of its own.
struct Destination {
  int buffer;
  int64_t offset;
  Modes modes;
  const Expression* ids = nullptr;
  BinaryKind combine = {};
  int64_t entries = 0, entry_size = 0, tasks = 1;
};

class TileLoop {
 public:
  TileLoop(const Machine&, const std::vector<BufferType>& types, const Tiling&, const Destination&);

  void Run(const Context&, void* const* buffers) const;
  // The buffers that it reads or writes.
  std::vector<int> Buffers() const;

 private:
  class Compiler;
  class Task;

  // A view, as the loop moves through it.
  struct Place {
    int buffer = -1;
    BufferType type = {};
    int64_t offset = 0, row_stride = 0, column_stride = 0;
    Dims outer_strides = {};
  };
  struct Step {
    Expression::Kind kind;
    std::vector<int> operands;
    // What a read reads, a gather's table and indices, or a product's second operand.
    Place place, ids;
    int64_t length, stride;
    float number;
    ElementwiseOp op;
    Reduction reduction;
    int64_t columns;                  // 1 if a row has one value, or kChunk
    int64_t scratch = 0, packed = 0;  // offsets in a task's memory
  };
  // Stands for as many columns as the present tile has, if a row is cut into several.
  static constexpr int64_t kChunk = -1;

  std::vector<Step> steps_;
  Place out_, out_ids_;
  BinaryKind combine_;
  int64_t entries_, entry_size_;

  Dims outer_;  // the sizes of the axes that are neither rows nor columns
  Split rows_, columns_, tasks_;
  bool has_product_ = false;
  int64_t depth_block_;
  int64_t largest_tile_ = 0, scratch_size_ = 0;
};

// Calls body(pointer) with the buffer as an array of its type.
template <typename Body>
void WithType(BufferType type, const void* buffer, const Body& body) {
  switch (type) {
    case BufferType::kFloat:
      return body(static_cast<const float*>(buffer));
    case BufferType::kInt32:
      return body(static_cast<const int32_t*>(buffer));
    case BufferType::kInt64:
    case BufferType::kUint64:
      return body(static_cast<const int64_t*>(buffer));
    case BufferType::kUint8:
      return body(static_cast<const uint8_t*>(buffer));
    case BufferType::kInt8:
      return body(static_cast<const int8_t*>(buffer));
    case BufferType::kRandomMask:
      throw BadInput("A random mask has no stored elements");
  }
}

}  // namespace mkl
