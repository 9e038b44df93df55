// Keeps a crash log for one process: a small mapped file that says which sample was in flight and, after a crash, why
// and where the process died. Another process reads it, so it also serves after SIGKILL.
//
//   // in the worker                               // in its parent, once the worker has died
//   crash::open_crash_log(path);                   crash::CrashLog log(path);
//   crash::arm();                                  std::cerr << crash::describe(log);
//   for (int i = 0; i < count; ++i) {
//     crash::RecordScope scope(i, files[i]);
//     load(files[i]);
//   }
#pragma once

#include <sys/types.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "firstfault/symbols.h"

namespace firstfault::crash {

struct Layout;
struct Slot;

// Gives this process a crash log, in place of any that it had. The child of a fork starts with none. With a `monitor`,
// a crashed process waits until that process calls CrashLog::release, dies or deletes the log. Throws
// std::system_error.
void open_crash_log(const std::string& path, pid_t monitor = 0);

// Handles SIGSEGV, SIGBUS, SIGFPE, SIGILL and SIGABRT: fills the crash log, then does what would have been done before.
// Call it again after a library has replaced the handlers. A stack overflow is caught in each thread that has called
// this or opened a RecordScope.
void arm();

// Kills this process when its parent process dies, even if it is stuck by then. Call it after `arm`.
void die_with_parent();

// Adds the stack of an interpreter to the evidence. It runs in the signal handler, and returns the bytes written.
using StackWriter = std::size_t (*)(std::span<char> room);
void set_script_stack_writer(StackWriter writer);

// Names the sample that this thread is working on. Scopes nest, and do nothing in a process with no crash log.
class RecordScope {
 public:
  static constexpr std::int64_t kNoIndex = INT64_MIN;

  explicit RecordScope(std::int64_t index = kNoIndex, std::string_view name = {}) noexcept;
  ~RecordScope();
  RecordScope(const RecordScope&) = delete;
  RecordScope& operator=(const RecordScope&) = delete;

  // Goes on to another sample, for less than a new scope costs.
  void move_to(std::int64_t index, std::string_view name = {}) noexcept;

 private:
  Layout* log_;
  Slot* slot_ = nullptr;
};

// `write_note` stores whatever else the reader should know. A note that is too long is left empty.
inline constexpr std::size_t kNotes = 6;
inline constexpr std::size_t kNoteBytes = 8184;
void write_note(std::size_t number, std::string_view bytes) noexcept;

// Names the sample that a thread was working on.
struct InFlight {
  std::optional<std::int64_t> index;
  std::string name;
  pid_t thread = 0;
};

// Holds what the signal handler captured.
struct Evidence {
  int signal = 0;
  pid_t thread = 0;
  std::uint64_t time_ns = 0;       // since the Unix epoch
  std::string reason;              // "integer division by zero"
  std::string reason_code;         // "integer-division", or empty for a reason that has no code
  std::string mapped_file;         // the file that is mapped at the faulting address, if any
  bool fatal = false;              // false if another handler comes next, which might recover
  std::vector<CodeAddress> stack;  // innermost first
  std::string script_stack;
};

// Reads the crash log of another process, living or dead.
class CrashLog {
 public:
  explicit CrashLog(const std::string& path);  // throws std::system_error
  ~CrashLog();
  CrashLog(const CrashLog&) = delete;
  CrashLog& operator=(const CrashLog&) = delete;

  [[nodiscard]] pid_t pid() const;
  [[nodiscard]] std::uint64_t progress() const;
  [[nodiscard]] std::string note(std::size_t number) const;

  // Returns the innermost scope of a thread, or by default the newest of any thread.
  [[nodiscard]] std::optional<InFlight> in_flight(pid_t thread = 0) const;

  // Returns the evidence, if the process has crashed.
  [[nodiscard]] std::optional<Evidence> crash() const;
  // Tell whether the crashed process is waiting for its monitor, and let it go.
  [[nodiscard]] bool is_held() const;
  void release();

  // Captures the stack of a living process, in the thread with a sample in flight or else its first. It goes on
  // unharmed.
  std::optional<Evidence> sample(std::chrono::milliseconds limit);

  // Asks a thread, running or held at its crash, for the copy that `copy_on_request` has prepared. It does not wait.
  void request_copy(pid_t thread);

 private:
  Layout* layout_;
};

// Writes the signal, its reason, the sample in flight and the native stack, as lines of text.
std::string describe(const CrashLog& crash_log);

}  // namespace firstfault::crash
