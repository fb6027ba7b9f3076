// Under libgomp, each thread that calls oneDNN gets a team of its own, and with TensorFlow's
// inter-op pool as the callers those teams fight over the cores.
#include "onednn/openmp.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <utility>

#include "runtime/team.h"

namespace mkl::onednn {
namespace {

// The state of the one OpenMP parallel region that runs at a time.
struct Region {
  void (*body)(void*);
  void* data;
  int size;
};
std::atomic<int> arrived{0};
std::atomic<unsigned> barrier_round{0};

struct Member {
  int rank = 0;
  int size = 1;
};
thread_local Member member;
thread_local Region region;  // of the thread that opened it
thread_local int depth = 0;
thread_local Member outermost;

// A nested parallel region runs on one thread.
void Enter(Member inner) {
  if (depth++ == 1) outermost = member;
  member = inner;
}

void Leave() {
  if (--depth == 1) member = outermost;
  if (depth == 0) member = {};
}

void RunMember(const void* closure, int64_t rank) {
  const Region& joined = *static_cast<const Region*>(closure);
  Enter({static_cast<int>(rank), joined.size});
  joined.body(joined.data);
  Leave();
}

int omp_get_max_threads() { return Threads(); }
int omp_get_num_threads() { return member.size; }
int omp_get_thread_num() { return member.rank; }
int omp_in_parallel() { return depth > 0; }

void GOMP_parallel_start(void (*body)(void*), void* data, unsigned wanted) {
  int size = depth > 0 ? 1 : Threads();
  if (wanted > 0) size = std::min<int>(size, wanted);
  if (size > 1) {
    region = {body, data, size};
    StartGang(size, RunMember, &region);
  }
  Enter({0, size});
}

void GOMP_parallel_end() {
  const bool shared = member.size > 1;
  Leave();
  if (shared) FinishGang();
}

void GOMP_parallel(void (*body)(void*), void* data, unsigned wanted, unsigned) {
  GOMP_parallel_start(body, data, wanted);
  body(data);
  GOMP_parallel_end();
}

void GOMP_barrier() {
  if (member.size == 1) return;
  const unsigned round = barrier_round;
  if (++arrived == member.size) {
    arrived = 0;
    ++barrier_round;
  }
  while (barrier_round == round) sched_yield();
}

// Each member gets its whole share of the loop at once.
bool GOMP_loop_static_start(long start, long end, long step, long, long* from, long* to) {
  const long count = std::max(0L, (end - start + step + (step > 0 ? -1 : 1)) / step);
  *from = start + count * member.rank / member.size * step;
  *to = start + count * (member.rank + 1) / member.size * step;
  return *from != *to;
}
bool GOMP_loop_static_next(long*, long*) { return false; }
void GOMP_loop_end_nowait() {}

}  // namespace

void* OpenMpFunction(std::string_view name) {
#define MKL_ROW(function) \
  { #function, reinterpret_cast < void*>(function) }
  const std::pair<std::string_view, void*> rows[] = {
      MKL_ROW(omp_get_max_threads),    MKL_ROW(omp_get_num_threads), MKL_ROW(omp_get_thread_num),
      MKL_ROW(omp_in_parallel),        MKL_ROW(GOMP_parallel_start), MKL_ROW(GOMP_parallel_end),
      MKL_ROW(GOMP_parallel),          MKL_ROW(GOMP_barrier),        MKL_ROW(GOMP_loop_static_next),
      MKL_ROW(GOMP_loop_static_start), MKL_ROW(GOMP_loop_end_nowait)};
#undef MKL_ROW
  for (const auto& [known, function] : rows) {
    if (known == name) return function;
  }
  return nullptr;
}

}  // namespace mkl::onednn
