// A vector of plain values that holds a few of them in place.
//
// A layer that takes microseconds makes dozens of shapes, and allocating those costs as much as its
// arithmetic. Unlike std::vector's, a move may change the address of the values.
#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <initializer_list>
#include <iterator>
#include <stdexcept>
#include <type_traits>

namespace mkl {

template <typename T, size_t kInPlace>
class SmallVector {
  static_assert(std::is_trivial_v<T>);
  template <typename It>
  using IfIterator = std::enable_if_t<!std::is_integral_v<It>>;

 public:
  using value_type = T;

  SmallVector() {}
  explicit SmallVector(size_t count, T value = {}) { resize(count, value); }
  SmallVector(std::initializer_list<T> values) { assign(values.begin(), values.end()); }
  template <typename It, typename = IfIterator<It>>
  SmallVector(It first, It last) {
    assign(first, last);
  }
  SmallVector(const SmallVector& other) { *this = other; }
  SmallVector(SmallVector&& other) noexcept { Take(other); }
  ~SmallVector() { Release(); }

  SmallVector& operator=(const SmallVector& other) {
    if (other.IsInPlace() && IsInPlace()) {
      held_ = other.held_, size_ = other.size_;
    } else if (this != &other) {
      assign(other.begin(), other.end());
    }
    return *this;
  }
  SmallVector& operator=(SmallVector&& other) noexcept {
    if (this != &other) Release(), Take(other);
    return *this;
  }

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T* data() { return data_; }
  const T* data() const { return data_; }
  T* begin() { return data_; }
  const T* begin() const { return data_; }
  T* end() { return data_ + size_; }
  const T* end() const { return data_ + size_; }
  auto rbegin() { return std::make_reverse_iterator(end()); }
  auto rbegin() const { return std::make_reverse_iterator(end()); }
  auto rend() { return std::make_reverse_iterator(begin()); }
  auto rend() const { return std::make_reverse_iterator(begin()); }
  T& operator[](size_t i) { return data_[i]; }
  const T& operator[](size_t i) const { return data_[i]; }
  const T& at(size_t i) const { return i < size_ ? data_[i] : throw std::out_of_range("index"); }
  T& back() { return data_[size_ - 1]; }
  const T& back() const { return data_[size_ - 1]; }

  void reserve(size_t count) {
    if (count > capacity_) Grow(count);
  }
  void resize(size_t count, T value = {}) {
    reserve(count);
    for (size_t i = size_; i < count; ++i) data_[i] = value;
    size_ = count;
  }
  void clear() { size_ = 0; }
  void assign(size_t count, T value) { clear(), resize(count, value); }
  template <typename It, typename = IfIterator<It>>
  void assign(It first, It last) {
    clear(), reserve(std::distance(first, last));
    for (; first != last; ++first) data_[size_++] = *first;
  }
  T& emplace_back(T value) { return reserve(size_ + 1), data_[size_++] = value; }
  void push_back(T value) { emplace_back(value); }
  void pop_back() { --size_; }

  void insert(const T* place, T value) { insert(place, 1, value); }
  void insert(const T* place, size_t count, T value) {
    std::fill_n(Gap(place, count), count, value);
  }
  void insert(const T* place, std::initializer_list<T> values) {
    insert(place, values.begin(), values.end());
  }
  // The values must come from another container.
  template <typename It, typename = IfIterator<It>>
  void insert(const T* place, It first, It last) {
    std::copy(first, last, Gap(place, std::distance(first, last)));
  }
  void erase(T* place) { erase(place, place + 1); }
  void erase(T* first, T* last) { size_ = std::copy(last, end(), first) - data_; }

  bool operator==(const SmallVector& other) const {
    return std::equal(begin(), end(), other.begin(), other.end(), std::equal_to<>());
  }
  bool operator!=(const SmallVector& other) const { return !(*this == other); }
  bool operator<(const SmallVector& other) const {
    return std::lexicographical_compare(begin(), end(), other.begin(), other.end());
  }

 private:
  bool IsInPlace() const { return data_ == held_.values; }

  void Release() {
    if (!IsInPlace()) delete[] data_;
  }

  void Take(SmallVector& other) {
    held_ = other.held_, size_ = other.size_, capacity_ = other.capacity_;
    data_ = other.IsInPlace() ? held_.values : other.data_;
    other.data_ = other.held_.values, other.size_ = 0, other.capacity_ = kInPlace;
  }

  __attribute__((noinline)) void Grow(size_t count) {
    const size_t capacity = std::max(count, 2 * capacity_);
    T* const larger = new T[capacity];
    std::copy_n(data_, size_, larger);
    Release();
    data_ = larger, capacity_ = capacity;
  }

  // Makes room for `count` values at this place, and returns where that room is.
  T* Gap(const T* place, size_t count) {
    const size_t index = place - data_;
    reserve(size_ + count);
    for (size_t i = size_; i-- > index;) data_[i + count] = data_[i];
    size_ += count;
    return data_ + index;
  }

  struct {
    T values[kInPlace];
  } held_ = {};
  T* data_ = held_.values;
  size_t size_ = 0, capacity_ = kInPlace;
};

}  // namespace mkl
