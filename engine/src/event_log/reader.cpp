// Reads and validates an event log.
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <numeric>
#include <system_error>

#include "descriptor.h"
#include "event_log/layout.h"
#include "firstfault/event_log.h"

namespace firstfault {
namespace {

using event_log::EventHeader;
using event_log::Header;
using event_log::SectionState;

// Reads with pread: a mapping would turn a file that shrinks into a SIGBUS.
class Reader {
 public:
  explicit Reader(const std::string& path) : file_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
    struct stat status{};
    if (file_.get() < 0 || fstat(file_.get(), &status) != 0) unreadable();
    if (!S_ISREG(status.st_mode) || value<decltype(Header::magic)>(0) != event_log::kMagic) {
      throw EventLogError(Damage::kNotAnEventLog, "it is not a firstfault event log");
    }
    header_ = value<Header>(0);
    if (header_.version != event_log::kVersion) {
      throw EventLogError(Damage::kUnknownVersion, "it has format version " + std::to_string(header_.version) +
                                                       ", and this firstfault reads " +
                                                       std::to_string(event_log::kVersion));
    }
    if (header_.checksum != event_log::checksum(header_)) {
      throw EventLogError(Damage::kHeaderChecksum, "its header fails its checksum");
    }
    if (static_cast<std::uint64_t>(status.st_size) < header_.file_size) truncated();
  }

  [[nodiscard]] std::uint64_t pid() const { return header_.pid; }

  [[nodiscard]] std::uint64_t counter(std::size_t offset) const { return live(event_log::kCountersOffset + offset); }

  [[nodiscard]] SectionState state(std::size_t section) const {
    const std::size_t offset = event_log::kSectionStatesOffset + section * sizeof(SectionState);
    const SectionState state{live(offset), live(offset + offsetof(SectionState, dropped))};
    const auto [start, size] = header_.sections.at(section);
    if (start > header_.file_size || size > header_.file_size - start || size > EventLogWriter::kMostSkipBytes ||
        state.used > size) {
      throw EventLogError(Damage::kBadLayout, "its events lie outside the room set aside for them");
    }
    return state;
  }

  void read_events(std::size_t section, std::uint64_t used, std::vector<LogEvent>& events) const {
    std::string bytes(used, '\0');
    read(header_.sections.at(section).offset, bytes.data(), bytes.size());
    for (std::string_view rest = bytes; !rest.empty();) {
      EventHeader event{};
      if (rest.size() >= sizeof event) std::memcpy(&event, rest.data(), sizeof event);
      if (event_log::event_bytes(event.length) > rest.size()) {
        throw EventLogError(Damage::kEventLength, "an event runs past the end of what was written");
      }
      const std::string_view payload = rest.substr(sizeof event, event.length);
      if (event.checksum != event_log::checksum(event, payload)) {
        throw EventLogError(Damage::kEventChecksum, "an event fails its checksum");
      }
      events.push_back({static_cast<LogSection>(section), event.time_ns, std::string(payload)});
      rest.remove_prefix(event_log::event_bytes(event.length));
    }
  }

  [[nodiscard]] double step_seconds() const {
    const auto bins = value<std::array<std::uint32_t, event_log::kPaceBins>>(event_log::kPaceOffset);
    const std::uint64_t total = std::accumulate(bins.begin(), bins.end(), std::uint64_t{0});
    std::uint64_t below = 0;
    for (std::size_t bin = 0; total > 0 && bin < bins.size(); ++bin) {
      below += bins[bin];
      if (2 * below >= total) return event_log::pace_seconds(bin);
    }
    return 0;
  }

  [[nodiscard]] std::string history(std::size_t offset, std::size_t size) const {
    const event_log::Section section = header_.sections[event_log::kHistory];
    if (section.size != event_log::kHistoryBytes) return {};
    std::string bytes(size, '\0');
    read(section.offset + offset, bytes.data(), size);
    return bytes;
  }

 private:
  [[noreturn]] static void unreadable() {
    throw EventLogError(Damage::kUnreadable, std::generic_category().message(errno));
  }
  [[noreturn]] static void truncated() { throw EventLogError(Damage::kTruncated, "it is cut short"); }

  void read(std::uint64_t offset, char* into, std::size_t size) const {
    for (std::size_t done = 0; done < size;) {
      const ssize_t got = pread(file_.get(), into + done, size - done, static_cast<off_t>(offset + done));
      if (got == 0) truncated();
      if (got < 0 && errno != EINTR) unreadable();
      if (got > 0) done += static_cast<std::size_t>(got);
    }
  }

  template <class T>
  [[nodiscard]] T value(std::uint64_t offset) const {
    T result{};
    read(offset, reinterpret_cast<char*>(&result), sizeof result);
    return result;
  }

  // The kernel may copy a word byte by byte while the writer changes it. Two reads that agree were not torn.
  [[nodiscard]] std::uint64_t live(std::uint64_t offset) const {
    constexpr int kTries = 100;
    auto last = value<std::uint64_t>(offset);
    for (int attempt = 0; attempt < kTries; ++attempt) {
      const auto again = value<std::uint64_t>(offset);
      if (again == std::exchange(last, again)) break;
    }
    std::atomic_thread_fence(std::memory_order_acquire);
    return last;
  }

  Descriptor file_;
  Header header_{};
};

}  // namespace

EventLogContents read_event_log(const std::string& path) {
  const Reader reader(path);
  EventLogContents contents;
  contents.pid = reader.pid();
  contents.steps = reader.counter(offsetof(Counters, steps));
  contents.calls = reader.counter(offsetof(Counters, calls));
  contents.ignored = reader.counter(offsetof(Counters, ignored));
  contents.step_seconds = reader.step_seconds();
  for (std::size_t section = 0; section < kEventSections; ++section) {
    const SectionState state = reader.state(section);
    contents.dropped[section] = state.dropped;
    reader.read_events(section, state.used, contents.events);
  }
  return contents;
}

std::uint64_t section_bytes(const std::string& path, LogSection section) {
  return Reader(path).state(static_cast<std::size_t>(section)).used;
}

std::string history_bytes(const std::string& path, std::size_t offset, std::size_t size) {
  return Reader(path).history(offset, size);
}

std::array<std::uint64_t, 3> event_log_progress(const std::string& path) {
  const Reader reader(path);
  return {reader.pid(), reader.counter(offsetof(Counters, steps)), reader.counter(offsetof(Counters, calls))};
}

}  // namespace firstfault
