// Implements the policy for a forked child. No descriptor that it holds can write to anything of the program's, so a
// call that is let through is safe, and the work here is to keep it so while most calls still succeed.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "descriptor.h"
#include "firstfault/isolation.h"
#include "isolation/listener.h"
#include "isolation/overlay.h"

namespace firstfault::isolation {
namespace {

long bytes_in_vectors(const Call& call, std::uint64_t address, std::uint64_t count) {
  long total = 0;
  for (iovec vector{}; count > 0 && call.load(address, &vector, sizeof vector) > 0; --count, address += sizeof vector) {
    total += static_cast<long>(vector.iov_len);
  }
  return total;
}

// Returns the result of a call that wrote all that it was given.
long as_if_written(const Call& call) {
  if (call.action == Action::resize) return 0;
  if (call.action == Action::write_vectors) return bytes_in_vectors(call, call.after(1), call.after(2));
  if (msghdr message{}; call.action == Action::send_message && call.load(call.after(1), &message, sizeof message) > 0) {
    return bytes_in_vectors(call, reinterpret_cast<std::uint64_t>(message.msg_iov), message.msg_iovlen);
  }
  return static_cast<long>(call.after(2));
}

// Returns the offset and the flags of the call's descriptor.
std::pair<off_t, int> state_of_descriptor(const Call& call) {
  const Descriptor file(open(Path("/proc/", call.thread, "/fdinfo/", call.descriptor()).c_str(), O_RDONLY | O_CLOEXEC));
  std::array<char, 128> buffer{};
  const std::string_view text(buffer.data(), std::max<ssize_t>(read(file.get(), buffer.data(), buffer.size()), 0));
  const auto number = [&text](std::string_view name, int base) {
    long value = 0;
    if (const auto at = text.find(name); at != std::string_view::npos) {
      std::from_chars(text.data() + at + name.size(), text.data() + text.size(), value, base);
    }
    return value;
  };
  return {number("pos:\t", 10), static_cast<int>(number("flags:\t", 8))};
}

bool is_read_only_file(const Call& call, struct stat& status) {
  const Path link = call.descriptor_link();
  return lstat(link.c_str(), &status) == 0 && (status.st_mode & S_IWUSR) == 0 && stat(link.c_str(), &status) == 0 &&
         S_ISREG(status.st_mode);
}

bool is_descendant(pid_t process) {
  while (process > 1 && process != getpid()) {
    const Descriptor file(open(Path("/proc/", process, "/stat").c_str(), O_RDONLY | O_CLOEXEC));
    std::array<char, 128> buffer{};
    const std::string_view text(buffer.data(), std::max<ssize_t>(read(file.get(), buffer.data(), buffer.size()), 0));
    const auto name_end = text.rfind(')');  // "pid (name) state parent ..."
    if (name_end == std::string_view::npos || name_end + 4 > text.size()) return false;
    process = 0;
    std::from_chars(text.data() + name_end + 4, text.data() + text.size(), process);
  }
  return process == getpid();
}

class Redirection : public Policy {
 public:
  Redirection(const std::string& scratch, std::vector<std::string> writable)
      : overlay_(scratch), writable_(std::move(writable)) {}

  Answer answer(const Call& call) override {
    switch (call.action) {
      case Action::open:
      case Action::create: return open_file(call);
      case Action::stat:
      case Action::statx:
      case Action::stat_open:
      case Action::access: return overlay_.is_untouched() ? kProceed : look_up(call);
      case Action::make_folder:
      case Action::remove:
      case Action::rename:
      case Action::link:
      case Action::truncate:
      case Action::make_special:
      case Action::set_attribute: return change_path(call);
      case Action::write:
      case Action::write_vectors:
      case Action::resize: return write_file(call);
      case Action::send:
      case Action::send_message: return send(call);
      case Action::map: return map_file(call);
      case Action::lock:
      case Action::control: return call.takes_lock() ? Answer(0) : kProceed;
      case Action::sync:
      case Action::set_open_attribute:
        return target_of(call.descriptor_link()).is_under_any(writable_) ? kProceed : Answer(0);
      case Action::signal:
      case Action::signal_thread: return may_signal(call) ? kProceed : Answer(0);
      case Action::connect: return -ENETUNREACH;
      case Action::unsupported: return -ENOSYS;
      default: return -EPERM;
    }
  }

 private:
  [[nodiscard]] Path located(const Path& given, bool follow_last = true) const {
    return given.empty() ? given : overlay_.original_of(resolved(given, follow_last));
  }

  static long hand_over(const Call& call, long opened) {
    if (opened < 0) return opened;
    const Descriptor file(static_cast<int>(opened));
    return call.give(file.get(), (call.open_flags() & O_CLOEXEC) != 0);
  }

  Answer open_file(const Call& call) {
    const Path given = call.path();
    const Path path = located(given);
    if (path.empty()) return -ENOENT;
    // A pipe with no name was reached through one of the caller's own descriptors, unless it names another process.
    if (!path.view().starts_with('/'))
      return given.is_under(Path("/proc/", call.thread).view()) ? kProceed : Answer(-EACCES);
    if (path.is_under_any(writable_) || is_exempt(path)) return kProceed;
    if (struct stat status{};
        stat(path.c_str(), &status) == 0 && !S_ISREG(status.st_mode) && !S_ISDIR(status.st_mode)) {
      return hand_over(call, result_of(open("/dev/null", O_RDWR | O_CLOEXEC)));  // a named pipe or a device
    }
    if (call.opens_to_write()) return hand_over(call, overlay_.open_to_write(path, call.open_flags()));
    if (overlay_.is_untouched()) return kProceed;
    const Path now = overlay_.current(path);
    return now.view() == path.view() ? kProceed
                                     : Answer(hand_over(call, result_of(open(now.c_str(), call.open_flags()))));
  }

