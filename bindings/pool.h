// Allocates the small objects that outlive a watched call. From malloc they would lie between the program's own, whose
// free blocks could then not merge: that made each allocation of a long autograd graph twice as slow.
#pragma once

#include <cstddef>
#include <memory>
#include <memory_resource>
#include <string>
#include <utility>
#include <vector>

namespace firstfault::python {

// Returns the pool, which the GIL guards. It is never destroyed, as its objects may be freed while the process exits.
inline std::pmr::unsynchronized_pool_resource& pool() {
  constexpr std::size_t kLargest = 1 << 14;
  static auto& resource = *new std::pmr::unsynchronized_pool_resource({0, kLargest});
  return resource;
}

// Takes memory from that pool. Unlike a polymorphic allocator, it adds nothing to a container's size.
template <class Value>
struct Pooled {
  using value_type = Value;

  Pooled() = default;
  template <class Other>
  explicit(false) Pooled(const Pooled<Other>& /*other*/) {}

  Value* allocate(std::size_t count) {
    return static_cast<Value*>(pool().allocate(count * sizeof(Value), alignof(Value)));
  }
  void deallocate(Value* values, std::size_t count) {
    pool().deallocate(values, count * sizeof(Value), alignof(Value));
  }
  bool operator==(const Pooled&) const = default;
};

template <class Value>
using PooledVector = std::vector<Value, Pooled<Value>>;
using PooledBytes = std::basic_string<char, std::char_traits<char>, Pooled<char>>;

template <class Value, class... Args>
std::shared_ptr<Value> make_pooled(Args&&... args) {
  return std::allocate_shared<Value>(Pooled<Value>(), std::forward<Args>(args)...);
}

}  // namespace firstfault::python
