// Joins a fuzzer to libFuzzer.
#include <cstdint>
#include <fstream>

#include "fuzz.h"

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  if (const char* corpus = std::getenv("FIRSTFAULT_CORPUS")) {
    int number = 0;
    for (const std::string& seed : fuzz::seeds()) {
      std::ofstream(std::string(corpus) + "/seed-" + std::to_string(number++), std::ios::binary) << seed;
    }
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  fuzz::test({reinterpret_cast<const char*>(data), size});
  return 0;
}
