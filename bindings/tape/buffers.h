// Copies a model's buffers before a step and checks them after each call. Python sees only those that need it.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "tape/torch_api.h"

namespace firstfault::python {

// Tracks the buffers of one model.
class Buffers {
 public:
  // Batch normalization writes its statistics without touching their version, so small buffers are read every time.
  // A larger one is read only when its version changes, and is copied only if `copy_all`.
  static constexpr std::int64_t kSmall = 1 << 14;

  explicit Buffers(bool copy_all) : copy_all_(copy_all) {}

  void add(nb::handle module, nb::object key, bool is_variance);
  [[nodiscard]] nb::object get(std::size_t position) const;
  [[nodiscard]] nb::bytearray copy(std::size_t position) const;
  // Copies the buffers, and returns the positions of those that the engine cannot copy.
  std::vector<std::size_t> keep();
  // Returns the positions of the buffers that may be invalid, or that the engine cannot read.
  std::vector<std::size_t> check();

  std::int64_t kept_in = -1;  // the context's epoch when the copies were made

 private:
  using Stamp = std::pair<PyObject*, std::int64_t>;

  struct Slot {
    nb::object module, key;
    std::string copy;
    Stamp copied{}, read{};
    bool is_variance = false;
    bool doubted = true;  // so that Python hears when it is valid, once
  };

  static bool changed(const nb::object& buffer, Stamp& stamp);

  std::vector<Slot> slots_;
  nb::object buffers_ = intern("_buffers");
  bool copy_all_;
};

}  // namespace firstfault::python
