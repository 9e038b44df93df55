// Numbers and shapes as they are written in a cause or a fix.
#pragma once

#include <concepts>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace firstfault::words {

// "0.25", "65,504", "3.403e38", "-inf", "NaN". Never depends on the locale.
std::string number(double value, int digits = 4);
// With as many digits as it takes to differ from `other`: "1.0000001", not "1".
std::string apart_from(double value, double other);
std::string integer(std::int64_t value);
// "1 value", "3 values".
std::string counted(std::int64_t count, std::string_view noun);
std::string shape(std::span<const std::int64_t> sizes);

inline void append(std::string& out, std::string_view piece) { out += piece; }
inline void append(std::string& out, double piece) { out += number(piece); }
void append(std::string& out, std::integral auto piece) { out += integer(static_cast<std::int64_t>(piece)); }

template <class... Pieces>
std::string text(const Pieces&... pieces) {
  std::string out;
  (append(out, pieces), ...);
  return out;
}

}  // namespace firstfault::words
