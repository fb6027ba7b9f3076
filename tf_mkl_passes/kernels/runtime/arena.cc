#include "runtime/arena.h"

#include <algorithm>
#include <map>
#include <utility>

#include "runtime/cpu.h"
#include "runtime/dims.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(data, bytes) static_cast<void>(0)
#define ASAN_UNPOISON_MEMORY_REGION(data, bytes) static_cast<void>(0)
#endif

namespace mkl {
namespace {

// A larger buffer costs far more to fill than to take from the pool, where other programs and other
// shapes can reuse it.
constexpr size_t kLargestPlannedBuffer = 1 << 20;

thread_local Arena* current = nullptr;

}  // namespace

Arena::Scope::Scope(Arena* arena) : outer_(std::exchange(current, arena)) {}
Arena::Scope::~Scope() { current = outer_; }

Arena::Arena(std::shared_ptr<const BufferPlan> plan)
    : plan_(std::move(plan)), is_free_(plan_ ? plan_->slots.size() : 0) {
  // The pool is quicker than an aligned allocation, so a small block is rounded up to its size.
  if (plan_ && plan_->bytes > 0) block_ = TakeBuffer(std::max(plan_->bytes, kSmallestPooledBuffer));
  ASAN_POISON_MEMORY_REGION(block_.data, block_.capacity);
}

Arena::~Arena() {
  ASAN_UNPOISON_MEMORY_REGION(block_.data, block_.capacity);
  ReturnBuffer(block_);
}

Arena::Lease Arena::Request(size_t bytes) {
  if (!current) return {};
  return current->plan_ ? current->Replay(bytes) : current->Record(bytes);
}

Arena::Lease Arena::Record(size_t bytes) {
  const std::lock_guard<std::mutex> lock(mutex_);
  record_.slots.push_back({bytes, false, 0, just_freed_});
  just_freed_.clear();
  just_freed_.reserve(record_.slots.capacity());  // so that Free cannot throw
  return {shared_from_this(), int(record_.slots.size()) - 1, nullptr};
}

Arena::Lease Arena::Replay(size_t bytes) {
  has_diverged_ |= next_ == plan_->slots.size();
  if (has_diverged_) return {};
  const BufferPlan::Slot& slot = plan_->slots[next_++];
  has_diverged_ = slot.is_planned && bytes > slot.bytes;
  for (int earlier : slot.freed_before) has_diverged_ |= !is_free_[earlier];
  if (has_diverged_ || !slot.is_planned) return {};
  return {shared_from_this(), int(next_) - 1, Lend(slot, true)};
}

void Arena::Free(int slot) {
  if (plan_) {
    Lend(plan_->slots[slot], false);
    return is_free_[slot].store(true, std::memory_order_release);
  }
  const std::lock_guard<std::mutex> lock(mutex_);
  record_.slots[slot].is_planned = record_.slots[slot].bytes <= kLargestPlannedBuffer;
  if (record_.slots[slot].is_planned) just_freed_.push_back(slot);
}

// Returns the slot's address, and tells AddressSanitizer whether it may be touched.
void* Arena::Lend(const BufferPlan::Slot& slot, bool is_lent) const {
  void* const data = static_cast<char*>(block_.data) + slot.offset;
  if (is_lent) {
    ASAN_UNPOISON_MEMORY_REGION(data, slot.bytes);
  } else {
    ASAN_POISON_MEMORY_REGION(data, slot.bytes);
  }
  return data;
}

BufferPlan Arena::PlanRecording() const {
  std::unique_lock<std::mutex> lock(mutex_);
  BufferPlan plan = record_;
  lock.unlock();
  std::map<size_t, size_t> in_use;  // the start and the end of each buffer
  for (BufferPlan::Slot& slot : plan.slots) {
    for (int earlier : slot.freed_before) in_use.erase(plan.slots[earlier].offset);
    if (!slot.is_planned) continue;
    // It takes the first gap that is large enough.
    const size_t bytes = RoundUp(slot.bytes, kCacheLine);
    for (const auto& [start, end] : in_use) {
      if (start - slot.offset >= bytes) break;
      slot.offset = end;
    }
    in_use[slot.offset] = slot.offset + bytes;
    plan.bytes = std::max(plan.bytes, slot.offset + bytes);
  }
  return plan;
}

}  // namespace mkl
