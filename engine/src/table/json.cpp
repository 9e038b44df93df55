#include <algorithm>
#include <map>
#include <string>
#include <utility>

#include "firstfault/table.h"
#include "table/cells.h"

namespace firstfault {
namespace {

constexpr std::size_t kLongestKey = 100;
constexpr std::size_t kLongestName = 400;
constexpr std::int64_t kWidestRow = 64;

std::string subscript(std::int64_t index) { return std::string("[").append(std::to_string(index)).append("]"); }

// Values that lie at the same place of different records form a column. Field 0 is the root.
class Fields {
 public:
  static constexpr std::size_t kOthers = 1;

  explicit Fields(std::vector<Column>& columns) : columns_(columns), children_(2) {
    columns_.resize(2);
    columns_[kOthers].name = "(further fields)";
  }

  std::size_t child(std::size_t parent, const std::string& step) {
    const auto found = children_[parent].find(step);
    if (found != children_[parent].end()) return found->second;
    if (parent == kOthers || columns_.size() >= kMaxJsonFields) return kOthers;
    std::string name(table::shortened(columns_[parent].name + step, kLongestName));
    children_[parent][step] = columns_.size();
    children_.emplace_back();
    columns_.emplace_back().name = std::move(name);
    return columns_.size() - 1;
  }

 private:
  std::vector<Column>& columns_;
  std::vector<std::map<std::string, std::size_t>> children_;
};

class JsonReader final : public TableReader {
 public:
  explicit JsonReader(bool lines) : resumes_(lines) {}

  void feed(std::string_view text) override {
    while (!text.empty() && token_ != Token::stopped) {
      const std::size_t run = ordinary_run(text);
      if (run > 0) {
        if (token_ == Token::none) token_ = Token::word;
        table::append_bounded(text_, text.substr(0, run));
        previous_ = 0;
        text.remove_prefix(run);
      }
      if (text.empty()) break;
      add_mark(text[0]);
      text.remove_prefix(1);
    }
  }

  Table finish() override {
    const bool inside = token_ == Token::string || token_ == Token::escape || !open_.empty();
    if (inside) {
      fail("the file ends in the middle of a value, so it is cut short");
    } else if (token_ == Token::word) {
      end_word();
    }
    return std::move(table_);
  }

 private:
  enum class Token : std::uint8_t { none, word, string, escape, damaged_line, stopped };
  enum class Expect : std::uint8_t { value, key, colon, comma };

  struct Container {
    bool array;
    std::size_t field;
    std::int64_t index = 0;
    std::string key;
    std::size_t item_field = 0;
  };

  [[nodiscard]] std::size_t ordinary_run(std::string_view text) const {
    if (token_ == Token::escape) return 0;
    const auto ends_string = [](char letter) {
      return letter == '"' || letter == '\\' || letter == '\n' || letter == '\r';
    };
    const auto ends_word = [](char letter) {
      return static_cast<unsigned char>(letter) <= ' ' || letter == ',' || letter == ':' || letter == '"' ||
             letter == '[' || letter == ']' || letter == '{' || letter == '}';
    };
    const auto end =
        token_ == Token::string ? std::ranges::find_if(text, ends_string) : std::ranges::find_if(text, ends_word);
    return end - text.begin();
  }

  void add_mark(char mark) {
    const bool line_break = mark == '\r' || (mark == '\n' && previous_ != '\r');
    previous_ = mark;
    if (token_ == Token::word) end_word();
    if (line_break) {
      end_line();
    } else if (token_ == Token::string && mark == '"') {
      end_string();
    } else if (token_ == Token::string || token_ == Token::escape) {
      table::append_bounded(text_, {&mark, 1});
      token_ = token_ == Token::string ? Token::escape : Token::string;
    } else if (token_ == Token::none && mark != ' ' && mark != '\t' && mark != '\n') {
      add_punctuation(mark);
    }
  }

  void end_line() {
    if (token_ == Token::string || token_ == Token::escape) fail("the line ends inside a string");
    if (one_per_line_ && !open_.empty()) fail("the line ends in the middle of its record");
    if (token_ == Token::damaged_line) {
      token_ = Token::none;
      text_.clear();
    }
    ++line_;
  }

  void add_punctuation(char mark) {
    const bool in_array = !open_.empty() && open_.back().array;
    const bool may_close = !open_.empty() && (expect_ == Expect::comma || just_opened_);
    just_opened_ = false;
    if (mark == '"' && (expect_ == Expect::value || expect_ == Expect::key)) {
      token_ = Token::string;
    } else if ((mark == '[' || mark == '{') && expect_ == Expect::value) {
      open(mark == '[');
    } else if (mark == (in_array ? ']' : '}') && may_close) {
      if (in_array && open_.size() == 1) table_.items = open_.back().index;
      open_.pop_back();
      end_value();
    } else if (mark == ':' && expect_ == Expect::colon) {
      expect_ = Expect::value;
    } else if (mark == ',' && expect_ == Expect::comma) {
      expect_ = in_array ? Expect::value : Expect::key;
    } else {
      unexpected({&mark, 1});
    }
  }

