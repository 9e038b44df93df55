// Tells whether a thread runs under autocast, a transform or a tracer. Each of those changes the thread's dispatch
// keys, so PyTorch is asked only about keys that have not been seen before.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>
#include <vector>

#include "tape/torch_api.h"

namespace firstfault::python {

// Describes what a call runs under.
struct Condition {
  bool is_traced = false;  // its tensors mean nothing once the transform or the tracer has returned
  nb::object autocast;     // {kind of device: type}, or null
};

// Caches the conditions of the thread that makes it.
class Conditions {
 public:
  // `ask()` returns the thread's present (is_traced, autocast or None).
  Conditions(const Torch& torch, nb::object ask) : torch_(torch), keys_(torch.thread_keys()), ask_(std::move(ask)) {}

  const Condition& now() {
    if (((*keys_)[0] | (*keys_)[1]) == 0) return plain_;
    if (torch_.has_dispatch_mode()) return under_mode_ = ask();  // all modes share one key
    const auto is_present = [&](const Known& known) {
      return known.keys[0] == (*keys_)[0] && known.keys[1] == (*keys_)[1] &&
             (!known.condition.autocast.is_valid() || known.types == autocast_types());
    };
    if (const auto at = std::ranges::find_if(known_, is_present); at != known_.end()) return at->condition;
    if (known_.size() == kMostKnown) known_.clear();
    return known_.emplace_back(*keys_, autocast_types(), ask()).condition;
  }

 private:
  using Keys = std::array<std::uint64_t, 2>;
  using Types = std::array<std::int8_t, 3>;
  static constexpr std::size_t kMostKnown = 16;

  struct Known {
    Keys keys;
    Types types;
    Condition condition;
  };

  [[nodiscard]] Condition ask() const {
    const nb::object answer = ask_();
    return {answer[0].is(Py_True), answer[1].is_none() ? nb::object() : nb::object(answer[1])};
  }

  [[nodiscard]] Types autocast_types() const {
    constexpr std::int8_t kCpu = 0, kCuda = 1, kXpu = 12;  // c10::DeviceType
    return {torch_.autocast_type(kCpu), torch_.autocast_type(kCuda), torch_.autocast_type(kXpu)};
  }

  const Torch& torch_;
  const Keys* keys_;
  nb::object ask_;
  Condition plain_, under_mode_;
  std::vector<Known> known_;
};

}  // namespace firstfault::python
