#include "ops/tensor.h"

#include <algorithm>
#include <cstring>

namespace mkl {

Tensor::Body::~Body() {
  if (handle) TF_DeleteTensor(handle);
  if (!handle && !base && !lease.data()) ReturnBuffer(buffer);
}

Tensor::Tensor(TF_Tensor* owned) {
  std::unique_ptr<TF_Tensor, decltype(&TF_DeleteTensor)> owner(owned, TF_DeleteTensor);
  if (owned == nullptr) throw std::bad_alloc();
  body_ = std::make_shared<Body>();
  body_->handle = owner.release();
  body_->type = TF_TensorType(owned);
  body_->dims.resize(TF_NumDims(owned));
  for (size_t i = 0; i < body_->dims.size(); ++i) body_->dims[i] = TF_Dim(owned, i);
  body_->size = TF_TensorElementCount(owned);
  if (body_->size > 0) body_->buffer.data = TF_TensorData(owned);
}

void ReturnToPool(void* data, size_t, void* capacity) {
  ReturnBuffer({data, reinterpret_cast<size_t>(capacity)});
}

Tensor Tensor::Of(TF_DataType type, const Dims& dims) {
  Tensor tensor;
  Body& body = *(tensor.body_ = std::make_shared<Body>());
  body.type = type;
  body.dims = dims;
  body.size = Count(dims);
  if (body.size == 0) return tensor;
  const size_t bytes = body.size * TF_DataTypeSize(type);
  body.lease = Arena::Request(bytes);
  body.buffer = body.lease.data() ? Buffer{body.lease.data(), bytes} : TakeBuffer(bytes);
  return tensor;
}

Tensor Tensor::Snug(TF_DataType type, const Dims& dims) {
  const Tensor tensor = Outline(dims);
  Body& body = *tensor.body_;
  body.type = type;
  if (body.size > 0) body.buffer = TakeBuffer(tensor.bytes(), 1.25);
  return tensor;
}

Tensor Tensor::Lasting(TF_DataType type, const Dims& dims) {
  return Tensor(
      TF_AllocateTensor(type, dims.data(), dims.size(), Count(dims) * TF_DataTypeSize(type)));
}

bool Tensor::is_exclusive() const {
  for (const std::shared_ptr<Body>* body = &body_; *body; body = &(*body)->base) {
    if (body->use_count() != 1 || (*body)->handle) return false;
  }
  return true;
}

bool Tensor::Resize(const Dims& dims) const {
  Body& body = *body_;
  const int64_t count = Count(dims);
  const bool is_own = is_exclusive() && !body.base && !body.lease.data();
  if (!is_own || count == 0 || count * TF_DataTypeSize(type()) > body.buffer.capacity) return false;
  body.dims = dims;
  body.size = count;
  body.kinship.reset();
  return true;
}

Tensor Tensor::Outline(const Dims& dims) {
  const Tensor outline = Floats({0});
  outline.body_->dims = dims;
  outline.body_->size = Count(dims);
  return outline;
}

Tensor Tensor::Copy() const {
  const Tensor copy = Of(type(), dims());
  std::copy_n(data<char>(), bytes(), copy.data<char>());
  return copy;
}

Tensor Tensor::As(Dims dims) const {
  Tensor view;
  Body& body = *(view.body_ = std::make_shared<Body>());
  body.type = type();
  body.dims = std::move(dims);
  body.size = size();
  body.bound = bound();
  body.buffer = body_->buffer;
  if (size() > 0) body.base = body_;
  return view;
}

TF_Tensor* Tensor::get() const {
  Body& b = *body_;
  const std::lock_guard<std::mutex> lock(b.wrapping);
  if (b.handle) return b.handle;
  if (b.base) {
    Tensor base;
    base.body_ = b.base;
    const TF_Tensor* const from = base.get();
    const int64_t none = 0;
    const Status status;
    std::unique_ptr<TF_Tensor, decltype(&TF_DeleteTensor)> view(
        TF_AllocateTensor(b.type, &none, 1, 0), TF_DeleteTensor);
    if (!view) throw std::bad_alloc();
    TF_TensorBitcastFrom(from, b.type, view.get(), b.dims.data(), b.dims.size(), status.get());
    status.Check();
    b.handle = view.release();
  } else if (b.lease.data()) {  // the plan did not expect it to outlive the run
    const auto end_lease = [](void*, size_t, void* lease) {
      delete static_cast<Arena::Lease*>(lease);
    };
    b.handle = TF_NewTensor(b.type, b.dims.data(), b.dims.size(), b.buffer.data, b.buffer.capacity,
                            end_lease, new Arena::Lease(std::move(b.lease)));
  } else if (b.size == 0) {
    b.handle = TF_AllocateTensor(b.type, b.dims.data(), b.dims.size(), 0);
  } else {
    b.handle = TF_NewTensor(b.type, b.dims.data(), b.dims.size(), b.buffer.data,
                            b.size * TF_DataTypeSize(b.type), ReturnToPool,
                            reinterpret_cast<void*>(b.buffer.capacity));
  }
  if (b.handle == nullptr) throw std::bad_alloc();
  return b.handle;
}

const Dims& Tensor::dims() const {
  static const Dims& none = *new Dims;
  return body_ ? body_->dims : none;
}

Tensor Tensor::Zeros(const Dims& dims) {
  Tensor zeros = Floats(dims);
  std::fill_n(zeros.data(), zeros.size(), 0.f);
  return zeros;
}

Tensor Tensor::Bytes(const void* data, size_t size) {
  const Tensor bytes = Of(TF_UINT8, {static_cast<int64_t>(size)});
  std::memcpy(bytes.data<void>(), data, size);
  return bytes;
}

Dims Sizes(const Tensor& tensor) {
  MKL_REQUIRE(tensor.dims().size() == 1, "Sizes must be a vector, not " + Show(tensor.dims()));
  if (tensor.type() == TF_INT64) {
    return Dims(tensor.data<int64_t>(), tensor.data<int64_t>() + tensor.size());
  }
  return Dims(tensor.data<int32_t>(), tensor.data<int32_t>() + tensor.size());
}

}  // namespace mkl