  void open(bool array) {
    if (open_.size() == kMaxJsonDepth) {
      fail("values are nested more than " + std::to_string(kMaxJsonDepth) + " deep, which is the limit");
      return;
    }
    if (open_.empty()) record_line_ = line_;
    open_.push_back({.array = array, .field = field(), .key = {}});
    expect_ = array ? Expect::value : Expect::key;
    just_opened_ = true;
  }

  // The field of the value that comes next. The items of a list share one, unless the list is a row of a table.
  std::size_t field() {
    if (open_.empty()) return 0;
    Container& top = open_.back();
    if (!top.array) return fields_.child(top.field, table::is_digits(top.key) ? ".*" : "." + top.key);
    const bool row = open_.size() > 1 && open_[open_.size() - 2].array;
    if (row && top.index < kWidestRow) return fields_.child(top.field, subscript(top.index));
    if (top.item_field == 0) top.item_field = fields_.child(top.field, "[]");
    return top.item_field;
  }

  void end_string() {
    token_ = Token::none;
    if (expect_ == Expect::key) {
      open_.back().key = table::shortened(text_, kLongestKey);
      expect_ = Expect::colon;
      text_.clear();
      return;
    }
    const std::size_t at = field();
    Column& column = table_.columns[at];
    switch (at == Fields::kOthers ? Cell::text : classify_cell(text_)) {
      case Cell::number: ++column.quoted_numbers; break;
      case Cell::empty:
      case Cell::missing: count(column.missing); break;
      case Cell::non_finite: count(column.non_finite); break;
      case Cell::text: count(column.text); break;
    }
    end_value();
  }

  void end_word() {
    token_ = Token::none;
    just_opened_ = false;
    const bool truth = text_ == "true" || text_ == "false";
    const bool numeral = text_.find_first_not_of("0123456789.eE+-") == std::string::npos && text_.back() != '-';
    const bool literal = text_ == "NaN" || text_ == "Infinity" || text_ == "-Infinity";
    const Cell kind = numeral ? classify_cell(text_) : literal ? Cell::non_finite : Cell::text;
    if (expect_ != Expect::value || !(kind == Cell::number || kind == Cell::non_finite || truth || text_ == "null")) {
      unexpected(text_);
      return;
    }
    const std::size_t at = field();
    Column& column = table_.columns[at];
    if (kind == Cell::non_finite) {
      count(column.literal);
    } else if (at != Fields::kOthers && kind == Cell::number) {
      ++column.numbers;
    } else if (at != Fields::kOthers) {
      count(truth ? column.text : column.missing);
    }
    end_value();
  }

  void end_value() {
    text_.clear();
    expect_ = open_.empty() ? Expect::value : Expect::comma;
    if (!open_.empty()) {
      ++open_.back().index;
    } else if (table_.rows++ == 0 && record_line_ == line_) {
      one_per_line_ = true;
    }
  }

  void count(Tally& tally) {
    if (tally.count == 0) {
      for (const Container& step : open_) {
        tally.path += step.array ? subscript(step.index) : "." + step.key;
      }
      tally.path.resize(table::shortened(tally.path, kLongestName).size());
    }
    tally.add(line_, table_.rows, text_);
  }

  void unexpected(std::string_view found) {
    const bool hash_or_slash = found.starts_with('/') || found.starts_with('#');
    const char* wanted = hash_or_slash              ? "JSON allows no comments"
                         : expect_ == Expect::value ? "a value should be"
                         : expect_ == Expect::key   ? "a name in double quotes should be"
                         : expect_ == Expect::colon ? "a colon should be"
                                                    : "a comma or a closing bracket should be";
    fail(std::string("'").append(table::shortened(found, 40)).append("' stands where ").append(wanted));
  }

  void fail(const std::string& what) {
    table_.damage.add(line_, table_.rows++, what);
    token_ = resumes_ || one_per_line_ ? Token::damaged_line : Token::stopped;
    open_.clear();
    expect_ = Expect::value;
    just_opened_ = false;
  }

  Table table_;
  Fields fields_{table_.columns};
  std::vector<Container> open_;
  std::string text_;
  Token token_ = Token::none;
  Expect expect_ = Expect::value;
  std::int64_t line_ = 1;
  std::int64_t record_line_ = 0;
  char previous_ = 0;
  bool just_opened_ = false;
  bool resumes_;
  bool one_per_line_ = false;
};

}  // namespace

std::unique_ptr<TableReader> json_reader(bool lines) { return std::make_unique<JsonReader>(lines); }

}  // namespace firstfault
