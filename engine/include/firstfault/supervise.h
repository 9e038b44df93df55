// Runs a program as a child that cannot tell, by signals or descriptors, that something stands in between.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace firstfault {

// Says how the program ended.
struct Exit {
  int status = 0;  // when `signal` is 0
  int signal = 0;
};

// Starts the program and passes signals on to it. The program shares our process group, so the terminal treats it as
// the job. A signal sent to us alone is passed on; one sent to the whole group has reached it already, and is not. If
// we are killed, so is the program. This takes over the process's signal handlers while it lives, so there can be only
// one at a time.
class Supervisor {
 public:
  // Searches our PATH for command[0]. `environment` holds NAME=value. Throws std::system_error if it cannot start.
  Supervisor(const std::vector<std::string>& command, const std::vector<std::string>& environment);
  ~Supervisor();
  Supervisor(const Supervisor&) = delete;
  Supervisor& operator=(const Supervisor&) = delete;

  // Passes signals on until the program ends or the time is up.
  std::optional<Exit> wait(std::chrono::milliseconds limit);

  // Signals the program and its descendants, including those that an earlier call found and that are now orphans.
  void signal_all(int signal);

  // Returns what the program and its living descendants have written so far. It tells saving from hanging.
  [[nodiscard]] std::uint64_t bytes_written() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// Returns the folder in /proc of a process, or of one of its threads, which may not exist. The ids are those of our
// PID namespace, while /proc may belong to an outer one, where the same ids are other processes'.
std::string proc_folder(pid_t pid, pid_t thread = 0);

// Returns the ids of a process's children, their children, and so on.
std::vector<pid_t> descendants(pid_t pid);

// Ends this process by a signal, as the program ended, but without a core dump of its own.
[[noreturn]] void die_by(int signal);

}  // namespace firstfault
