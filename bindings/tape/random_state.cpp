#include "tape/random_state.h"

#include <algorithm>
#include <cstring>
#include <span>

namespace firstfault::python {
namespace {

// Each end has the position, or the cached samples, and enough of the words to show whether they have changed.
constexpr std::size_t kEnd = 48;
constexpr std::size_t kWordsCompared = 16;

const char* memory(std::uintptr_t address) { return reinterpret_cast<const char*>(address); }

// Calls `visit(address, size, position among all the regions' bytes)` for both ends of each region.
template <class Visit>
void for_each_end(std::span<const Region> regions, const Visit& visit) {
  std::size_t start = 0;
  for (const auto& [address, size] : regions) {
    visit(address, std::min(size, kEnd), start);
    if (size > kEnd) visit(address + size - kEnd, kEnd, start + size - kEnd);
    start += size;
  }
}

bool has_same_ends(const std::vector<Region>& regions, const PooledBytes& ends) {
  const char* next = ends.data();
  bool same = true;
  for_each_end(regions, [&](std::uintptr_t address, std::size_t size, std::size_t /*position*/) {
    same = same && std::memcmp(memory(address), std::exchange(next, next + size), size) == 0;
  });
  return same;
}

bool has_same_words(const std::vector<Region>& regions, const PooledBytes& bytes) {
  std::size_t start = 0;
  for (const auto& [address, size] : regions) {
    const std::size_t middle = size / 2;
    if (size > 2 * kEnd && std::memcmp(memory(address + middle), &bytes[start + middle], kWordsCompared) != 0) {
      return false;
    }
    start += size;
  }
  return true;
}

}  // namespace

RandomState::Shared RandomState::take(const std::vector<Region>& regions, const nb::list& generators,
                                      const Shared& last) {
  const bool same_regions = last && std::ranges::equal(last->words_->regions, regions);
  if (same_regions && generators.empty() && has_same_ends(regions, last->ends_)) return last;

  auto state = make_pooled<RandomState>();
  if (same_regions && has_same_words(regions, last->words_->bytes)) {
    state->words_ = last->words_;
  } else {
    auto words = make_pooled<Words>();
    words->regions.assign(regions.begin(), regions.end());
    for (const auto& [address, size] : regions) state->new_bytes_ += static_cast<std::int64_t>(size);
    words->bytes.reserve(state->new_bytes_);
    for (const auto& [address, size] : regions) words->bytes.append(memory(address), size);
    state->words_ = std::move(words);
  }
  state->ends_.reserve(2 * kEnd * regions.size());
  for_each_end(regions, [&](std::uintptr_t address, std::size_t size, std::size_t /*position*/) {
    state->ends_.append(memory(address), size);
  });
  if (generators.empty()) return state;

  static PyObject* const get_state = PyUnicode_InternFromString("get_state");
  state->states_ = nb::list();
  for (const nb::handle generator : generators) {
    // A CUDA generator refuses while a graph is being captured.
    const nb::object own = nb::steal(PyObject_CallMethodNoArgs(generator.ptr(), get_state));
    if (!own.is_valid()) PyErr_Clear();
    if (own.is_valid() && !own.is_none()) state->new_bytes_ += Torch::shared().bytes(own.ptr());
    PyList_Append(state->states_.ptr(), own.is_valid() ? own.ptr() : Py_None);
  }
  return state;
}

std::string RandomState::regions() const {
  std::string bytes(words_->bytes);
  const char* next = ends_.data();
  for_each_end(words_->regions, [&](std::uintptr_t /*address*/, std::size_t size, std::size_t position) {
    std::memcpy(&bytes[position], std::exchange(next, next + size), size);
  });
  return bytes;
}

}  // namespace firstfault::python
