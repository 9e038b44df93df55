// The input is the headers of two series, and the values that fill them. They are read, charted and compared.
#include "event_log/series_layout.h"
#include "firstfault/first_difference.h"
#include "firstfault/series.h"
#include "fuzz.h"

using namespace firstfault;
using event_log::SeriesHeader;

namespace {

constexpr std::size_t kSlot = 3;
constexpr std::size_t kPoints = 200;

Series read(const SeriesHeader& start, std::string_view values) {
  constexpr event_log::Section kRoom = event_log::kSlots[kSlot];
  event_log::Header header{
      event_log::kMagic, event_log::kVersion, 0, event_log::kHeaderBytes + event_log::kHistoryBytes, 7, {}};
  header.sections[event_log::kHistory] = {event_log::kHeaderBytes, event_log::kHistoryBytes};
  header.checksum = event_log::checksum(header);
  std::string slot = fuzz::bytes_of(start).append(values);
  while (slot.size() < kRoom.size) slot.append(slot, sizeof start).push_back('\0');
  const fuzz::MemoryFile file(header.file_size);
  file.write(0, fuzz::bytes_of(header));
  file.write(event_log::kHeaderBytes + kRoom.offset, std::string_view(slot).substr(0, kRoom.size));
  return read_series(file.path(), kSlot);
}

void check(const Series& series) {
  std::uint64_t end = 0;
  for (const Row& row : series.rows) {
    REQUIRE(row.begin == end && row.end > end && row.values.size() == kFirstLayer + 2 * series.layers);
    end = row.end;
  }
  REQUIRE(end == series.count && (end == 0 || series.marks.back().end == end));
  const std::vector<Row> rows = chart(series, kPoints, 2);
  REQUIRE(rows.size() <= kPoints && (end == 0 || rows.back().end == end));
}

}  // namespace

std::vector<std::string> fuzz::seeds() {
  const std::string values = bytes_of(std::array{1.0F, 0.5F, 2.0F, 3.0F, 1.0F, 0.5F, 2.5F, 3.0F});
  return {bytes_of(std::array<SeriesHeader, 2>{{{10, 2}, {12, 2}}}) + values,
          bytes_of(std::array<SeriesHeader, 2>{{{300, 21}, {100, 21}}}) + values,
          bytes_of(std::array<SeriesHeader, 2>{{{event_log::kMostUpdates, 1}, {0, 0}}}) + values};
}

bool fuzz::test(std::string_view input) {
  const auto headers = take<std::array<SeriesHeader, 2>>(input);
  try {
    const Series a = read(headers[0], take_bytes(input, input.size() / 2));
    const Series b = read(headers[1], input);
    check(a);
    check(b);
    const FirstDifference difference = find_first_difference(a, b, true);
    REQUIRE(difference.agreed <= std::min(a.count, b.count) &&
            difference.agreed == find_first_difference(b, a, true).agreed);
    REQUIRE(!difference.suspect || difference.suspect->layer < a.layers);
    REQUIRE(!find_first_difference(a, a, true).steps);
  } catch (const EventLogError& error) {
    REQUIRE(error.damage() == Damage::kBadLayout);
    return false;
  }
  return true;
}
