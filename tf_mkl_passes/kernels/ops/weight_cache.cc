#include "ops/weight_cache.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <mutex>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "ops/ownership.h"

namespace mkl {
namespace {

// Hashes a sample of the values. That narrows the search, and does not prove them equal.
size_t Fingerprint(const Tensor& source) {
  constexpr int64_t kSamples = 241;
  const int64_t bytes = source.bytes();
  char samples[kSamples];
  for (int64_t i = 0; i < kSamples; ++i) samples[i] = source.data<char>()[bytes * i / kSamples];
  return std::hash<std::string_view>()({samples, kSamples});
}

}  // namespace

struct WeightCache::Packed {
  Form form;
  Storage storage;
};

struct WeightCache::Entry {
  Entry(const Tensor& tensor, const Matrix<float>& m)
      : depth(m.depth),
        columns(m.columns),
        column_stride(m.column_stride),
        fingerprint(Fingerprint(tensor)),
        scale(m.scale, m.scale ? m.scale + m.columns : nullptr),
        source(tensor) {}

  // Whether all but the matrix's values are the same.
  bool Fits(const Matrix<float>& m) const {
    if (m.depth != depth || m.columns != columns || m.column_stride != column_stride) return false;
    if (!m.scale || scale.empty()) return !m.scale && scale.empty();
    return std::memcmp(m.scale, scale.data(), columns * sizeof(float)) == 0;
  }

  std::shared_ptr<Packed> Find(const Form& form) const {
    for (const auto& each : forms) {
      const auto packed = each.lock();
      if (packed && packed->form == form) return packed;
    }
    return nullptr;
  }

  Tensor Source() const {
    const std::lock_guard<std::mutex> lock(mutex);
    return source;
  }

  // Frees the memory, although kernels that have not run since an update still point here.
  void Retire() {
    const std::lock_guard<std::mutex> lock(mutex);
    source = {};
    for (const auto& each : std::exchange(forms, {})) {
      if (const auto packed = each.lock()) packed->storage.reset();
    }
  }

  const int64_t depth, columns, column_stride;
  const size_t fingerprint;
  const std::vector<float> scale;
  mutable std::mutex mutex;  // guards what follows, and the storage of the forms
  Tensor source;             // none once it is retired
  std::vector<std::weak_ptr<Packed>> forms;
};

namespace {

using Entry = WeightCache::Entry;

// Finds entries by their values. Only a kernel that meets new weights comes here.
struct Registry {
  std::mutex mutex;
  std::unordered_multimap<int64_t, std::weak_ptr<Entry>> entries;  // by the number of bytes
  size_t sweep_at = 0;
  std::atomic<int64_t> packings{0};

  void Add(int64_t size, const std::shared_ptr<Entry>& entry) {
    if (entries.size() >= sweep_at) {
      for (auto at = entries.begin(); at != entries.end();) {
        at = at->second.expired() ? entries.erase(at) : std::next(at);
      }
      sweep_at = 2 * entries.size() + 64;
    }
    entries.emplace(size, entry);
  }
};

// Never destroyed: kernels may run while the process exits.
Registry& registry = *new Registry;

// Returns the entry that has these values, or a new one if no kernel has them.
std::shared_ptr<Entry> Share(const Tensor& source, const Matrix<float>& matrix) {
  const int64_t size = source.bytes();
  const size_t fingerprint = Fingerprint(source);
  std::vector<std::pair<std::shared_ptr<Entry>, Tensor>> alike;
  std::unique_lock<std::mutex> lock(registry.mutex);
  for (auto [at, end] = registry.entries.equal_range(size); at != end; ++at) {
    const auto entry = at->second.lock();
    const Tensor held = entry ? entry->Source() : Tensor();
    if (!held) continue;
    if (entry->fingerprint == fingerprint && entry->Fits(matrix)) {
      if (held.data() == source.data()) return entry;
      alike.emplace_back(entry, held);
    } else if (IsLastReference(held, 2)) {
      entry->Retire();  // it may be what the variable was before an update
    }
  }
  if (!alike.empty()) {
    lock.unlock();
    for (const auto& [entry, values] : alike) {
      if (std::memcmp(values.data(), source.data(), size) == 0) return entry;
    }
    lock.lock();
  }
  const auto entry = std::make_shared<Entry>(source, matrix);
  registry.Add(size, entry);
  return entry;
}

}  // namespace

class WeightCache::Store final : public FormStore {
 public:
  Store(const WeightCache& cache, std::shared_ptr<Entry> entry)
      : cache_(cache), entry_(std::move(entry)) {}

