// Owning wrappers over the handles of TensorFlow's C API.
#pragma once

#include <cmath>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>

#include "compute/tasks.h"
#include "runtime/arena.h"
#include "runtime/buffers.h"
#include "runtime/dims.h"
#include "tensorflow/c/tf_status.h"
#include "tensorflow/c/tf_tensor.h"

namespace mkl {

// TensorFlow's limit on the rank of a tensor.
constexpr size_t kMostAxes = 254;

class Status {
 public:
  TF_Status* get() const { return status_.get(); }
  bool ok() const { return TF_GetCode(get()) == TF_OK; }
  void Check() const { MKL_REQUIRE(ok(), TF_Message(get())); }

 private:
  std::unique_ptr<TF_Status, decltype(&TF_DeleteStatus)> status_{TF_NewStatus(), TF_DeleteStatus};
};

// Which rows of a tensor began as copies of one row, as a decoder's beams do. Two rows of one
// family are equal, but for the elements in `written`.
struct Kinship {
  Dims families;  // of each row
  Range written;
};

// A shared reference to a tensor. While one exists, TensorFlow does not reuse the buffer.
class Tensor {
 public:
  Tensor() = default;
  explicit Tensor(TF_Tensor* owned);

  // Uninitialised storage.
  static Tensor Of(TF_DataType type, const Dims& dims);
  static Tensor Floats(const Dims& dims) { return Of(TF_FLOAT, dims); }
  // The same, outside the pool, for a tensor that is kept.
  static Tensor Lasting(TF_DataType type, const Dims& dims);
  // The same, for one of many tensors that are held for long, such as a decoder's caches. It is in
  // no plan, and its buffer is little larger than it is.
  static Tensor Snug(TF_DataType type, const Dims& dims);
  static Tensor Zeros(const Dims& dims);
  // A shape without any storage, for the steps that look at nothing else.
  static Tensor Outline(const Dims& dims);
  static Tensor Bytes(const void* data, size_t size);

  // The same numbers in a buffer of their own.
  Tensor Copy() const;
  // The same numbers in another shape.
  Tensor As(Dims dims) const;

  // The same tensor without a count of references, which is slow to keep. It must not outlive this
  // one.
  Tensor Borrow() const {
    Tensor borrowed;
    borrowed.body_ = {std::shared_ptr<Body>(), body_.get()};
    return borrowed;
  }

  // How many objects of this class, views included, share this one's reference to the buffer.
  long copies() const { return body_.use_count(); }

  // Whether nothing else can see the buffer, so that the holder may write to it.
  bool is_exclusive() const;

  // No number's magnitude is above this. It is NaN unless the tensor's maker has set it.
  float bound() const { return body_->bound; }
  void set_bound(float bound) const { body_->bound = bound; }

  // Empty, unless the tensor's maker has reordered its rows.
  std::optional<Kinship>& kinship() const { return body_->kinship; }

  // Changes the shape in place, if the tensor is exclusive and its buffer has the room.
  bool Resize(const Dims& dims) const;

  explicit operator bool() const { return body_ != nullptr; }
  // A tensor that the library made gets its handle only now, since most never leave their program.
  TF_Tensor* get() const;
  const Dims& dims() const;
  TF_DataType type() const { return body_->type; }
  int64_t bytes() const { return body_ ? size() * TF_DataTypeSize(type()) : 0; }
  int64_t size() const { return body_ ? body_->size : 0; }

  template <typename T = float>
  T* data() const {
    return static_cast<T*>(body_ ? body_->buffer.data : nullptr);
  }

 private:
  struct Body {
    ~Body();
    TF_DataType type;
    Dims dims;
    int64_t size = 0;
    float bound = NAN;
    std::optional<Kinship> kinship;
    Buffer buffer = {};
    Arena::Lease lease;
    TF_Tensor* handle = nullptr;  // once there is one, it owns the buffer
    std::shared_ptr<Body> base;   // of a view, which owns no buffer
    std::mutex wrapping;          // std::call_once would cost a system call
  };
  std::shared_ptr<Body> body_;
};

// The deallocator of the tensors that the library makes.
void ReturnToPool(void* data, size_t size, void* capacity);

// The content of an int32 or int64 vector.
Dims Sizes(const Tensor& tensor);

}  // namespace mkl
