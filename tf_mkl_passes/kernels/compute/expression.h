// A formula for each element of a tensor that has not been stored.
#pragma once

#include <map>

#include "compute/formula.h"
#include "compute/strides.h"

namespace mkl {

// A buffer of kRandomMask holds only a RandomMask, and its elements are drawn as they are read.
enum class BufferType { kFloat, kInt32, kInt64, kUint8, kInt8, kUint64, kRandomMask };

// A reduction or a product runs over an index of its own, the *inner index*, which is no axis of
// the tensor. All that its first operand reads is an *inner read*. A truth value is 0 or 1.
struct Expression {
  enum Kind {
    kNumber,
    kRead,
    kGather,   // of a read of the table's first entries, and a read of the indices
    kMap,      // an element-wise op of one or two operands
    kSelect,   // of a condition, and two alternatives
    kReduce,   // of the first operand
    kProduct,  // the sum of the first operand times the second, which is a read of floats
  };
  Kind kind;
  std::vector<const Expression*> operands = {};
  int64_t length = 0;  // of the inner index, or of a gather's table
  // The stride along a gather's table. For the second operand of a product, along its inner index.
  int64_t stride = 0;

  int buffer = 0;
  int64_t offset = 0;
  Modes modes = {};
  int64_t inner_stride = 0;  // along the inner index of the nearest reduction or product around it

  float number = 0;
  ElementwiseOp op = {};
  Reduction reduction = {};

  bool has_inner_index = false;  // itself or in an operand; the pool sets this

  bool IsInner(size_t operand) const {
    return operand == 0 && (kind == kReduce || kind == kProduct);
  }
};

// Appends what an element-wise op does to a key.
void AppendToKey(const ElementwiseOp&, Dims& key);

// An expression and all its parts, each once and after its operands.
struct Part {
  const Expression* expression;
  bool is_inner;
};
std::vector<Part> PartsOf(const Expression*);

// The modes of each of its reads.
std::vector<const Modes*> ViewsOf(const Expression*);

// Owns expressions. Equal ones are the same object, so a loop computes them once.
class ExpressionPool {
 public:
  const Expression* Add(Expression);

  // Changes a read, or returns false if it cannot.
  using ChangeRead = std::function<bool(Expression& read, bool is_inner)>;
  // The expression with each read changed, or null. A product of two reads swaps them if it must.
  const Expression* Rewritten(const Expression*, const ChangeRead&);

 private:
  std::map<Dims, Expression> by_key_;
};

}  // namespace mkl
