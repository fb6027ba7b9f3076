// The right matrix of a product, and its packed forms.
#pragma once

#include <functional>

#include "compute/context.h"

namespace mkl {

// A [depth, columns] matrix, stored that way or transposed, times an optional scale a column.
template <typename T>
struct Matrix {
  const T* data;
  int64_t depth, columns, depth_stride, column_stride;
  const T* scale = nullptr;

  // Copies these rows and columns.
  void Read(const Kernels<T>&, Range rows, Range part, T* out, int64_t out_stride) const;
  // Copies these rows of `width` columns from `first` on, with zeros past the last column.
  void ReadPanel(const Kernels<T>&, Range rows, int64_t first, int64_t width, T* out) const;

  int64_t PackedSize(const Tile& tile) const { return RoundUp(columns, tile.width) * depth; }
  // Packs on the calling thread.
  Panels<T> Pack(const Kernels<T>&, T* out) const;
};

// Identifies one packed layout of a matrix, which is called a form.
struct Form {
  enum Kind {
    kPanels,
    kDense,
    kWinograd,
    kOneDnn,
    kPhases,
    kNarrow,
    kBalancingScales,
    kIsFinite,
    kDequantized,
    kBlocks
  };
  Kind kind;
  Dims details = {};

  bool operator==(const Form& other) const {
    return kind == other.kind && details == other.details;
  }
};

// Keeps the forms of one matrix, for one instruction set, from call to call.
class FormStore {
 public:
  virtual ~FormStore() = default;
  virtual Storage Get(const Form& form, const std::function<Storage()>& pack) const = 0;
};

// Keeps its forms in another store, apart from those with any other tag.
class TaggedStore : public FormStore {
 public:
  TaggedStore(std::shared_ptr<const FormStore> store, int64_t tag)
      : store_(std::move(store)), tag_(tag) {}

  Storage Get(const Form& form, const std::function<Storage()>& pack) const override {
    Form tagged = form;
    tagged.details.push_back(tag_);
    return store_->Get(tagged, pack);
  }

 private:
  const std::shared_ptr<const FormStore> store_;
  const int64_t tag_;
};

// One call's weights. For a filter, depth runs over the window's rows, its columns, then input
// channels.
template <typename T>
struct Weights {
  Matrix<T> matrix;
  std::shared_ptr<const FormStore> store = nullptr;  // without one, each call packs

  bool kept() const { return store != nullptr; }
  // Returns the form's `size` elements. `fill` writes them unless they are cached.
  Array<const T> Packed(const Context&, const Form& form, int64_t size,
                        const std::function<void(T*)>& fill) const;
  // Returns the weights packed as Panels.
  Array<const T> InPanels(const Context&) const;
  // Returns the weights in row-major order, with their scale applied.
  Array<const T> InRows(const Context&) const;
  // Whether they hold no NaN or Inf. The matrix must be stored without gaps.
  bool IsFinite(const Context&) const;
};

}  // namespace mkl
