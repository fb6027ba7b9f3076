#include "compute/tasks.h"

namespace mkl {
namespace {

// Estimates a task's cost in cells. A thin task is slow for its size, since it loads more for each
// multiplication.
double Duration(const Grid& grid, const Tile& tile, int64_t threads) {
  constexpr double kExtraRows = 1.5, kExtraVectors = 0.25;
  return DivUp(grid.tasks(), threads) * (grid.rows.largest() + kExtraRows) *
         (grid.columns.largest() + kExtraVectors * tile.width);
}

// Returns the next width to try, in vectors: first the divisors of a panel, then whole panels in
// growing steps.
int64_t Wider(int64_t vectors, const Tile& tile) {
  if (vectors >= tile.vectors) return RoundUp(vectors + DivUp(vectors, 4), tile.vectors);
  while (tile.vectors % ++vectors != 0) {
  }
  return vectors;
}

}  // namespace

bool IsBalanced(const Grid& grid, int threads) {
  constexpr double kTolerated = 1.25;
  const int64_t busy = TasksWorth(grid.work(), threads);
  if (busy == 1) return true;
  const double largest = 1.0 * grid.rows.largest() * grid.columns.largest() * grid.cell_work;
  const double share = grid.work() / busy;
  // Two bounds on the busiest thread, when each takes a task as soon as it is free.
  const double in_rounds = DivUp(grid.tasks(), busy) * largest;
  return std::min(in_rounds, share + largest - largest / busy) <= kTolerated * share;
}

Grid Balanced(const Grid& grid, const Tile& tile, int threads, int64_t most_rows) {
  if (IsBalanced(grid, threads)) return grid;
  const int64_t busy = TasksWorth(grid.work(), threads), rows = grid.rows.size;
  Grid best = grid, trial = grid;
  double least = Duration(best, tile, busy);
  for (int64_t vectors = 1;; vectors = Wider(vectors, tile)) {
    const int64_t width = vectors * tile.width;
    trial.columns = {grid.columns.size, DivUp(grid.columns.size, width), width};
    const int64_t across = trial.columns.parts * grid.layers;
    const int64_t fewest = DivUp(across * DivUp(rows, most_rows), busy);
    for (int64_t rounds = fewest; rounds < fewest + 3; ++rounds) {
      trial.rows = {rows, std::min(rows, rounds * busy / across)};
      if (const double duration = Duration(trial, tile, busy); duration < least) {
        least = duration, best = trial;
      }
    }
    if (trial.columns.parts == 1) return best;
  }
}

}  // namespace mkl
