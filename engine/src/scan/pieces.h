// Cuts work over many arrays into pieces. The cuts and the order in which results are merged depend on the arrays
// alone, so any number of threads gives the same bits.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "scan/layout.h"
#include "simd/float_mode.h"

namespace firstfault {

// Returns how many of at most `allowed` threads (0 for no limit) would have enough work to pay for starting.
unsigned useful_threads(std::span<const ArrayView> arrays, unsigned allowed);

// Calls `task`, which must not throw, with each number below `count`. The threads end with the call: with no pool,
// there is nothing for a fork to break.
void run_tasks(std::size_t count, unsigned threads, const std::function<void(std::size_t)>& task);

// Reduces each array, piece by piece. `work(array, layout, begin, end)` gives the Part of one piece, and `finish(array,
// layout, part)` gets the merger of each array's Parts, on the calling thread. `array` is a position in `arrays`.
template <class Part, class Work, class Finish>
void reduce_pieces(std::span<const ArrayView> arrays, unsigned threads, Work work, Finish finish) {
  constexpr std::int64_t kPiece = 4 * Layout::kRun;
  const DefaultFloatMode mode;
  const auto work_from = [&](std::size_t array, const Layout& layout, std::int64_t begin) {
    return work(array, layout, begin, std::min(begin + kPiece, layout.count()));
  };
  const auto merge_all = [&](auto part_from) {
    for (std::size_t array = 0; array < arrays.size(); ++array) {
      const Layout layout(arrays[array]);
      Part total;
      for (std::int64_t begin = 0; begin < layout.count(); begin += kPiece)
        total.merge(part_from(array, layout, begin));
      finish(array, layout, total);
    }
  };
  if (threads != 1) threads = useful_threads(arrays, threads);
  if (threads == 1) return merge_all(work_from);

  struct Piece {
    std::size_t array;
    std::int64_t begin;
    Part part;
  };
  std::vector<Piece> pieces;
  for (std::size_t array = 0; array < arrays.size(); ++array) {
    const std::int64_t count = Layout(arrays[array]).count();
    for (std::int64_t begin = 0; begin < count; begin += kPiece) pieces.push_back({array, begin, {}});
  }
  run_tasks(pieces.size(), threads, [&](std::size_t task) {
    Piece& piece = pieces[task];
    piece.part = work_from(piece.array, Layout(arrays[piece.array]), piece.begin);
  });
  merge_all([next = pieces.begin()](auto&&...) mutable { return next++->part; });
}

}  // namespace firstfault
