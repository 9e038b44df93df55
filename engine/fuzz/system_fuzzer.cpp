// The input is text from the system: a line of /proc/PID/maps, /proc/PID/stat, and the output of addr2line.
#include "crash/lines.h"
#include "crash/maps.h"
#include "fuzz.h"
#include "supervise/stat.h"

using namespace firstfault;

std::vector<std::string> fuzz::seeds() {
  return {"7f00-7fff r-xp 00002000 08:01 131 /lib/a b.so (deleted)", "12 (a) b) S 7 12 12 0 -1",
          "0x1139\n_Z5parsePc\n/src/a.cpp:12 (discriminator 2)\nmain\n??:?\nf\nb.c:-7\n"};
}

bool fuzz::test(std::string_view input) {
  const crash::Mapping mapping = crash::parse_mapping(input);
  REQUIRE(input.ends_with(mapping.path));

  // A process chooses its own name, which must not pass for its parent.
  const std::string text(input);
  REQUIRE(supervise::Stat(std::string("12 (").append(text).append(") S 7 12"))[supervise::Stat::kParent] == 7);

  bool placed = false;
  for (const auto& [address, calls] : crash::parse_source_lines(text)) {
    for (const crash::SourceLine& call : calls) {
      REQUIRE(call.line >= 0 && (call.line > 0 || call.file.empty()));
      placed |= call.line > 0;
    }
  }
  return placed || mapping.start < mapping.end || supervise::Stat(text)[supervise::Stat::kParent] != 0;
}
