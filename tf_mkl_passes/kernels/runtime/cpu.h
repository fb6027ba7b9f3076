// The facts about a CPU that a plan depends on.
#pragma once

#include <cstdint>
#include <string>

namespace mkl {

// The instruction sets, from the least capable on. simd/tiles.h has a row for each.
enum class Isa { kSse, kAvx2, kAvx512 };

// The same on every x86-64 CPU.
constexpr int64_t kCacheLine = 64;

// The bytes of one core's data caches. A size is 0 if the CPU does not tell, and plans then take
// their smallest blocks.
struct Caches {
  int64_t l1, l2;
};

// What a CPU may have for products of narrow types. Only VNNI also comes without AVX-512.
struct Extensions {
  bool vnni = false, bfloat16 = false, amx = false;
};

struct Machine {
  Isa isa;
  Caches caches;
  int threads;
  Extensions extensions = {};
};

Caches ReadCaches();
bool CanRun(Isa isa);
// The whole cores, and at least 1, that the process's control groups pay for; 0 if they set no
// limit. `root` is where to look for /proc and /sys.
int CoresOfQuota(const std::string& root);
// The cores that the process may run on, and no more than its quota was at the first call.
int CountCores();

}  // namespace mkl
