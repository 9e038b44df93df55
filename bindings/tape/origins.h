// Remembers which call made the bad values in a tensor. In a federation they reach the model long after the tape has
// forgotten that call, when other clients have trained.
#pragma once

#include <cstdint>
#include <deque>
#include <utility>
#include <vector>

#include "tape/entries.h"
#include "tape/weak_map.h"

namespace firstfault::python {

// Keeps origins by storage, so that they hold for every view, and for the parameter behind a state_dict's tensor.
class Origins {
 public:
  // Notes the outputs of a function's call. `inputs` are the tensors of the entry's arguments.
  // Returns whether they are known to hold no new bad value.
  bool note(const Entry& entry, const std::vector<nb::object>& inputs, const std::vector<nb::object>& outputs);
  // Passes the origin on after a call that is not taped, and that gave a tensor for a tensor, as `deepcopy` does.
  void pass_on(PyObject* from, PyObject* to);

  // Return [the entry without its arguments, its tensors or None], or null if no origin is known.
  [[nodiscard]] nb::object of_bad(PyObject* tensor) const { return find(bad_, tensor); }
  [[nodiscard]] nb::object of_negative(PyObject* tensor) const { return find(negative_, tensor); }
  // Returns whether the tensor's bad values were there from the start, as those of `torch.empty` are.
  [[nodiscard]] bool is_placeholder(PyObject* tensor) const;
  // Returns whether a tensor that has an origin still holds a bad value. It looks first where it last saw one.
  bool is_still_bad(PyObject* tensor);
  [[nodiscard]] bool empty() const { return bad_.empty() && negative_.empty(); }
  // Returns the origins that still have their tensors.
  [[nodiscard]] nb::list held() const {
    nb::list origins;
    for (const auto& [origin, bytes] : holding_) origins.append(origin);
    return origins;
  }
  void clear();

  bool negatives_matter = false;  // some model has a running variance

 private:
  static nb::object find(const WeakMap& facts, PyObject* tensor);
  nb::object inherited(const std::vector<nb::object>& inputs);
  void note_negative(const Entry& entry, const std::vector<nb::object>& inputs, PyObject* output);
  nb::object new_origin(const Entry& entry, const std::vector<nb::object>& inputs);

  WeakMap bad_, negative_;
  WeakMap last_seen_;                                        // storage -> a block that held a bad value
  std::deque<std::pair<nb::object, std::int64_t>> holding_;  // origins that still have their tensors, and the bytes
  std::int64_t held_ = 0;
};

}  // namespace firstfault::python
