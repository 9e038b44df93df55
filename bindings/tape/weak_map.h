// Maps Python objects to values by identity, without keeping the objects alive or putting attributes on them.
#pragma once

#include <algorithm>
#include <unordered_map>
#include <utility>
#include <vector>

#include "tape/torch_api.h"

namespace firstfault::python {

// Holds the map. Dropping a reference can let another thread run, so nothing is dropped while it is being changed.
class WeakMap {
 public:
  // Returns the key's value, or null.
  [[nodiscard]] nb::object get(PyObject* key) const {
    const auto at = items_.find(key);
    return at != items_.end() && peek(at->second.first) == key ? at->second.second : nb::object();
  }

  void set(PyObject* key, nb::object value) {
    Item item{checked(PyWeakref_NewRef(key, nullptr)), std::move(value)};
    std::swap(items_[key], item);
    if (items_.size() < purge_at_) return;
    std::vector<Item> dead;
    for (auto at = items_.begin(); at != items_.end();) {
      if (peek(at->second.first) == nullptr) {
        dead.push_back(std::move(at->second));
        at = items_.erase(at);
      } else {
        ++at;
      }
    }
    purge_at_ = std::max(kFewest, 2 * items_.size());
  }

  void erase(PyObject* key) { const auto dropped = items_.extract(key); }
  [[nodiscard]] bool empty() const { return items_.empty(); }
  void clear() { const auto dropped = std::exchange(items_, {}); }

 private:
  using Item = std::pair<nb::object, nb::object>;
  static constexpr std::size_t kFewest = 32;

  std::unordered_map<PyObject*, Item> items_;
  std::size_t purge_at_ = kFewest;
};

}  // namespace firstfault::python
