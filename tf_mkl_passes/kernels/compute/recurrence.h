// A loop over time, whose step is products with weights and element-wise ops: any LSTM or GRU.
#pragma once

#include "compute/formula.h"
#include "compute/plan.h"
#include "compute/weights.h"

namespace mkl {

// One step. Each value has a row for each item of the batch. They are numbered: the sequences'
// items, the states, the vectors, which are the same in each row, and then each instruction's
// result.
struct Cell {
  struct Instruction {
    enum Kind {
      kElementwise,  // of the values a and, if it takes two, b
      kProduct,      // of the value a and the weights b
      kColumns,      // of the value a, c columns from b on
      kConcat,       // the columns of the value a, and then those of b
      kSelect,       // in each row, the value b where the one number in a is not 0, or else c
    };
    Kind kind;
    int64_t a, b, c;
    ElementwiseOp op = {};
  };
  int64_t sequences, states, vectors;
  std::vector<Instruction> instructions;
  Dims next;  // the value that each state takes

  int64_t inputs() const { return sequences + states + vectors; }
  // The number of columns of each value, given the inputs'. Throws if anything does not fit.
  Dims Widths(Dims widths, const std::vector<ProductShape>& weights) const;
  // The rows of each value in the last step, given the inputs', as TensorFlow would broadcast them.
  Dims Heights(Dims heights, int64_t steps) const;
};

// Memory seen as [step, row, column]. A row stride of 0 broadcasts.
template <typename T>
struct Series {
  T* data;
  int64_t step_stride, row_stride;

  T* At(int64_t step, int64_t row) const { return data + step * step_stride + row * row_stride; }
};

template <typename T>
struct Recurrence {
  struct Result {
    int64_t value;
    Series<T> out;  // with a step stride of 0, it gets the last step's alone
    int64_t rows;
  };
  const Cell& cell;
  const Dims& widths;
  int64_t steps;                        // at least one
  std::vector<Series<const T>> inputs;  // a state's is its first value
  std::vector<Weights<T>> weights;
  std::vector<Result> results;
};

template <typename T>
void Recur(const Context&, const RecurrencePlan&, const Recurrence<T>&);

}  // namespace mkl
