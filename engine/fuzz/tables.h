// What holds for the readers of CSV and of JSON alike.
#pragma once

#include <bit>

#include "firstfault/table.h"
#include "fuzz.h"

namespace fuzz {

// Whether each character has as many bytes as its first one says.
inline bool has_whole_characters(std::string_view text) {
  int awaited = 0;
  for (const char byte : text) {
    const int ones = std::countl_one(static_cast<unsigned char>(byte));
    if ((ones == 1) != (awaited > 0) || ones > 4) return false;
    awaited = ones == 1 ? awaited - 1 : std::max(ones - 1, 0);
  }
  return awaited == 0;
}

inline std::string spelled(const firstfault::Table& table) {
  std::string all;
  const auto number = [&all](std::int64_t value) { all.append(std::to_string(value)).push_back(' '); };
  const auto add = [&](const firstfault::Tally& tally) {
    REQUIRE((tally.count == 0) == tally.lines.empty() && std::ranges::is_sorted(tally.lines));
    if (tally.count > 0) {
      for (const std::int64_t value : {tally.count, tally.row, tally.lines.back()}) number(value);
    }
    all.append(tally.text).append("|").append(tally.path).append("|");
  };
  REQUIRE(table.rows >= 0 && table.columns.size() <= firstfault::kMaxJsonFields);
  for (const std::int64_t value : {table.rows, table.items}) number(value);
  for (const auto* tally : {&table.damage, &table.empty_rows, &table.remarks}) add(*tally);
  for (const firstfault::Column& column : table.columns) {
    all.append(column.name);
    for (const std::int64_t value : {column.numbers, column.quoted_numbers}) number(value);
    for (const auto* tally : {&column.literal, &column.non_finite, &column.missing, &column.text}) add(*tally);
  }
  return all;
}

// The result does not depend on the pieces that the text comes in, and what it quotes can be decoded.
template <class MakeReader>
firstfault::Table read_table(MakeReader make_reader, std::string_view text, std::size_t piece) {
  const auto whole = make_reader();
  whole->feed(text);
  firstfault::Table table = whole->finish();
  const auto pieces = make_reader();
  for (std::string_view rest = text; !rest.empty();) pieces->feed(take_bytes(rest, piece));
  const std::string found = spelled(table);
  REQUIRE(found == spelled(pieces->finish()));
  REQUIRE(has_whole_characters(found) || !has_whole_characters(text));
  return table;
}

}  // namespace fuzz
