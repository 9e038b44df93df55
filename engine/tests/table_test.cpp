#include "firstfault/table.h"

#include <initializer_list>
#include <string>

#include "check.h"

using namespace firstfault;

namespace {

std::string misread(std::initializer_list<std::string_view> cells, Cell wanted) {
  std::string wrong;
  for (const std::string_view cell : cells) {
    if (classify_cell(cell) != wanted) wrong.append(cell).append(" | ");
  }
  return wrong;
}

Table read(std::unique_ptr<TableReader> reader, std::string_view text, std::size_t piece) {
  for (std::size_t start = 0; start < text.size(); start += piece) reader->feed(text.substr(start, piece));
  return reader->finish();
}

// "line:text" of the first of each kind of finding, column by column.
std::string findings(const Table& table) {
  std::string all;
  const auto add = [&all](const Tally& tally) {
    if (tally.count > 0) all += std::to_string(tally.lines[0]) + ":" + tally.path + tally.text + ";";
  };
  for (const Column& column : table.columns) {
    for (const Tally* tally : {&column.literal, &column.non_finite, &column.missing}) add(*tally);
  }
  add(table.damage);
  return all;
}

}  // namespace

TEST(cells_in_many_spellings) {
  CHECK_EQ(misread({"0", "-1.5e-3", ".5", "1,5", "1.234,5", "1 234", "12,34,567", "(12)", "$1,200", "4 %", "\u22123",
                    "1.7976931348623157e308", "0e999", "0.001e310"},
                   Cell::number),
           "");
  CHECK_EQ(misread({"nan", " NaN ", "-inf", "Infinity", "#DIV/0!", "-1.#IND", "1.797693134862316e308", "1e99999999999"},
                   Cell::non_finite),
           "");
  CHECK_EQ(misread({"NA", "n/a", "null", "?", "\\N"}, Cell::missing), "");
  CHECK_EQ(misread({"", "  ", "\u00a0"}, Cell::empty), "");
  CHECK_EQ(misread({"01.02.2024", "2024-03-01", "info", "banana", "1e", "e5", "$", "()"}, Cell::text), "");
}

TEST(csv_may_be_split_anywhere) {
  const std::string_view text = "\"a,\"\"b\"\"\r\nc\",1\r\n\r\nd,\"inf\"\r\ne,NA";
  for (std::size_t piece = 1; piece <= text.size(); ++piece) {
    const Table table = read(csv_reader(',', 2, 2), text, piece);
    CHECK_EQ(table.rows, 3);
    CHECK_EQ(findings(table), "5:inf;6:NA;");
  }
}

TEST(json_may_be_split_anywhere) {
  const std::string_view text = "{\"s\": \"\\\" NaN \\\\\", \"x\": [1]}\r\n{\"x\": [tru]}\r\n{\"x\": [2, -Infinity]}";
  for (std::size_t piece = 1; piece <= text.size(); ++piece) {
    const Table table = read(json_reader(true), text, piece);
    CHECK_EQ(table.rows, 3);
    CHECK_EQ(findings(table), "3:.x[1]-Infinity;2:'tru' stands where a value should be;");
  }
}

TEST(json_fields_are_bounded_and_nan_is_still_found) {
  std::string text = "{";
  for (std::size_t key = 0; key < kMaxJsonFields + 10; ++key) text += "\"k" + std::to_string(key) + "\": 1,";
  const Table table = read(json_reader(false), text + "\"last\": NaN}", text.size());
  CHECK_EQ(table.columns.size(), kMaxJsonFields);
  CHECK_EQ(findings(table), "1:.lastNaN;");
}
