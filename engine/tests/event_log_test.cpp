#include "firstfault/event_log.h"

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <optional>
#include <system_error>
#include <thread>

#include "../src/event_log/layout.h"
#include "check.h"
#include "scratch.h"

using namespace firstfault;
namespace fs = std::filesystem;

namespace {

template <class Body>
pid_t in_child(Body body) {
  const pid_t pid = fork();
  if (pid == 0) _exit(body());
  return pid;
}

int status_of(pid_t pid) {
  int status = 0;
  waitpid(pid, &status, 0);
  return status;
}

template <class T>
void overwrite(const std::string& path, std::size_t offset, const T& value) {
  std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
  file.seekp(static_cast<std::streamoff>(offset)).write(reinterpret_cast<const char*>(&value), sizeof value);
}

template <class Harm>
std::optional<Damage> damage_after(Harm harm) {
  const Scratch scratch;
  EventLogWriter(scratch.path).append(LogSection::kFault, "the fault");
  harm(scratch.path);
  try {
    read_event_log(scratch.path);
  } catch (const EventLogError& error) {
    return error.damage();
  }
  return std::nullopt;
}

template <class T>
std::optional<Damage> damage_after_writing(std::size_t offset, T value) {
  return damage_after([&](const std::string& path) { overwrite(path, offset, value); });
}

std::string numbered(std::size_t number) { return std::string(1 + number * 37 % 900, static_cast<char>(number)); }

}  // namespace

TEST(the_checksum_is_that_of_zlib) { CHECK_EQ(event_log::crc32("123456789"), 0xCBF43926U); }

TEST(counters_and_events_are_read_back_while_the_writer_lives) {
  const Scratch scratch;
  EventLogWriter writer(scratch.path);
  CHECK_EQ(section_bytes(scratch.path, LogSection::kFault), 0U);
  writer.counters().steps += 18;
  writer.counters().calls += 19;
  const std::string binary("a\0b", 3);
  CHECK(writer.append(LogSection::kWarning, binary));
  CHECK(writer.append(LogSection::kFault, ""));

  const EventLogContents contents = read_event_log(scratch.path);
  CHECK_EQ(contents.pid, static_cast<std::uint64_t>(getpid()));
  CHECK_EQ(contents.steps, 18U);
  CHECK_EQ(contents.calls, 19U);
  CHECK_EQ(contents.events.size(), 2U);
  CHECK(contents.events.at(0).section == LogSection::kFault);
  CHECK_EQ(contents.events.at(1).payload, binary);
  CHECK(contents.events.at(1).time_ns <= contents.events.at(0).time_ns);
  CHECK(section_bytes(scratch.path, LogSection::kFault) > 0);
}

