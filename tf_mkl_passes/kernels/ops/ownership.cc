#include "ops/ownership.h"

#include <atomic>
#include <map>
#include <mutex>

#include "tf_private/buffer_info.h"

namespace mkl {
namespace {

// The references keep the addresses from being reused. Each export drops those that nothing else
// holds any more.
struct Exports {
  std::mutex mutex;
  std::map<const void*, Tensor> by_root;
  std::atomic<int64_t> count{0};
};

Exports& exports = *new Exports;

std::optional<tf_private::BufferInfo> InfoOn(const Tensor& tensor) {
  return tensor.data() ? tf_private::Inspect(tensor.get()) : std::nullopt;
}

bool IsExported(const void* root) {
  if (exports.count == 0) return false;
  const std::lock_guard<std::mutex> lock(exports.mutex);
  return exports.by_root.count(root);
}

}  // namespace

void MarkExported(const Tensor& tensor) {
  const auto info = InfoOn(tensor);
  if (!info) return;
  const std::lock_guard<std::mutex> lock(exports.mutex);
  for (auto at = exports.by_root.begin(); at != exports.by_root.end();) {
    at = IsLastReference(at->second) ? exports.by_root.erase(at) : std::next(at);
  }
  exports.by_root.emplace(info->root, tensor);
  ++exports.count;
}

int64_t ExportCount() { return exports.count; }

bool IsBorrowed(const Tensor& tensor) {
  if (!tensor.data()) return false;
  const auto info = InfoOn(tensor);
  return !info || IsExported(info->root) || !(info->is_owned || info->deallocator == ReturnToPool);
}

bool IsLastReference(const Tensor& tensor, long own_copies) {
  if (tensor.copies() > own_copies) return false;  // as with a constant inside a program
  const auto info = InfoOn(tensor);
  return info && info->is_last_reference;
}

}  // namespace mkl
