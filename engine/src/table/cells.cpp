#include "table/cells.h"

#include <algorithm>
#include <initializer_list>
#include <optional>

#include "firstfault/table.h"

namespace firstfault {
namespace {

using Words = std::initializer_list<std::string_view>;

constexpr std::size_t kListedLines = 10;
constexpr std::size_t kShownBytes = 120;

bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }

bool take(std::string_view& text, Words prefixes) {
  for (const std::string_view prefix : prefixes) {
    if (!text.starts_with(prefix)) continue;
    text.remove_prefix(prefix.size());
    return true;
  }
  return false;
}

bool take_last(std::string_view& text, Words suffixes) {
  for (const std::string_view suffix : suffixes) {
    if (!text.ends_with(suffix)) continue;
    text.remove_suffix(suffix.size());
    return true;
  }
  return false;
}

std::string_view take_digits(std::string_view& text) {
  std::size_t size = 0;
  while (size < text.size() && is_digit(text[size])) ++size;
  const std::string_view digits = text.substr(0, size);
  text.remove_prefix(size);
  return digits;
}

// Compares digits, not converted values: conversion depends on the locale and is most of the cost of reading a number.
bool overflows(std::string_view whole, std::string_view fraction, std::int64_t exponent) {
  constexpr std::int64_t kMostDigits = 309;
  constexpr std::string_view kRoundsToInfinity = "179769313486231580794";
  const std::int64_t point = static_cast<std::int64_t>(whole.size()) + exponent;
  if (point < kMostDigits) return false;
  const std::string digits = std::string(whole).append(fraction);
  const std::size_t zeros = digits.find_first_not_of('0');
  if (zeros == std::string::npos) return false;
  const std::int64_t length = point - static_cast<std::int64_t>(zeros);
  return length > kMostDigits || (length == kMostDigits && digits.substr(zeros) >= kRoundsToInfinity);
}

std::optional<Cell> plain_number(std::string_view text) {
  take(text, {"-", "+"});
  const std::string_view whole = take_digits(text);
  const std::string_view fraction = take(text, {".", ","}) ? take_digits(text) : std::string_view();
  if (whole.empty() && fraction.empty()) return std::nullopt;
  std::int64_t exponent = 0;
  if (take(text, {"e", "E"})) {
    const bool negative = text.starts_with('-');
    take(text, {"-", "+"});
    const std::string_view digits = take_digits(text);
    if (digits.empty()) return std::nullopt;
    for (const char digit : digits) exponent = std::min<std::int64_t>(exponent * 10 + (digit - '0'), 1'000'000);
    if (negative) exponent = -exponent;
  }
  if (!text.empty()) return std::nullopt;
  return overflows(whole, fraction, exponent) ? Cell::non_finite : Cell::number;
}

// "1,234.5", "1.234,5", "1 234", "1'234" and India's "12,34,567", but not the date "01.02.2024".
bool is_grouped_number(std::string_view text) {
  const std::string_view first = take_digits(text);
  if (first.empty() || first.size() > 3 || first[0] == '0' || text.empty()) return false;
  const std::string_view separator = text.substr(0, 1);
  if (separator.find_first_of(",. '") != 0) return false;
  std::size_t group = 0;
  while (take(text, {separator})) {
    group = take_digits(text).size();
    if (group != 3 && !(group == 2 && separator == ",")) return false;
  }
  if (take(text, {".", ","})) take_digits(text);
  return group == 3 && text.empty();
}

std::string_view trimmed(std::string_view text) {
  const std::size_t start = text.find_first_not_of(" \t\r\n");
  if (start == std::string_view::npos) return {};
  return text.substr(start, text.find_last_not_of(" \t\r\n") + 1 - start);
}

// Lower case, with the typographic and full-width forms of numbers as ASCII.
std::string folded(std::string_view text) {
  std::string plain;
  while (!text.empty()) {
    if (static_cast<unsigned char>(text[0]) < 0x80) {
      plain += text[0] >= 'A' && text[0] <= 'Z' ? static_cast<char>(text[0] - 'A' + 'a') : text[0];
      text.remove_prefix(1);
    } else if (take(text, {"\u00a0", "\u202f", "\u2009", "\u3000"})) {
      plain += ' ';
    } else if (take(text, {"\u2212", "\u2013", "\u2014"})) {
      plain += '-';
    } else if (take(text, {"\u2019"})) {
      plain += '\'';
    } else if (take(text, {"€", "£", "¥", "₹"})) {
      plain += '$';
    } else if (text.size() >= 3 && take(text, {"\xef\xbc"})) {
      plain += static_cast<char>(static_cast<unsigned char>(text[0]) - 0x60);
      text.remove_prefix(1);
    } else {
      plain += text[0];
      text.remove_prefix(1);
    }
  }
  return plain;
}

bool among(std::string_view word, Words words) { return std::ranges::find(words, word) != words.end(); }

bool is_non_finite(std::string_view word) {
  if (among(word, {"#div/0!", "#num!", "#value!", "#ref!", "#name?", "#null!", "#spill!", "#calc!", "#error!", "#zahl!",
                   "#wert!", "#bezug!", "#nombre!", "#valeur!", "#¡div/0!", "#¡valor!", "#¡num!", "err:502"})) {
    return true;
  }
  take(word, {"-", "+"});
  return among(word, {"nan", "inf", "infinity", "∞", "nan(ind)", "1.#inf", "1.#ind", "1.#qnan"});
}

std::string_view undecorated(std::string_view word) {
  if (word.starts_with('(') && word.ends_with(')')) word = word.substr(1, word.size() - 2);
  const bool has_sign = take(word, {"-", "+"});
  if (take(word, {"$"})) take(word, {"-"});
  take_last(word, {"%", "$"});
  if (!has_sign) take_last(word, {"-"});
  return trimmed(word);
}

}  // namespace

