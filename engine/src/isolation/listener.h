// Hands the system calls that can have an outside effect to a policy, which runs on a thread of its own.
#pragma once

#include <sys/types.h>

#include <array>
#include <cerrno>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>

#include "isolation/paths.h"

namespace firstfault::isolation {

enum class Action : std::uint8_t {
  // On a path.
  open,
  create,
  stat,
  statx,
  access,
  make_folder,
  remove,
  rename,
  link,
  truncate,
  make_special,  // a symbolic link, a named pipe or a device
  set_attribute,
  // On a descriptor.
  stat_open,
  write,
  write_vectors,
  resize,
  transfer,  // from another descriptor
  send,
  send_message,
  read,
  sync,
  lock,
  control,
  map,
  set_open_attribute,
  // Others.
  signal,
  signal_thread,
  connect,
  start_process,
  unsupported,  // libraries fall back to an older call if this one is missing
  forbidden,
};

// Describes one system call, whose thread waits for the answer.
class Call {
 public:
  int listener;
  std::uint64_t id;
  pid_t thread;
  int number;
  std::array<std::uint64_t, 6> arguments;
  Action action;
  int subject;      // which argument is the path, the descriptor or the process
  bool has_folder;  // whether the argument before each path is the folder that it starts from

  // Returns the argument this many places after the subject.
  [[nodiscard]] std::uint64_t after(int places) const { return arguments[subject + places]; }
  [[nodiscard]] int descriptor() const { return static_cast<int>(after(0)); }
  [[nodiscard]] Path descriptor_link() const { return Path("/proc/", thread, "/fd/", descriptor()); }

  // Returns the path as this process can use it. Empty if the call gave none.
  [[nodiscard]] Path path() const { return path_at(subject); }
  [[nodiscard]] Path second_path() const { return path_at(subject + (has_folder ? 2 : 1)); }

  [[nodiscard]] int open_flags() const;
  [[nodiscard]] bool opens_to_write() const;
  [[nodiscard]] bool takes_lock() const;
  [[nodiscard]] bool maps_file_to_write() const;

  // Copy from and to the caller's memory. They give the number of bytes, or -1.
  ssize_t load(std::uint64_t address, void* data, std::size_t size) const;
  ssize_t store(std::uint64_t address, const void* data, std::size_t size) const;

  // Give the caller a copy of `fd`, as the descriptor `as` or else as a new descriptor. The result is that of the
  // system call.
  [[nodiscard]] long give(int fd, bool close_on_exec, int as = -1) const;

 private:
  [[nodiscard]] Path path_at(int position) const;
};

// The call's result, which is -errno for a failure, or nothing to let the kernel run it.
using Answer = std::optional<long>;
inline constexpr std::nullopt_t kProceed = std::nullopt;

inline long result_of(long returned) { return returned < 0 ? -errno : returned; }

// Decides the answer to each system call.
class Policy {
 public:
  virtual ~Policy() = default;
  // Answers one call. It must not allocate.
  virtual Answer answer(const Call& call) = 0;
};

// Puts this thread, and all that it starts, under `policy` for good, except for the `ignored` actions. The policy's
// thread ends when the last of them has. Returns false if the kernel cannot do this.
bool listen(const std::shared_ptr<Policy>& policy, std::initializer_list<Action> ignored);

}  // namespace firstfault::isolation
