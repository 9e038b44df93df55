// The input is an x86-64 instruction that has trapped.
#include <array>

#include "fuzz.h"
#include "trap/instruction.h"

std::vector<std::string> fuzz::seeds() {
  return {"\xF2\x44\x0F\x5E\xC1", "\xC5\xFA\x51\xC1", "\xC4\xE2\xFD\xB8\xC1", "\x62\x61\x7C\x48\x58\xC1"};
}

bool fuzz::test(std::string_view input) {
  // The processor runs nothing longer than 15 bytes, so an instruction's prefixes end.
  input = input.substr(0, 15);
  const auto code = take<std::array<std::uint8_t, 20>>(input);
  const auto arithmetic = firstfault::trap::decode(code.data());
  REQUIRE(!arithmetic || (arithmetic->destination < 32 && !arithmetic->operation.empty()));
  return arithmetic.has_value();
}
