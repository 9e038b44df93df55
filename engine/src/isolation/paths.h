// Keeps paths in fixed buffers. The thread that answers system calls must not allocate: the caller may hold malloc's
// locks.
#pragma once

#include <algorithm>
#include <array>
#include <charconv>
#include <climits>
#include <concepts>
#include <string>
#include <string_view>
#include <vector>

namespace firstfault::isolation {

// Joins text and numbers. What does not fit makes it longer than any path that the kernel accepts.
class Path {
 public:
  template <class... Parts>
  explicit Path(const Parts&... parts) {
    text_[0] = '\0';
    (append(parts), ...);
  }

  void append(std::string_view part) {
    size_ += part.copy(&text_[size_], PATH_MAX - size_);
    text_[size_] = '\0';
  }
  void append(const Path& part) { append(part.view()); }
  void append(std::integral auto number) {
    std::array<char, 24> digits{};
    append(std::string_view(digits.data(), std::to_chars(digits.begin(), digits.end(), number).ptr));
  }

  [[nodiscard]] const char* c_str() const { return text_.data(); }
  [[nodiscard]] std::string_view view() const { return {text_.data(), size_}; }
  [[nodiscard]] bool empty() const { return size_ == 0; }
  [[nodiscard]] bool contains(std::string_view part) const { return view().find(part) != std::string_view::npos; }

  // Returns whether this is `folder` or something in it.
  [[nodiscard]] bool is_under(std::string_view folder) const {
    return view().starts_with(folder) && (size_ == folder.size() || text_[folder.size()] == '/');
  }
  [[nodiscard]] bool is_under_any(const std::vector<std::string>& folders) const {
    return std::ranges::any_of(folders, [this](const std::string& folder) { return is_under(folder); });
  }

 private:
  std::array<char, PATH_MAX + 1> text_;
  std::size_t size_ = 0;
};

// Returns where a symbolic link points. Empty if it cannot be read.
Path target_of(const Path& link);

// Returns the path without links and dots, even if its end does not exist. Empty if that cannot be told.
Path resolved(const Path& path, bool follow_last);

// Returns whether this is a GPU's device file, a device that keeps nothing such as /dev/null, or a setting of a
// process.
bool is_exempt(const Path& path);
bool is_gpu(const Path& path);

// Calls `visit` with each descriptor of this process.
void for_each_descriptor(void (*visit)(int fd, void* context), void* context) noexcept;

template <class Visit>
void for_each_descriptor(Visit visit) noexcept {
  for_each_descriptor([](int fd, void* context) { (*static_cast<Visit*>(context))(fd); }, &visit);
}

inline Path link_to(int fd) { return Path("/proc/self/fd/", fd); }

}  // namespace firstfault::isolation
