// The machine, the allocator and the threads that a computation uses.
#pragma once

#include "compute/algorithms.h"
#include "compute/tasks.h"
#include "runtime/buffers.h"
#include "runtime/team.h"
#include "simd/kernels.h"

namespace mkl {

template <typename T>
using Array = std::shared_ptr<T>;

// A Context is valid for one call, inside a KernelScope of at least machine.threads.
struct Context {
  Machine machine;
  const Allocator& allocator;
  Tally& tally;

  template <typename T>
  const Kernels<T>& kernels() const {
    return KernelsFor<T>(machine.isa);
  }

  template <typename T>
  Array<T> Temporary(int64_t count) const {
    return std::static_pointer_cast<T>(allocator.Temporary(count * sizeof(T)));
  }

  template <typename T>
  T* Scratch(int64_t count) const {
    return static_cast<T*>(allocator.Scratch(count * sizeof(T)));
  }

  // Runs task(0) to task(count - 1).
  template <typename Task>
  void ParallelFor(int64_t count, const Task& task) const {
    RunTasks(
        machine.threads, count,
        [](const void* closure, int64_t i) { (*static_cast<const Task*>(closure))(i); }, &task);
  }

  // Runs body(task) for each Grid::Task.
  template <typename Body>
  void ParallelFor(const Grid& grid, const Body& body) const {
    ParallelFor(grid.tasks(), [&](int64_t i) { body(grid[i]); });
  }

  // Runs body(begin, end) over `count` items, each of which touches about `elements` elements.
  template <typename Body>
  void ParallelRanges(int64_t count, int64_t elements, const Body& body) const {
    const Split split = SplitEvenly(count, elements * kElementWork, machine.threads);
    ParallelFor(split.parts, [&](int64_t i) {
      const Range range = split[i];
      body(range.begin, range.end);
    });
  }
};

}  // namespace mkl