Cell classify_cell(std::string_view cell) {
  if (cell.size() > table::kLongestNumber) return Cell::text;
  if (const auto number = plain_number(cell)) return *number;
  constexpr std::size_t kLongestSpelling = 64;
  cell = trimmed(cell);
  if (cell.size() > kLongestSpelling) return plain_number(cell).value_or(Cell::text);
  const std::string plain = folded(cell);
  const std::string_view word = trimmed(plain);
  if (word.empty()) return Cell::empty;
  if (among(word, {"na", "n/a", "n.a.", "#n/a", "#na", "#nv", "<na>", "null", "none", "\\n", "?", "-", "--", "."})) {
    return Cell::missing;
  }
  if (is_non_finite(word)) return Cell::non_finite;
  const std::string_view bare = undecorated(word);
  return plain_number(bare).value_or(is_grouped_number(bare) ? Cell::number : Cell::text);
}

void Tally::add(std::int64_t line, std::int64_t at_row, std::string_view value) {
  if (count++ == 0) {
    row = at_row;
    text = table::shortened(value, kShownBytes);
  }
  if (lines.size() < kListedLines && (lines.empty() || lines.back() != line)) lines.push_back(line);
}

std::string_view table::shortened(std::string_view text, std::size_t size) {
  if (text.size() <= size) return text;
  while (size > 0 && (static_cast<unsigned char>(text[size]) & 0xC0U) == 0x80U) --size;
  return text.substr(0, size);
}

bool table::ListCell::may_open(char first) { return std::string_view("[({ta").find(first) != std::string_view::npos; }

void table::ListCell::feed(std::string_view text) {
  for (const char letter : text) {
    if (refused_) return;
    const bool opens = letter == '[' || letter == '(' || letter == '{';
    const bool closes = letter == ']' || letter == ')' || letter == '}';
    if (opens || closes || letter == ',' || letter == ';' || static_cast<unsigned char>(letter) <= ' ') {
      end_word(letter);
      depth_ += static_cast<int>(opens) - static_cast<int>(closes);
      opened_ = opened_ || opens;
      refused_ = refused_ || depth_ < 0;
    } else {
      append_bounded(word_, {&letter, 1});
    }
  }
}

void table::ListCell::end_word(char mark) {
  if (word_.empty()) return;
  const bool is_call = mark == '(' && (depth_ > 0 || word_ == "tensor" || word_ == "array");  // "np.float32("
  const bool is_syntax = depth_ > 0 && (word_ == "..." || word_.ends_with(':') || word_.find('=') != std::string::npos);
  if (!is_call && !is_syntax) {
    const Cell kind = depth_ > 0 ? classify_cell(word_) : Cell::text;
    Found& found = kind == Cell::non_finite ? non_finite : missing;
    if (kind == Cell::number) {
      ++numbers;
    } else if (kind == Cell::non_finite || among(word_, {"None", "null", "NULL", "NA"})) {
      if (found.count++ == 0) found.first = word_;
    } else {
      refused_ = true;
    }
  }
  word_.clear();
}

bool table::is_digits(std::string_view text) { return !text.empty() && std::ranges::all_of(text, is_digit); }

}  // namespace firstfault
