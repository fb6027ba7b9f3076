// Packed weights, shared by every kernel in the process that has the same values.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "compute/weights.h"
#include "ops/tensor.h"

namespace mkl {

// One kernel's handle on the packed weights. The weights, and each packed form, are freed with
// their last user.
//
// The cache holds a reference to the weight tensor. TensorFlow then gives a variable a new buffer
// when it is updated, so the same address means the same values, unless the buffer is borrowed.
// Values are compared only when a kernel meets a new address. A scale is small, and always is.
class WeightCache {
 public:
  struct Entry;
  struct Packed;

  // Only constants and resource variables are `stable`.
  explicit WeightCache(bool stable) : stable_(stable) {}

  bool stable() const { return stable_; }

  // `matrix` views `source`. The weights have no store if they must be packed on each call.
  Weights<float> Find(const Tensor& source, const Matrix<float>& matrix) const;

  // Forgets what was packed from this tensor, which another library can now write to.
  static void NoteExport(const Tensor& tensor);

  // How often weights have been packed to be kept, and how many packed forms are held now.
  static int64_t Packings();
  static int64_t FormsHeld();

 private:
  class Store;

  std::shared_ptr<Entry> EntryFor(const Tensor& source, const Matrix<float>& matrix) const;
  Storage Get(Entry& entry, const Form& form, const std::function<Storage()>& pack) const;
  void Use(const std::shared_ptr<Entry>& entry, const Tensor& source, int64_t exports) const;

  const bool stable_;
  // Guards what follows. A call that finds its weights takes only this lock and the entry's, and
  // no lock is held to pack or to compare.
  mutable std::mutex mutex_;
  mutable std::shared_ptr<Entry> entry_;
  mutable int64_t exports_seen_ = 0;  // after another export, the tensor is examined again
  mutable Tensor twin_;  // this kernel's tensor, if the entry holds another with the same values
  mutable std::vector<std::shared_ptr<Packed>> forms_;  // most recent last
};

}  // namespace mkl
