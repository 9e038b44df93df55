// Remembers the state of the random generators before a call. Their own getters would take 2 to 70 microseconds each,
// so the host's generators are copied as regions of memory, and turned back into states only for a replay.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "pool.h"
#include "tape/torch_api.h"

namespace firstfault::python {

using Region = std::pair<std::uintptr_t, std::size_t>;

// Holds one copy. A Mersenne Twister's words change once in 624 draws, and its position lies at one of its ends: so
// copies share the words, and each has only the ends to itself.
class RandomState {
 public:
  using Shared = std::shared_ptr<const RandomState>;

  // Returns `last` itself if nothing has been drawn since. `generators` are asked for their states.
  static Shared take(const std::vector<Region>& regions, const nb::list& generators, const Shared& last);

  // Returns the regions, one after the other.
  [[nodiscard]] std::string regions() const;
  [[nodiscard]] nb::list generator_states() const { return states_.is_valid() ? nb::list(states_) : nb::list(); }
  // Returns about how much memory it has added to that of the copy before it.
  [[nodiscard]] std::int64_t new_bytes() const { return new_bytes_; }

 private:
  struct Words {
    PooledVector<Region> regions;
    PooledBytes bytes;
  };

  std::shared_ptr<const Words> words_;
  PooledBytes ends_;
  nb::object states_;
  std::int64_t new_bytes_ = 0;
};

}  // namespace firstfault::python
