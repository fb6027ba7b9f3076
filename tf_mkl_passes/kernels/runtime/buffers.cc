#include "runtime/buffers.h"

#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <mutex>
#include <new>
#include <optional>
#include <vector>

#include "runtime/cpu.h"

namespace mkl {
namespace {

using Clock = std::chrono::steady_clock;

// This much may stay idle for any length of time.
constexpr size_t kLastingBuffers = 64;
constexpr size_t kLastingBytes = size_t{384} << 20;
// A training step holds all its activations and gradients at once, and the next step wants them
// all again. So more may stay for a while, up to about the most that was ever in use.
constexpr size_t kMostBuffers = 1024;
constexpr auto kLongestStay = std::chrono::seconds(10);

struct IdleBuffer : Buffer {
  Clock::time_point since;
};

struct Pool {
  Pool() { idle.reserve(kMostBuffers + 1); }
  std::mutex mutex;
  std::vector<IdleBuffer> idle;  // oldest first
  size_t idle_bytes = 0, lent_bytes = 0, most_lent_bytes = 0;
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
  pool.idle_bytes -= buffer.capacity;
  return buffer;
}

Buffer Lend(Buffer buffer) {
  pool.lent_bytes += buffer.capacity;
  pool.most_lent_bytes = std::max(pool.most_lent_bytes, pool.lent_bytes);
  return buffer;
}

bool HasTooMuch(Clock::time_point now) {
  if (pool.idle.size() <= kLastingBuffers && pool.idle_bytes <= kLastingBytes) return false;
  // Buffers fit their uses only roughly, so the same work needs somewhat more than its peak.
  const size_t most_bytes = std::max(kLastingBytes, pool.most_lent_bytes / 4 * 5 - pool.lent_bytes);
  return pool.idle.size() > kMostBuffers || pool.idle_bytes > most_bytes ||
         now - pool.idle.front().since > kLongestStay;
}

}  // namespace

Buffer TakeBuffer(size_t bytes, double slack) {
  if (bytes < kSmallestPooledBuffer) return {Allocate(bytes), bytes};
  std::unique_lock<std::mutex> lock(pool.mutex);
  std::optional<size_t> outgrown;
  for (size_t i = pool.idle.size(); i-- > 0;) {
    const size_t capacity = pool.idle[i].capacity;
    if (capacity >= bytes && capacity <= slack * bytes) return Lend(Remove(i));
    if (capacity < bytes && 2 * capacity >= bytes) outgrown = i;
  }
  // The new buffer can do the work of a slightly smaller one, as when the batch has grown.
  const Buffer replaced = outgrown ? Remove(*outgrown) : Buffer{};
  lock.unlock();
  Discard(replaced);
  void* const data = Allocate(bytes);
  lock.lock();
  return Lend({data, bytes});
}

void ReturnBuffer(Buffer buffer) noexcept {
#ifdef __SANITIZE_ADDRESS__
  return std::free(buffer.data);  // a reused buffer would hide overruns
#endif
  if (buffer.capacity < kSmallestPooledBuffer) return std::free(buffer.data);
  const Clock::time_point now = Clock::now();
  std::lock_guard<std::mutex> lock(pool.mutex);
  pool.idle.push_back({buffer, now});
  pool.idle_bytes += buffer.capacity;
  pool.lent_bytes -= buffer.capacity;
  while (HasTooMuch(now)) std::free(Remove(0).data);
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