  Storage Get(const Form& form, const std::function<Storage()>& pack) const override {
    return cache_.Get(*entry_, form, pack);
  }

 private:
  const WeightCache& cache_;
  const std::shared_ptr<Entry> entry_;
};

Weights<float> WeightCache::Find(const Tensor& source, const Matrix<float>& matrix) const {
  std::shared_ptr<Entry> entry = EntryFor(source, matrix);
  return {matrix, entry ? std::make_shared<Store>(*this, std::move(entry)) : nullptr};
}

std::shared_ptr<Entry> WeightCache::EntryFor(const Tensor& source,
                                             const Matrix<float>& matrix) const {
  if (!stable_ || !source.data()) return nullptr;
  const int64_t exports = ExportCount();
  if (const std::lock_guard<std::mutex> own(mutex_); entry_ && exports_seen_ == exports) {
    const std::lock_guard<std::mutex> lock(entry_->mutex);
    const bool is_held =
        entry_->source && (source.data() == entry_->source.data() || source.data() == twin_.data());
    if (is_held && entry_->Fits(matrix)) return entry_;
  }
  const auto entry = IsBorrowed(source) ? nullptr : Share(source, matrix);
  Use(entry, source, exports);
  return entry;
}

void WeightCache::Use(const std::shared_ptr<Entry>& entry, const Tensor& source,
                      int64_t exports) const {
  const std::lock_guard<std::mutex> own(mutex_);
  exports_seen_ = exports;
  twin_ = {};
  if (entry != entry_) {
    forms_.clear();
    entry_ = entry;
  }
  if (!entry) return;
  const std::lock_guard<std::mutex> lock(entry->mutex);
  if (!entry->source || IsLastReference(entry->source)) entry->source = source;
  if (entry->source.data() != source.data()) twin_ = source;
}

Storage WeightCache::Get(Entry& entry, const Form& form,
                         const std::function<Storage()>& pack) const {
  constexpr size_t kMostForms = 5;
  std::unique_lock<std::mutex> lock(entry.mutex);
  std::shared_ptr<Packed> packed = entry.Find(form);
  if (!packed) {
    lock.unlock();
    const auto fresh = std::make_shared<Packed>(Packed{form, pack()});
    ++registry.packings;
    lock.lock();
    if (!(packed = entry.Find(form))) {  // another thread may have been quicker
      auto& known = entry.forms;
      auto expired = [](const auto& each) { return each.expired(); };
      known.erase(std::remove_if(known.begin(), known.end(), expired), known.end());
      known.push_back(packed = fresh);
    }
  }
  Storage storage = packed->storage;
  lock.unlock();
  if (const std::lock_guard<std::mutex> own(mutex_); &entry == entry_.get()) {
    forms_.erase(std::remove(forms_.begin(), forms_.end(), packed), forms_.end());
    if (forms_.size() == kMostForms) forms_.erase(forms_.begin());
    forms_.push_back(packed);
  }
  return storage;
}

void WeightCache::NoteExport(const Tensor& tensor) {
  if (IsBorrowed(tensor)) return;
  MarkExported(tensor);
  const std::lock_guard<std::mutex> lock(registry.mutex);
  for (const auto& [size, each] : registry.entries) {
    const auto entry = each.lock();
    if (entry && IsBorrowed(entry->Source())) entry->Retire();
  }
}

int64_t WeightCache::Packings() { return registry.packings; }

int64_t WeightCache::FormsHeld() {
  std::lock_guard<std::mutex> lock(registry.mutex);
  int64_t count = 0;
  for (const auto& [size, each] : registry.entries) {
    if (const auto entry = each.lock()) {
      const std::lock_guard<std::mutex> own(entry->mutex);
      for (const auto& form : entry->forms) count += !form.expired();
    }
  }
  return count;
}

}  // namespace mkl
