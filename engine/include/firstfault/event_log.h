// Writes and reads the event log of one process: a bounded, memory-mapped file of counters and events that outlives any
// death of its writer. docs/formats.md gives the layout.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace firstfault {

// Names a section of events. Each section has room of its own, so that no number of warnings or skips can crowd out a
// fault.
enum class LogSection : std::uint8_t { kFault, kFact, kWarning, kSkip };
inline constexpr std::size_t kEventSections = 4;

// Counts a process's progress, in the mapped file.
struct Counters {
  std::atomic<std::uint64_t> steps;    // parameter updates completed
  std::atomic<std::uint64_t> calls;    // outermost model calls
  std::atomic<std::uint64_t> ignored;  // faults that the user's rules accepted
};

// Creates an event log and appends to it.
class EventLogWriter {
 public:
  static constexpr std::size_t kMostSkipBytes = std::size_t{64} << 20U;

  // Creates the file, and claims the disk space now, except the history's, because a store to a mapped page that has
  // none is a SIGBUS. Readers see the file only once it is whole. Throws std::system_error, also if `path` exists.
  explicit EventLogWriter(const std::string& path, std::size_t skip_bytes = 0, bool with_history = false);
  ~EventLogWriter();
  EventLogWriter(const EventLogWriter&) = delete;
  EventLogWriter& operator=(const EventLogWriter&) = delete;

  // Returns the counters, which are valid while the writer lives.
  Counters& counters() { return *counters_; }
  // Return the room for the history, which may be empty, and the histogram of step times. SeriesWriter fills them.
  std::span<std::byte> history() { return history_; }
  std::span<std::uint32_t> pace();

  // Appends an event, or counts it as dropped and returns false if its section is full. Thread-safe.
  bool append(LogSection section, std::string_view payload);

  // Swaps the file for private memory in the child of a fork, so that whoever still holds counters() cannot write to
  // the parent's log.
  void detach() noexcept;

  // Puts all that the log holds into a new file, and goes on writing there. It is for a log that has been deleted.
  void store_again(const std::string& path);

 private:
  std::byte* base_ = nullptr;
  std::size_t size_ = 0;
  Counters* counters_ = nullptr;
  std::span<std::byte> history_;
  bool detached_ = false;
  std::mutex mutex_;
};

enum class Damage : std::uint8_t {
  kUnreadable,
  kNotAnEventLog,
  kUnknownVersion,
  kTruncated,
  kHeaderChecksum,
  kBadLayout,
  kEventLength,
  kEventChecksum,
};

// Says why an event log cannot be read.
class EventLogError : public std::runtime_error {
 public:
  EventLogError(Damage damage, const std::string& message) : std::runtime_error(message), damage_(damage) {}
  [[nodiscard]] Damage damage() const { return damage_; }

 private:
  Damage damage_;
};

// Holds one event as it was read.
struct LogEvent {
  LogSection section;
  std::uint64_t time_ns;  // since the Unix epoch
  std::string payload;
};

// Holds all that an event log contains, except the history.
struct EventLogContents {
  std::uint64_t pid = 0;
  std::uint64_t steps = 0;
  std::uint64_t calls = 0;
  std::uint64_t ignored = 0;
  double step_seconds = 0;  // the median, within 5%; 0 for unknown
  std::array<std::uint64_t, kEventSections> dropped{};
  std::vector<LogEvent> events;  // section by section, oldest first
};

// Reads a whole log. All these may be called while the log is being written, and throw EventLogError.
EventLogContents read_event_log(const std::string& path);
// Returns a value that grows with every event in a section. It reads the header alone, so it is cheap enough to poll.
std::uint64_t section_bytes(const std::string& path, LogSection section);
// Reads a part of the history's section. It is empty if the log has no room for one.
std::string history_bytes(const std::string& path, std::size_t offset, std::size_t size);
// Returns the process id, and its steps and model calls so far. It is as cheap as section_bytes.
std::array<std::uint64_t, 3> event_log_progress(const std::string& path);

}  // namespace firstfault
