// Readers of CSV and JSON that keep no values: they count, column by column, what would not load as a finite number.
// Both take UTF-8 in pieces of any size.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace firstfault {

enum class Cell : std::uint8_t {
  number,  // finite, in any country's spelling: "1.234,5", "(12)", "$1,200", "4 %"
  empty,
  missing,     // "NA", "null", "?"
  non_finite,  // "nan", "-inf", "1e999", "#DIV/0!"
  text,
};

Cell classify_cell(std::string_view cell);

// How often something occurs, and where it first does.
struct Tally {
  std::int64_t count = 0;
  std::vector<std::int64_t> lines;  // the first few, from 1
  std::int64_t row = 0;             // from 0
  std::string text;
  std::string path;  // in JSON: "[3].features[7]"

  void add(std::int64_t line, std::int64_t at_row, std::string_view value);
};

struct Column {
  std::string name;  // in JSON: "[].features[]"
  std::int64_t numbers = 0;
  std::int64_t quoted_numbers = 0;  // JSON strings, which may as well be identifiers
  Tally literal;                    // JSON's bare NaN and Infinity, which are floats whatever their neighbours are
  Tally non_finite;
  Tally missing;
  Tally text;
  // Inside the CSV cells that are lists of numbers, such as "[0.5, nan]". The cells themselves count as text.
  std::int64_t listed_numbers = 0;
  Tally listed_non_finite;
  Tally listed_missing;
};

struct Table {
  std::int64_t rows = 0;
  std::int64_t items = -1;  // the length of the last JSON document that is a list
  std::vector<Column> columns;
  Tally damage;      // its text says what is wrong
  Tally empty_rows;  // nothing but separators
  Tally remarks;     // a line of text among the rows
};

class TableReader {
 public:
  virtual ~TableReader() = default;
  virtual void feed(std::string_view text) = 0;
  virtual Table finish() = 0;
};

// The text starts at the first row of data, which is on `first_line` of its file.
std::unique_ptr<TableReader> csv_reader(char delimiter, std::size_t width, std::int64_t first_line);

constexpr std::size_t kMaxJsonDepth = 200;
constexpr std::size_t kMaxJsonFields = 50'000;  // further fields share one column, which counts only literals

// One document or many. With `lines`, or when the first value fills one line, reading resumes after a damaged line.
std::unique_ptr<TableReader> json_reader(bool lines);

}  // namespace firstfault
