// Runs a fuzzer as an ordinary test, with any compiler: the same mutations of its seeds each time.
#include <array>
#include <cstdint>
#include <random>

#include "fuzz.h"

namespace {

constexpr int kInputs = 2000;

void mutate(std::string& input, std::mt19937_64& random) {
  constexpr std::array<std::uint64_t, 8> kEdges{0, 1, 0x7F, 0xFFFF, 1U << 31U, UINT32_MAX, INT64_MAX, UINT64_MAX};
  const auto below = [&random](std::size_t end) { return static_cast<std::size_t>(random() % end); };
  const std::size_t at = below(input.size() + 1);
  const std::size_t length = 1 + below(16);
  const std::string piece = input.substr(below(input.size() + 1), length);
  const std::size_t width = std::size_t{1} << below(4);
  switch (below(8)) {
    case 0: input.erase(at, below(4) == 0 ? std::string::npos : length); break;
    case 1:
      for (std::size_t times = below(4) == 0 ? 300 : 1; times > 0; --times) input.insert(at, piece);
      break;
    case 2: input.replace(at, piece.size(), piece); break;
    case 3:
    case 4: input.replace(at / width * width, width, fuzz::bytes_of(kEdges[below(kEdges.size())]), 0, width); break;
    default: input.replace(at, 1, 1, static_cast<char>(random()));
  }
}

}  // namespace

int main() {
  const std::vector<std::string> seeds = fuzz::seeds();
  for (const std::string& seed : seeds) REQUIRE(fuzz::test(seed));
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed): a failure must come again
  int accepted = 0;
  for (int number = 0; number < kInputs; ++number) {
    std::string input = seeds[number % seeds.size()];
    for (int count = 0; count <= number % 5; ++count) mutate(input, random);
    const std::vector<char> exact(input.begin(), input.end());  // so that a sanitizer sees a read past its end
    accepted += fuzz::test({exact.data(), exact.size()}) ? 1 : 0;
  }
  std::printf("%d of %d inputs were accepted\n", accepted, kInputs);
  REQUIRE(accepted > 0 && accepted < kInputs);
}
