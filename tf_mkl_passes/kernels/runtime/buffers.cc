#include "runtime/buffers.h"

#include <sys/mman.h>

#include <mutex>
#include <new>
#include <optional>
#include <vector>

#include "runtime/cpu.h"

namespace mkl {
namespace {

constexpr size_t kMostBuffers = 64;
constexpr size_t kMostBytes = size_t{384} << 20;

struct Pool {
  Pool() { idle.reserve(kMostBuffers + 1); }
  std::mutex mutex;
  std::vector<Buffer> idle;  // oldest first
  size_t bytes = 0;
};

// Never destroyed: tensors may be released while the process exits.
Pool& pool = *new Pool;

void* Allocate(size_t bytes) {
  constexpr size_t kHugePage = 2 << 20;
  const bool huge = bytes >= kHugePage;
  void* data = nullptr;
  if (posix_memalign(&data, huge ? kHugePage : kCacheLine, bytes) != 0) throw std::bad_alloc();
  if (huge) madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  return data;
}

// `free` alone would leave the pages resident, in a heap that may never reuse them.
void Discard(Buffer buffer) {
  constexpr uintptr_t kPage = 4096;
  const auto start = reinterpret_cast<uintptr_t>(buffer.data);
  const uintptr_t first = (start + kPage - 1) & -kPage, end = (start + buffer.capacity) & -kPage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_DONTNEED);
  std::free(buffer.data);
}

Buffer Remove(size_t index) {
  const Buffer buffer = pool.idle[index];
  pool.idle.erase(pool.idle.begin() + index);
  pool.bytes -= buffer.capacity;
  return buffer;
}

}  // namespace

Buffer TakeBuffer(size_t bytes) {
  if (bytes < kSmallestPooledBuffer) return {Allocate(bytes), bytes};
  std::unique_lock<std::mutex> lock(pool.mutex);
  std::optional<size_t> outgrown;
  for (size_t i = pool.idle.size(); i-- > 0;) {
    const size_t capacity = pool.idle[i].capacity;
    if (capacity >= bytes && capacity <= 4 * bytes) return Remove(i);
    if (capacity < bytes && 2 * capacity >= bytes) outgrown = i;
  }
  // The new buffer can do the work of a slightly smaller one, as when the batch has grown.
  const Buffer replaced = outgrown ? Remove(*outgrown) : Buffer{};
  lock.unlock();
  Discard(replaced);
  return {Allocate(bytes), bytes};
}

void ReturnBuffer(Buffer buffer) noexcept {
#ifdef __SANITIZE_ADDRESS__
  return std::free(buffer.data);  // a reused buffer would hide overruns
#endif
  if (buffer.capacity < kSmallestPooledBuffer) return std::free(buffer.data);
  std::lock_guard<std::mutex> lock(pool.mutex);
  pool.idle.push_back(buffer);
  pool.bytes += buffer.capacity;
  while (pool.idle.size() > kMostBuffers || pool.bytes > kMostBytes) {
    std::free(Remove(0).data);
  }
}

void LockPool() { pool.mutex.lock(); }
void UnlockPool() { pool.mutex.unlock(); }

const Allocator& PooledAllocator() {
  struct Pooled final : Allocator {
    Storage Temporary(size_t bytes) const override {
      const Buffer buffer = TakeBuffer(bytes);
      return Storage(buffer.data, [buffer](void*) { ReturnBuffer(buffer); });
    }

    Storage Lasting(size_t bytes) const override { return Storage(Allocate(bytes), std::free); }

    void* Scratch(size_t bytes) const override {
      thread_local Storage storage;
      thread_local size_t capacity = 0;
      if (bytes > capacity) {
        storage = Lasting(bytes);
        capacity = bytes;
      }
      return storage.get();
    }
  };
  static constexpr Pooled kPooled;
  return kPooled;
}

}  // namespace mkl
