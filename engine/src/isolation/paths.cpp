#include "isolation/paths.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstring>

#include "descriptor.h"

namespace firstfault::isolation {

Path target_of(const Path& link) {
  std::array<char, PATH_MAX> text;
  const ssize_t size = readlink(link.c_str(), text.data(), text.size());
  return Path(std::string_view(text.data(), std::max<ssize_t>(size, 0)));
}

Path resolved(const Path& path, bool follow_last) {
  const std::string_view whole = path.view();
  for (std::size_t end = whole.size(); end != std::string_view::npos; end = whole.rfind('/', end - 1)) {
    const int follow = follow_last || end < whole.size() ? 0 : O_NOFOLLOW;
    const Descriptor found(open(end == 0 ? "/" : Path(whole.substr(0, end)).c_str(), O_PATH | O_CLOEXEC | follow));
    if (found.get() < 0 && end > 0) continue;
    Path result = end == 0 ? Path() : target_of(link_to(found.get()));
    for (std::string_view rest = whole.substr(end); !rest.empty();) {
      rest.remove_prefix(1);
      const std::string_view name = rest.substr(0, rest.find('/'));
      rest.remove_prefix(name.size());
      if (name == "..") return Path();
      if (!name.empty() && name != ".") result.append(Path(result.view() == "/" ? "" : "/", name));
    }
    return result;
  }
  return Path();
}

bool is_gpu(const Path& path) {
  return std::ranges::any_of(std::array{"/dev/nvidia", "/dev/kfd", "/dev/dri/", "/dev/dxg", "/dev/accel"},
                             [&path](const char* start) { return path.view().starts_with(start); });
}

bool is_exempt(const Path& path) {
  const std::string_view text = path.view();
  return is_gpu(path) || text == "/dev/null" || text == "/dev/zero" || text == "/dev/random" ||
         text == "/dev/urandom" ||
         (path.is_under("/proc") &&
          (text.ends_with("/comm") || text == Path("/proc/", getpid(), "/oom_score_adj").view()));
}

void for_each_descriptor(void (*visit)(int fd, void* context), void* context) noexcept {
  const Descriptor listing(open("/proc/self/fd", O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  alignas(dirent64) std::array<char, 4096> entries{};
  for (long got = 0; (got = syscall(SYS_getdents64, listing.get(), entries.data(), entries.size())) > 0;) {
    for (long at = 0; at < got;) {
      const auto* entry = reinterpret_cast<const dirent64*>(&entries[at]);
      at += entry->d_reclen;
      int fd = -1;
      std::from_chars(entry->d_name, entry->d_name + std::strlen(entry->d_name), fd);
      if (fd >= 0 && fd != listing.get()) visit(fd, context);
    }
  }
}

}  // namespace firstfault::isolation
