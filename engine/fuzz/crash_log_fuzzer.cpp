// The input is stray writes into a crash log: each is an offset, a length and its bytes.
#include <system_error>

#include "crash/layout.h"
#include "firstfault/crash.h"
#include "fuzz.h"

using namespace firstfault::crash;

namespace {

template <class T>
std::string stray_write(std::size_t offset, const T& value) {
  return fuzz::bytes_of(static_cast<std::uint32_t>(offset))
      .append(1, static_cast<char>(sizeof value))
      .append(fuzz::bytes_of(value));
}

void check(const CrashLog& crash_log) {
  for (std::size_t number = 0; number < kNotes; ++number) REQUIRE(crash_log.note(number).size() <= kNoteBytes);
  if (const auto sample = crash_log.in_flight())
    REQUIRE(sample->thread != 0 && sample->name.size() <= sizeof(Slot::name));
  const auto evidence = crash_log.crash();
  REQUIRE(evidence || !crash_log.is_held());
  if (!evidence) return;
  REQUIRE(!evidence->reason.empty() && evidence->stack.size() <= kDeepest);
  REQUIRE(evidence->script_stack.size() <= sizeof(Capture::script));
  for (const auto& address : evidence->stack) REQUIRE(address.module.size() <= sizeof(Capture::paths));
}

}  // namespace

std::vector<std::string> fuzz::seeds() {
  constexpr std::size_t kCrash = offsetof(Layout, crash);
  std::vector<std::string> all;
  for (const int signal : {SIGSEGV, SIGBUS, SIGFPE, SIGABRT}) {
    all.push_back(stray_write(0, kMagic)
                      .append(stray_write(offsetof(Layout, released), std::uint8_t{0}))
                      .append(stray_write(offsetof(Layout, slots), std::array{7, 3, 1, 0, 41, 0}))
                      .append(stray_write(offsetof(Layout, notes), std::uint64_t{5}))
                      .append(stray_write(kCrash, std::array{1, signal, signal == SIGABRT ? -6 : 1, 7, 0, 1}))
                      .append(stray_write(kCrash + offsetof(Capture, target), std::array{9, 0, 1, 0, 2, 4, 9, 0, 1}))
                      .append(stray_write(kCrash + offsetof(Capture, paths), "\0/lib/reader.so"))
                      .append(stray_write(kCrash + offsetof(Capture, message), "a.c:1: Assertion `x' failed.\n")));
  }
  return all;
}

bool fuzz::test(std::string_view input) {
  const MemoryFile file(sizeof(Layout));
  while (!input.empty()) {
    const std::size_t offset = take<std::uint32_t>(input) % sizeof(Layout);
    const std::size_t length = take<std::uint8_t>(input);
    file.write(offset, take_bytes(input, std::min(length, sizeof(Layout) - offset)));
  }
  try {
    check(CrashLog(file.path()));
  } catch (const std::system_error& error) {
    REQUIRE(error.code().value() == EINVAL);
    return false;
  }
  return true;
}
