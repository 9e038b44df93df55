// Reads a series, and thins it for a chart.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "event_log/series_layout.h"
#include "firstfault/series.h"

namespace firstfault {
namespace {

template <class T>
T stored(const std::string& bytes, std::size_t offset) {
  T value{};
  std::memcpy(&value, bytes.data() + offset, sizeof value);
  return value;
}

Row grouped(Row row, std::size_t layers, std::size_t group) {
  row.values.resize(kFirstLayer + layers);
  std::size_t kept = kFirstLayer;
  for (std::size_t at = kFirstLayer; at < row.values.size(); at += group) {
    float norm = row.values[at];
    for (std::size_t next = at + 1; next < std::min(at + group, row.values.size()); ++next) {
      norm = std::hypot(norm, row.values[next]);
    }
    row.values[kept++] = norm;
  }
  row.values.resize(kept);
  return row;
}

}  // namespace

void Row::absorb(const Row& later) {
  end = later.end;
  last_step = later.last_step;
  for (std::size_t at = 0; at < values.size(); ++at) values[at] = std::fmax(values[at], later.values[at]);
}

Series read_series(const std::string& path, std::size_t slot) {
  if (most_layers(slot) == 0) return {};
  const std::string bytes = history_bytes(path, event_log::kSlots.at(slot).offset, event_log::kSlots.at(slot).size);
  if (bytes.empty()) return {};
  const auto [count, layers] = stored<event_log::SeriesHeader>(bytes, 0);
  if (count > event_log::kMostUpdates || layers > most_layers(slot)) {
    throw EventLogError(Damage::kBadLayout, "its history lies outside the room set aside for it");
  }
  Series series{.count = count, .layers = layers, .rows = {}, .marks = {}};
  const event_log::SeriesLayout layout(bytes.size(), layers);
  const std::uint64_t settled = count - std::min(count, event_log::kLatest);
  for (std::uint64_t at = 0; at < count; at = series.rows.back().end) {
    const std::size_t offset = at < settled ? layout.row(at) : layout.latest(at);
    const auto [first_step, last_step] = stored<event_log::StoredRow>(bytes, offset);
    Row row{at, at < settled ? std::min(layout.rows.end(at), settled) : at + 1, first_step, last_step, {}};
    row.values.resize(kFirstLayer + 2 * series.layers);
    std::memcpy(row.values.data(), bytes.data() + offset + sizeof(event_log::StoredRow),
                row.values.size() * sizeof(float));
    series.rows.push_back(std::move(row));
  }
  for (std::uint64_t at = 0; at < count; at = series.marks.back().end) {
    const auto [step, digest] = stored<event_log::StoredMark>(bytes, layout.mark(at));
    series.marks.push_back({std::min(layout.marks.end(at), count), step, digest});
  }
  return series;
}

std::vector<Row> chart(const Series& series, std::size_t points, std::size_t group) {
  points = std::max<std::size_t>(points, 2);
  const std::uint64_t single = std::min({event_log::kLatest, series.count, std::uint64_t{points / 2}});
  const std::uint64_t earlier = series.count - single;
  const std::uint64_t width = std::max<std::uint64_t>(1, (earlier + points - single - 1) / (points - single));
  std::vector<Row> rows;
  for (const Row& row : series.rows) {
    if (!rows.empty() && row.begin < earlier && row.begin / width == rows.back().begin / width) {
      rows.back().absorb(row);
    } else {
      rows.push_back(row);
    }
  }
  for (Row& row : rows) row = grouped(std::move(row), series.layers, std::max<std::size_t>(group, 1));
  return rows;
}

}  // namespace firstfault