TEST(warnings_and_skips_cannot_crowd_out_a_fault) {
  const Scratch scratch;
  EventLogWriter writer(scratch.path, 4096);
  const auto size = fs::file_size(scratch.path);
  constexpr std::size_t kTries = 2000;
  for (std::size_t number = 0; number < kTries; ++number) {
    writer.append(LogSection::kWarning, numbered(number));
    writer.append(LogSection::kSkip, numbered(number));
  }
  CHECK(writer.append(LogSection::kFault, std::string(100'000, 'f')));

  const EventLogContents contents = read_event_log(scratch.path);
  const std::uint64_t dropped = contents.dropped[static_cast<std::size_t>(LogSection::kWarning)] +
                                contents.dropped[static_cast<std::size_t>(LogSection::kSkip)];
  CHECK(dropped > kTries);
  CHECK_EQ(contents.events.size() + dropped, 2 * kTries + 1);
  CHECK_EQ(contents.events.at(0).payload.size(), 100'000U);
  CHECK_EQ(fs::file_size(scratch.path), size);
}

TEST(threads_lose_no_event) {
  const Scratch scratch;
  EventLogWriter writer(scratch.path, 1U << 20U);
  std::vector<std::thread> threads;
  for (const char name : std::string("abcd")) {
    threads.emplace_back([&writer, name] {
      for (int count = 0; count < 2000; ++count) writer.append(LogSection::kSkip, std::string(50, name));
    });
  }
  for (std::thread& thread : threads) thread.join();
  CHECK_EQ(read_event_log(scratch.path).events.size(), 8000U);
}

TEST(a_log_is_whole_while_it_is_written_and_after_sigkill) {
  for (std::size_t round = 1; round <= 8; ++round) {
    const Scratch scratch;
    const pid_t child = in_child([&] {
      EventLogWriter writer(scratch.path, 8U << 20U);
      for (std::size_t number = 0; writer.append(LogSection::kSkip, numbered(number)); ++number)
        ++writer.counters().steps;
      return pause();
    });
    while (!fs::exists(scratch.path) || read_event_log(scratch.path).events.size() < round * 10) usleep(100);
    kill(child, SIGKILL);
    CHECK(WIFSIGNALED(status_of(child)));

    const EventLogContents contents = read_event_log(scratch.path);
    CHECK(contents.events.size() - contents.steps <= 1);
    for (std::size_t number = 0; number < contents.events.size(); ++number) {
      CHECK(contents.events[number].payload == numbered(number));
    }
  }
}

TEST(half_an_event_is_not_seen) {
  const std::size_t next = event_log::kHeaderBytes + event_log::event_bytes(std::string("the fault").size());
  CHECK(!damage_after_writing(next, event_log::EventHeader{1, 500, 1}));
}

TEST(a_detached_child_cannot_touch_its_parents_log) {
  const Scratch scratch;
  EventLogWriter writer(scratch.path);
  Counters& held = writer.counters();
  held.steps = 5;
  const pid_t child = in_child([&] {
    writer.detach();
    held.steps += 100;
    return writer.append(LogSection::kFault, "from the child") ? 1 : 0;
  });
  CHECK_EQ(status_of(child), 0);
  CHECK_EQ(read_event_log(scratch.path).steps, 5U);
  CHECK(read_event_log(scratch.path).events.empty());
}

TEST(without_room_there_is_an_error_at_once_and_no_file) {
  const Scratch scratch;
  const pid_t child = in_child([&] {
    const rlimit small{100'000, 100'000};
    setrlimit(RLIMIT_FSIZE, &small);
    std::signal(SIGXFSZ, SIG_IGN);
    try {
      const EventLogWriter writer(scratch.path);
    } catch (const std::system_error& error) {
      return error.code().value() == EFBIG ? 0 : 2;
    }
    return 1;
  });
  CHECK_EQ(status_of(child), 0);
  CHECK(fs::is_empty(scratch.folder));
}

TEST(an_existing_log_is_not_overwritten) {
  const Scratch scratch;
  EventLogWriter(scratch.path).append(LogSection::kFault, "first");
  int code = 0;
  try {
    const EventLogWriter second(scratch.path);
  } catch (const std::system_error& error) {
    code = error.code().value();
  }
  CHECK_EQ(code, EEXIST);
  CHECK_EQ(read_event_log(scratch.path).events.size(), 1U);
}

TEST(each_kind_of_damage_has_its_name) {
  using event_log::Header;
  CHECK(damage_after([](const std::string& path) { fs::remove(path); }) == Damage::kUnreadable);
  for (const std::uintmax_t size : {0, 5, 100, 5000, 400'000}) {
    CHECK(damage_after([&](const std::string& path) { fs::resize_file(path, size); }) == Damage::kTruncated);
  }
  CHECK(damage_after_writing(0, 'x') == Damage::kNotAnEventLog);
  CHECK(damage_after_writing(offsetof(Header, version), 2) == Damage::kUnknownVersion);
  CHECK(damage_after_writing(offsetof(Header, sections), 1) == Damage::kHeaderChecksum);
  CHECK(damage_after_writing(event_log::kSectionStatesOffset, ~std::uint64_t{0}) == Damage::kBadLayout);
  CHECK(damage_after_writing(event_log::kSectionStatesOffset, std::uint64_t{3}) == Damage::kEventLength);
  CHECK(damage_after_writing(event_log::kHeaderBytes + offsetof(event_log::EventHeader, length), ~0U) ==
        Damage::kEventLength);
  CHECK(damage_after_writing(event_log::kHeaderBytes + sizeof(event_log::EventHeader), 'x') == Damage::kEventChecksum);
}
