// Follows the writes to large tensors, so that their checks read only what was written.
#pragma once

#include <cstdint>
#include <vector>

#include "firstfault/partial_scan.h"
#include "tape/context.h"
#include "tape/invocation.h"
#include "tape/torch_api.h"

namespace firstfault::python {

// Collects the blocks of one host tensor that PyTorch's calls write, through any view of its memory. It holds no
// reference to the tensor.
class TrackedTensor {
 public:
  // A tensor with no more values than this is as cheap to read whole.
  static constexpr std::int64_t kSmall = 1 << 14;

  enum class Change : std::uint8_t {
    listed,    // all that has been written is in `written`
    unseen,    // something else has written too, such as compiled code
    replaced,  // it is another tensor, and `written` has all of it
  };

  TrackedTensor() { all.push_back(this); }
  ~TrackedTensor() { std::erase(all, this); }
  TrackedTensor(const TrackedTensor&) = delete;
  TrackedTensor& operator=(const TrackedTensor&) = delete;

  // Tracks this tensor from now on, and returns how it has changed since the last call.
  Change follow(PyObject* tensor, const ArrayView& view);

  WrittenBlocks written;  // has no memory if the tensor has gaps, and every write is then unseen

 private:
  friend class TrackedWrite;

  // Never destroyed, as its members may be freed while the process exits.
  // NOLINTNEXTLINE(bugprone-throwing-static-initialization): a few bytes, as the module is loaded
  static inline std::vector<TrackedTensor*>& all = *new std::vector<TrackedTensor*>;

  nb::object storage_;  // a weak reference, as a new tensor may well be given the addresses of a freed one
  std::uintptr_t counter_ = 0;
  const void* data_ = nullptr;
  std::int64_t explained_ = 0;  // the version to which the listed writes lead
};

// Tells the tracked tensors what one call of a PyTorch function writes to them. It never fails: what it misses shows in
// their versions.
class TrackedWrite {
 public:
  static bool is_possible(unsigned traits, PyObject* kwargs) {
    return (writes_first(traits) || kwargs != nullptr) && !TrackedTensor::all.empty();
  }

  // Comes before the call.
  explicit TrackedWrite(const Invocation& call) noexcept;
  // Comes after it, if it has succeeded.
  void note() noexcept;

 private:
  struct Target {
    nb::object tensor;
    std::int64_t version;
  };

  static bool writes_first(unsigned traits) {
    return (traits & (kWrites | kWritesAtSubscript)) != 0 && (traits & kSetsGradient) == 0;
  }

  const Invocation& call_;
  std::vector<Target> targets_;  // those in tracked memory
};

}  // namespace firstfault::python
