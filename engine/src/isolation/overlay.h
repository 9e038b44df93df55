// Keeps a private view of the file system: files that were written are copies in a scratch folder, and the rest are
// real.
#pragma once

#include <string>

#include "isolation/paths.h"

namespace firstfault::isolation {

// Applies file operations to the copies. Every path is absolute and resolved. Results are those of system calls, with
// -errno for a failure.
class Overlay {
 public:
  explicit Overlay(const std::string& scratch);

  [[nodiscard]] bool is_untouched() const { return untouched_; }
  // Returns the real path that `path` stands for, if it is that of a copy.
  [[nodiscard]] Path original_of(const Path& path) const;
  // Returns where `path` is now: itself, its copy, or nothing if it was removed.
  [[nodiscard]] Path current(const Path& path) const;
  [[nodiscard]] Path copy_of(const Path& path) const { return Path(copies_, path); }

  // Returns a new descriptor. A file that is too large to copy is opened read-only.
  long open_to_write(const Path& path, int flags);
  // Makes sure that `path` has a copy, with the contents of `source`. Returns false if that is too large.
  bool copy(const Path& path, const Path& source);
  long make_folder(const Path& path);
  long remove(const Path& path);
  long link(const Path& from, const Path& to);
  long rename(const Path& from, const Path& to);

 private:
  [[nodiscard]] Path removal_mark(const Path& path) const;
  [[nodiscard]] bool exists(const Path& path) const;
  [[nodiscard]] bool has_parent(const Path& path) const;
  void make_room_for(const Path& copy);
  void hide(const Path& path);

  std::string copies_, removed_;
  bool untouched_ = true;
};

}  // namespace firstfault::isolation
