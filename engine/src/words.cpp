#include "words.h"

#include <array>
#include <charconv>
#include <cmath>

namespace firstfault::words {

std::string integer(std::int64_t value) {
  std::string out = std::to_string(value);
  const std::size_t sign = value < 0 ? 1 : 0;
  for (std::size_t end = out.size(); end > sign + 3; end -= 3) out.insert(end - 3, 1, ',');
  return out;
}

std::string number(double value, int digits) {
  if (std::isnan(value)) return "NaN";
  if (std::isinf(value)) return value < 0 ? "-inf" : "inf";
  const double size = std::abs(value);
  if (size == 0 || (size >= 1000 && size < 1e6 && digits <= 4)) return integer(std::llround(value));
  std::array<char, 40> buffer{};
  char* end = std::to_chars(buffer.data(), &buffer.back(), value, std::chars_format::general, digits).ptr;
  std::string out(buffer.data(), end);
  const std::size_t exponent = out.find('e');
  if (exponent == std::string::npos) return out;
  return out.substr(0, exponent + 1) + std::to_string(std::stoi(out.substr(exponent + 1)));
}

std::string apart_from(double value, double other) {
  int digits = 4;
  while (digits < 17 && value != other && number(value, digits) == number(other, digits)) ++digits;
  return number(value, digits);
}

std::string counted(std::int64_t count, std::string_view noun) { return text(count, " ", noun, count == 1 ? "" : "s"); }

std::string shape(std::span<const std::int64_t> sizes) {
  std::string out = "[";
  for (const std::int64_t size : sizes) out += text(out.size() > 1 ? ", " : "", std::to_string(size));
  return out + "]";
}

}  // namespace firstfault::words
