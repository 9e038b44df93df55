#include <algorithm>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "firstfault/table.h"
#include "table/cells.h"

namespace firstfault {
namespace {

class CsvReader final : public TableReader {
 public:
  CsvReader(char delimiter, std::size_t width, std::int64_t first_line)
      : delimiter_(delimiter), width_(width), cells_(width + 1), kinds_(width), line_(first_line), row_line_(line_) {
    table_.columns.resize(width);
  }

  void feed(std::string_view text) override {
    while (!text.empty()) {
      const std::size_t run = ordinary_run(text);
      if (run > 0) {
        add_text(text.substr(0, run));
        text.remove_prefix(run);
      }
      if (text.empty()) break;
      add_mark(text[0]);
      text.remove_prefix(1);
    }
  }

  Table finish() override {
    if (quoted_) {
      damage("a quote opens in this row and never closes, so the file is cut short or the quote is stray");
    } else if (filled_ > 0 && filled_ + 1 < width_) {
      damage("the file ends in the middle of this row, after " + std::to_string(filled_ + 1) + " of " +
             std::to_string(width_) + " cells");
    } else {
      end_row();
    }
    if (totals_line_ != 0) --table_.rows;
    return std::move(table_);
  }

 private:
  [[nodiscard]] std::size_t ordinary_run(std::string_view text) const {
    const auto is_mark = [this](char letter) {
      return letter == delimiter_ || letter == '"' || letter == '\n' || letter == '\r';
    };
    return std::ranges::find_if(text, is_mark) - text.begin();
  }

  // Cells beyond the table's width share the spare one at the end.
  std::string& cell() { return cells_[std::min(filled_, width_)]; }

  void append(std::string_view text) {
    std::string& start = cell();
    if (start.empty() || start == " ") {
      const std::size_t first = text.find_first_not_of(' ');
      if (first != std::string_view::npos && table::ListCell::may_open(text[first])) list_.emplace();
    }
    if (list_) list_->feed(text);
    table::append_bounded(start, text);
  }

  void add_text(std::string_view text) {
    append(text);
    previous_ = text.back();
    just_closed_ = false;
  }

  void add_mark(char mark) {
    const bool line_break = mark == '\r' || (mark == '\n' && previous_ != '\r');
    const bool just_closed = std::exchange(just_closed_, false);
    previous_ = mark;
    if (line_break) ++line_;
    if (mark == '"') {
      add_quote(just_closed);
    } else if (quoted_) {
      append({&mark, 1});
    } else if (mark == delimiter_) {
      if (mark != ' ' || just_closed || !cell().empty()) end_cell();  // spaces may line the columns up
    } else if (line_break) {
      end_row();
    }
  }

  void add_quote(bool just_closed) {
    if (quoted_) {
      quoted_ = false;
      just_closed_ = true;
      return;
    }
    const bool opens = !just_closed && cell().find_first_not_of(' ') == std::string::npos;
    if (!opens) append("\"");
    quoted_ = opens || just_closed;
    row_has_quotes_ = true;
  }

  void end_cell() {
    const Cell kind = classify_cell(cell());
    if (kind != Cell::empty) used_ = filled_ + 1;
    if (filled_ < width_) kinds_[filled_] = kind;
    if (list_ && filled_ < width_ && kind == Cell::text && list_->is_list()) lists_.emplace_back(filled_, *list_);
    list_.reset();
    ++filled_;
    cell().clear();
  }

  void end_row() {
    end_cell();
    const bool comment = kinds_[0] == Cell::text && cells_[0].starts_with('#') && filled_ != width_;
    if (!comment) judge_row();
    filled_ = used_ = 0;
    lists_.clear();
    cells_[0].clear();
    row_has_quotes_ = false;
    row_line_ = line_;
  }

  void judge_row() {
    // A missing value in a table of one column is written as "", to tell it from a blank line.
    if (used_ == 0 && !(width_ == 1 && row_has_quotes_)) {
      if (filled_ > 1) table_.empty_rows.add(row_line_, table_.rows, "");
    } else if (used_ > width_) {
      damage("this row has " + std::to_string(used_) + " cells, and the table has " + std::to_string(width_));
      ++table_.rows;
    } else if (width_ > 1 && kinds_[0] == Cell::text && filled_ == 1) {
      table_.remarks.add(row_line_, table_.rows, cells_[0]);
    } else {
      count_row();
    }
  }

  void count_row() {
    for (const std::size_t i : untotalled_) table_.columns[i].missing.add(totals_line_, table_.rows - 1, "");
    untotalled_.clear();
    const bool totals = cells_[0] == "Total" || cells_[0] == "TOTAL" || cells_[0] == "Grand Total";
    totals_line_ = totals ? row_line_ : 0;
    for (std::size_t i = 0; i < width_; ++i) {
      Column& column = table_.columns[i];
      const Cell kind = i < filled_ ? kinds_[i] : Cell::empty;
      if (totals && kind == Cell::empty) untotalled_.push_back(i);
      if (totals && (i == 0 || kind == Cell::empty)) continue;
      switch (kind) {
        case Cell::number: ++column.numbers; break;
        case Cell::empty: column.missing.add(row_line_, table_.rows, ""); break;
        case Cell::missing: column.missing.add(row_line_, table_.rows, cells_[i]); break;
        case Cell::non_finite: column.non_finite.add(row_line_, table_.rows, cells_[i]); break;
        case Cell::text: column.text.add(row_line_, table_.rows, cells_[i]); break;
      }
    }
    for (const auto& [i, list] : lists_) {
      Column& column = table_.columns[i];
      column.listed_numbers += list.numbers;
      add_all(column.listed_non_finite, list.non_finite);
      add_all(column.listed_missing, list.missing);
    }
    ++table_.rows;
  }

  void add_all(Tally& tally, const table::ListCell::Found& found) const {
    if (found.count == 0) return;
    tally.add(row_line_, table_.rows, found.first);
    tally.count += found.count - 1;
  }

  void damage(const std::string& what) { table_.damage.add(row_line_, table_.rows, what); }

  char delimiter_;
  std::size_t width_;
  std::vector<std::string> cells_;
  std::vector<Cell> kinds_;
  std::optional<table::ListCell> list_;                         // the cell that is being read, if it may be a list
  std::vector<std::pair<std::size_t, table::ListCell>> lists_;  // of this row, by column
  std::size_t filled_ = 0;                                      // cells of this row that have ended
  std::size_t used_ = 0;                                        // up to the last that is not empty
  std::int64_t line_;
  std::int64_t row_line_;
  // The last row may be one of totals, with gaps. If another follows, "Total" was a category and the gaps count.
  std::int64_t totals_line_ = 0;
  std::vector<std::size_t> untotalled_;
  char previous_ = 0;
  bool quoted_ = false;
  bool just_closed_ = false;
  bool row_has_quotes_ = false;
  Table table_;
};

}  // namespace

std::unique_ptr<TableReader> csv_reader(char delimiter, std::size_t width, std::int64_t first_line) {
  return std::make_unique<CsvReader>(delimiter, std::max<std::size_t>(width, 1), first_line);
}

}  // namespace firstfault