  // A copy is given the inode number of its original, or SQLite would take its database to have been replaced.
  [[nodiscard]] Answer look_up(const Call& call) const {
    const Path given = call.action == Action::stat_open ? Path() : call.path();
    const Path open_file("/proc/", call.thread, "/fd/", static_cast<int>(call.arguments[0]));
    const Path path = given.empty() ? overlay_.original_of(target_of(open_file)) : located(given);
    const Path now = given.empty() ? target_of(open_file) : overlay_.current(path);
    if (path.empty() || now.view() == path.view()) return kProceed;
    const char* subject = given.empty() ? open_file.c_str() : now.c_str();
    if (call.action == Action::access) return result_of(access(subject, static_cast<int>(call.after(1))));
    struct stat original{};
    const bool has_original = stat(path.c_str(), &original) == 0 && S_ISREG(original.st_mode);
    const auto reply = [&](long result, int place, auto& status, auto& inode) {
      if (result != 0) return result_of(result);
      if (has_original) inode = original.st_ino;
      return std::min(result_of(call.store(call.after(place), &status, sizeof status)), 0L);
    };
    if (call.action == Action::statx) {
      struct statx status{};
      return reply(syscall(SYS_statx, AT_FDCWD, subject, 0, call.after(2), &status), 3, status, status.stx_ino);
    }
    struct stat status{};
    return reply(stat(subject, &status), 1, status, status.st_ino);
  }

  Answer change_path(const Call& call) {
    const bool has_two = call.action == Action::rename || call.action == Action::link;
    const Path path = located(call.path(), call.action == Action::truncate || call.action == Action::set_attribute);
    const Path second = has_two ? located(call.second_path(), false) : path;
    if (path.is_under_any(writable_) && second.is_under_any(writable_)) return kProceed;
    if (call.action == Action::set_attribute) return 0;
    if (!path.view().starts_with('/') || !second.view().starts_with('/')) return -ENOENT;
    if (path.is_under_any(writable_) || second.is_under_any(writable_)) return -EXDEV;
    switch (call.action) {
      case Action::make_folder: return overlay_.make_folder(path);
      case Action::remove: return overlay_.remove(path);
      case Action::rename: return overlay_.rename(path, second);
      case Action::link: return overlay_.link(path, second);
      case Action::truncate:
        if (!overlay_.copy(path, overlay_.current(path))) return 0;
        return result_of(truncate(overlay_.copy_of(path).c_str(), static_cast<off_t>(call.after(1))));
      default: return -EPERM;
    }
  }

  // Point the call's descriptor, which is a read-only file, at a writable copy. False if that is too large.
  bool switch_to_copy(const Call& call, const struct stat& status) {
    const Path link = call.descriptor_link();
    Path path = overlay_.original_of(target_of(link));
    if (status.st_nlink == 0) path.append(status.st_ino);  // deleted files can have the same name
    if (!overlay_.copy(path, link)) return false;
    const auto [offset, flags] = state_of_descriptor(call);
    const Descriptor copy(open(overlay_.copy_of(path).c_str(), O_RDWR | O_CLOEXEC | (flags & O_APPEND)));
    return lseek(copy.get(), offset, SEEK_SET) >= 0 &&
           call.give(copy.get(), (flags & O_CLOEXEC) != 0, call.descriptor()) >= 0;
  }

  Answer write_file(const Call& call) {
    struct stat status{};
    if (is_read_only_file(call, status)) return switch_to_copy(call, status) ? kProceed : Answer(as_if_written(call));
    return call.action == Action::resize && S_ISLNK(status.st_mode) && is_exempt(target_of(call.descriptor_link()))
               ? Answer(0)
               : kProceed;
  }

  // Only a pair of sockets that was made here is connected to anything. A message with an address would get out.
  static Answer send(const Call& call) {
    msghdr message{};
    if (call.action == Action::send_message) call.load(call.after(1), &message, sizeof message);
    const bool has_address = call.action == Action::send ? call.after(4) != 0 : message.msg_name != nullptr;
    const bool is_socket = target_of(call.descriptor_link()).view().starts_with("socket:");
    return is_socket && !has_address ? kProceed : Answer(as_if_written(call));
  }

  Answer map_file(const Call& call) {
    struct stat status{};
    if (!call.maps_file_to_write() || !is_read_only_file(call, status) || switch_to_copy(call, status)) return kProceed;
    if (access(Path("/proc/self/task/", call.thread).c_str(), F_OK) != 0) return -EACCES;
    // The caller is a thread of this process, so a private mapping that is made here is its own too.
    const auto [address, size, protection, flags, fd, offset] = call.arguments;
    const auto private_flags = (flags & ~std::uint64_t{MAP_TYPE}) | MAP_PRIVATE | MAP_NORESERVE;
    return result_of(syscall(SYS_mmap, address, size, protection, private_flags, fd, offset));
  }

  static bool may_signal(const Call& call) {
    const bool only_probes = call.action == Action::signal && call.after(1) == 0;
    return only_probes || is_descendant(std::abs(static_cast<pid_t>(call.after(0))));
  }

  Overlay overlay_;
  std::vector<std::string> writable_;
};

}  // namespace

bool redirect_writes(const std::string& scratch, const std::vector<std::string>& writable, bool is_program) {
  const auto policy = std::make_shared<Redirection>(scratch, writable);
  if (!is_program) return listen(policy, {Action::read, Action::transfer, Action::start_process});
  // A call that needs an answer fails once this process has gone, and the program must still be able to end its own.
  return listen(policy, {Action::read, Action::transfer, Action::start_process, Action::connect, Action::send,
                         Action::send_message, Action::signal, Action::signal_thread});
}

}  // namespace firstfault::isolation
