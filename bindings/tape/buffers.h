// Copies a model's buffers before a step and checks them after each call. Python sees only those that need it.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "firstfault/partial_scan.h"
#include "tape/torch_api.h"
#include "tape/tracked.h"

namespace firstfault::python {

// Tracks the buffers of one model. Batch normalization writes its statistics without touching their version, so small
// buffers are read every time. Of a large one only what was written is read, and it is copied only if `copy_all`.
class Buffers {
 public:
  explicit Buffers(bool copy_all) : copy_all_(copy_all) {}
  Buffers(const Buffers&) = delete;
  Buffers& operator=(const Buffers&) = delete;

  void add(nb::handle module, nb::object key, bool is_variance);
  [[nodiscard]] nb::object get(std::size_t position) const;
  [[nodiscard]] nb::bytearray copy(std::size_t position) const;
  // Copies the buffers, and returns the positions of those that the engine cannot copy.
  std::vector<std::size_t> keep();
  // Returns the positions of the buffers that may be invalid, or that the engine cannot read. `outputs` are those of
  // the model's call.
  std::vector<std::size_t> check(std::span<const nb::object> outputs);
  // Does the same for what is left to read of the buffers that are read a part at a time, or for the `whole` of
  // them.
  std::vector<std::size_t> check_rest(bool whole);
  // Says what a buffer may hold without being doubted, once Python has examined it.
  void tolerate(std::size_t position, Worst worst);
  // Returns whether what was last found in a buffer may have been written before the latest call.
  [[nodiscard]] bool is_late(std::size_t position) const;

  std::int64_t kept_in = -1;  // the context's epoch when the copies were made

 private:
  // Holds what is known of a large buffer's values.
  struct Large {
    TrackedTensor tracked;
    BlockNorms norms;
    // After a write that was not seen, every block is read in turn over the following calls.
    std::int64_t next_block = 0;
    std::int64_t owed_blocks = 0;
    bool is_late = false;
  };

  struct Slot {
    nb::object module, key;
    std::string copy;
    std::unique_ptr<Large> large;
    std::unique_ptr<TrackedTensor> copied;
    Worst tolerated = Worst::finite;
    bool is_variance = false;
    bool was_valid = false;  // so that Python hears when it is valid again, once
  };

  class Allowance;

  static void refresh_copy(Slot& slot, const nb::object& buffer, const ArrayView& view);
  std::vector<std::size_t> check(Allowance& allowance, bool only_owed);
  static bool is_doubtful(Slot& slot, const nb::object& buffer, const ArrayView& view, Allowance& allowance);
  static Worst read_large(Large& large, TrackedTensor::Change change, const ArrayView& view, Allowance& allowance);

  std::vector<Slot> slots_;
  nb::object buffers_ = intern("_buffers");
  std::optional<double> last_sweep_;  // the thread's processor time after the last check that had blocks owing
  std::int64_t swept_blocks_ = 0;     // the size of the buffers that had, then
  bool copy_all_;
};

}  // namespace firstfault::python
