#include "isolation/overlay.h"

#include <fcntl.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>

#include "descriptor.h"
#include "isolation/listener.h"

namespace firstfault::isolation {
namespace {

constexpr off_t kMostCopiedBytes = off_t{64} << 20U;

mode_t type_of(const Path& path) {
  struct stat status{};
  return lstat(path.c_str(), &status) == 0 ? status.st_mode & S_IFMT : 0;
}

}  // namespace

Overlay::Overlay(const std::string& scratch) : copies_(scratch + "/copies"), removed_(scratch + "/removed/") {}

Path Overlay::original_of(const Path& path) const {
  return path.is_under(copies_) ? Path(path.view().substr(copies_.size())) : path;
}

Path Overlay::removal_mark(const Path& path) const {
  return Path(removed_, std::hash<std::string_view>{}(path.view()));
}

Path Overlay::current(const Path& path) const {
  const Path copy = copy_of(path);
  const mode_t type = type_of(copy);
  const bool is_removed = type_of(removal_mark(path)) != 0;
  // A real folder has one among the copies too, as soon as something in it was written.
  if (type != 0 && (type != S_IFDIR || is_removed || type_of(path) != S_IFDIR)) return copy;
  return is_removed ? Path() : path;
}

bool Overlay::exists(const Path& path) const { return type_of(current(path)) != 0; }

bool Overlay::has_parent(const Path& path) const {
  return exists(Path(path.view().substr(0, std::max<std::size_t>(path.view().rfind('/'), 1))));
}

void Overlay::make_room_for(const Path& copy) {
  untouched_ = false;
  const std::string_view text = copy.view();
  // The scratch folder's parent must exist already: nothing outside it is made.
  for (auto end = copies_.rfind('/'); end != std::string_view::npos; end = text.find('/', end + 1)) {
    mkdir(Path(text.substr(0, end)).c_str(), S_IRWXU);
  }
}

void Overlay::hide(const Path& path) {
  const Path mark = removal_mark(path);
  make_room_for(mark);
  if (type_of(path) != 0) mkdir(mark.c_str(), S_IRWXU);
}

bool Overlay::copy(const Path& path, const Path& source) {
  const Path target = copy_of(path);
  if (type_of(target) != 0) return true;
  struct stat status{};
  if (stat(source.c_str(), &status) != 0 || !S_ISREG(status.st_mode) || status.st_size > kMostCopiedBytes) return false;
  make_room_for(target);
  const Descriptor from(open(source.c_str(), O_RDONLY | O_CLOEXEC));
  const Descriptor to(open(target.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, S_IRWXU));
  if (sendfile(to.get(), from.get(), nullptr, status.st_size) == status.st_size) return true;
  unlink(target.c_str());
  return false;
}

long Overlay::open_to_write(const Path& path, int flags) {
  const Path target = copy_of(path);
  if ((flags & O_TMPFILE) == O_TMPFILE) {
    make_room_for(Path(target, "/"));
  } else if (!exists(path)) {
    if ((flags & O_CREAT) == 0 || !has_parent(path)) return -ENOENT;
    make_room_for(target);
  } else if ((flags & O_CREAT) != 0 && (flags & O_EXCL) != 0) {
    return -EEXIST;
  } else if (type_of(current(path)) == S_IFDIR) {
    return -EISDIR;
  } else if ((flags & O_TRUNC) != 0) {
    make_room_for(target);
    flags |= O_CREAT;
  } else if (!copy(path, path)) {
    return result_of(open((flags & O_ACCMODE) == O_WRONLY ? "/dev/null" : path.c_str(),
                          O_CLOEXEC | ((flags & O_ACCMODE) == O_WRONLY ? O_WRONLY : O_RDONLY)));
  }
  return result_of(open(target.c_str(), flags | O_CLOEXEC, S_IRWXU));
}

long Overlay::make_folder(const Path& path) {
  if (exists(path)) return -EEXIST;
  if (!has_parent(path)) return -ENOENT;
  make_room_for(copy_of(path));
  return result_of(mkdir(copy_of(path).c_str(), S_IRWXU));
}

long Overlay::remove(const Path& path) {
  if (!exists(path)) return -ENOENT;
  if (std::remove(copy_of(path).c_str()) != 0 && errno == ENOTEMPTY) return -ENOTEMPTY;
  hide(path);
  return 0;
}

long Overlay::link(const Path& from, const Path& to) {
  if (!exists(from) || !has_parent(to)) return -ENOENT;
  if (exists(to)) return -EEXIST;
  if (!copy(from, from)) return -EXDEV;
  make_room_for(copy_of(to));
  return result_of(::link(copy_of(from).c_str(), copy_of(to).c_str()));
}

long Overlay::rename(const Path& from, const Path& to) {
  if (!exists(from) || !has_parent(to)) return -ENOENT;
  if (current(from).view() == from.view() && (type_of(from) == S_IFDIR || !copy(from, from))) return -EXDEV;
  make_room_for(copy_of(to));
  if (std::rename(copy_of(from).c_str(), copy_of(to).c_str()) != 0) return -errno;
  hide(from);
  return 0;
}

}  // namespace firstfault::isolation
