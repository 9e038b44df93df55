// The input is a digit, which chooses JSON Lines and the size of a piece, and the text.
#include "tables.h"

using namespace firstfault;

std::vector<std::string> fuzz::seeds() {
  return {R"(0[{"x": [[1, -2.5e3], [NaN, null]], "7": {"é": "1,5"}}, true, "\"\\\u00e9\é"])",
          "3{\"s\": \"inf\", \"x\": [1]}\r\n{\"x\": [2, -Infinity, 1e999]}\n",
          std::string("4").append(kMaxJsonDepth, '[').append(kMaxJsonDepth, ']')};
}

bool fuzz::test(std::string_view input) {
  const auto options = take<std::uint8_t>(input);
  return read_table([&] { return json_reader(options % 2 == 1); }, input, 1 + options / 2 % 4).damage.count == 0;
}
