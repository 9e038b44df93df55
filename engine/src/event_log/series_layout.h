// Defines the bytes of a series. Its place for an update depends only on the update's position, so nothing is ever
// moved, and the series of two runs line up.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "firstfault/series.h"
#include "layout.h"

namespace firstfault::event_log {

inline constexpr std::array<Section, 4> kSlots{
    {{0, 1536 << 10}, {1536 << 10, 512 << 10}, {2048 << 10, 256 << 10}, {2304 << 10, 256 << 10}}};
static_assert(kSlots.back().offset + kSlots.back().size == kHistoryBytes);

inline constexpr std::uint64_t kMostUpdates = UINT32_MAX;
inline constexpr std::uint64_t kLatest = 64;  // updates wait in a ring for so long before they join a row
inline constexpr std::uint64_t kRing = 96;

// Starts a series.
struct SeriesHeader {
  std::uint64_t count;  // raised only once an update is whole
  std::uint64_t layers;
};

// Stores a digest of the updates up to a step.
struct StoredMark {
  std::uint32_t step;
  std::uint32_t digest;
};

// Starts a row. A float for each column follows.
struct StoredRow {
  std::uint32_t first_step;
  std::uint32_t last_step;
};

// Gives a place each for the first `exact` positions, and then 2^bits places each time that the position doubles.
struct Scale {
  std::uint64_t exact;
  unsigned bits;

  [[nodiscard]] constexpr std::uint64_t place(std::uint64_t position) const {
    return position < exact ? position : exact + coarse(position) - coarse(exact);
  }

  // Returns the first position of the next place.
  [[nodiscard]] constexpr std::uint64_t end(std::uint64_t position) const {
    return position < exact ? position + 1 : ((position >> shift(position)) + 1) << shift(position);
  }

 private:
  [[nodiscard]] constexpr unsigned shift(std::uint64_t position) const {
    return static_cast<unsigned>(std::bit_width(position >> (bits + 1)));
  }
  [[nodiscard]] constexpr std::uint64_t coarse(std::uint64_t position) const {
    return (std::uint64_t{shift(position)} << bits) + (position >> shift(position));
  }
};

// Locates the parts of a series. The header and the marks take the first quarter of a slot. The ring and the rows
// follow.
struct SeriesLayout {
  static constexpr std::uint64_t kCoarseMarks = 21 << 8;
  static constexpr std::uint64_t kCoarseRows = 25 << 5;

  constexpr SeriesLayout(std::size_t bytes, std::size_t layers)
      : row_bytes(sizeof(StoredRow) + (kFirstLayer + 2 * layers) * sizeof(float)),
        ring_offset(bytes / 4),
        marks{(ring_offset - sizeof(SeriesHeader)) / sizeof(StoredMark) - kCoarseMarks, 8},
        rows{(bytes - ring_offset) / row_bytes - kRing - kCoarseRows, 5} {}

  [[nodiscard]] constexpr std::size_t mark(std::uint64_t position) const {
    return sizeof(SeriesHeader) + marks.place(position) * sizeof(StoredMark);
  }
  [[nodiscard]] constexpr std::size_t latest(std::uint64_t position) const {
    return ring_offset + position % kRing * row_bytes;
  }
  [[nodiscard]] constexpr std::size_t row(std::uint64_t position) const {
    return ring_offset + (kRing + rows.place(position)) * row_bytes;
  }

  std::size_t row_bytes;
  std::size_t ring_offset;
  Scale marks;
  Scale rows;
};

constexpr std::size_t layers_in(const Section& slot) { return slot.size / (12 << 10); }

static_assert(std::ranges::all_of(kSlots, [](const Section& slot) {
  const SeriesLayout layout(slot.size, layers_in(slot));
  return layout.mark(kMostUpdates) < layout.ring_offset && layout.row(kMostUpdates) + layout.row_bytes <= slot.size;
}));

}  // namespace firstfault::event_log
