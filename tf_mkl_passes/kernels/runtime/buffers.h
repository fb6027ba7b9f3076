// Memory for activations, kept between calls: a fresh mapping costs a page fault every 4 KB,
// which is more than a cheap layer's arithmetic.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>

namespace mkl {

struct Buffer {
  void* data;
  size_t capacity;
};

// A smaller buffer goes back to the system's allocator.
constexpr size_t kSmallestPooledBuffer = 32 << 10;

// Prefers the buffer returned last, which is the likeliest to be in the cache. It may be up to
// `slack` times as large as was asked for.
Buffer TakeBuffer(size_t bytes, double slack = 4);
void ReturnBuffer(Buffer buffer) noexcept;

// Held across a fork, since any thread may be releasing a tensor.
void LockPool();
void UnlockPool();

using Storage = std::shared_ptr<void>;

// Where kernels get their memory: uninitialised, and aligned to a cache line.
class Allocator {
 public:
  // Returns memory for the length of one call.
  virtual Storage Temporary(size_t bytes) const = 0;
  // Returns memory for long-lived data, such as packed weights.
  virtual Storage Lasting(size_t bytes) const = 0;
  // The calling thread's working memory, valid until that thread asks again.
  virtual void* Scratch(size_t bytes) const = 0;

 protected:
  ~Allocator() = default;
};

// Takes large temporaries from the pool.
const Allocator& PooledAllocator();

}  // namespace mkl
