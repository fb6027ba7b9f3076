// The loops that compute a fusion for one set of shapes.
#pragma once

#include "compute/tile_loop.h"

namespace mkl {

// Refuses ids outside [least, limit), before a loop uses them.
struct IdCheck {
  int buffer;
  int64_t offset;
  Modes modes;
  int64_t least, limit;
};

// Fills a buffer of kRandomMask from those that hold a generator's state and a rate.
struct MaskSetup {
  int mask, key, counter, rate;
};

// Buffers are numbered: first those that the caller gives, then those that the loops write.
struct FusionPlan {
  std::vector<BufferType> types;
  Dims sizes;
  std::vector<std::variant<TileLoop, IdCheck, MaskSetup>> stages;
  std::vector<std::vector<int>> uses;  // the buffers of each stage
  Dims last_use;                       // the stage, for each buffer

  int AddBuffer(BufferType type, int64_t size);
  void Add(TileLoop);
  void Add(IdCheck);
  void Add(MaskSetup);

  // Any of `buffers` that is null gets memory for as long as it is needed.
  void Run(const Context&, std::vector<void*> buffers) const;

 private:
  void NoteUses(std::vector<int> buffers);
};

}  // namespace mkl
