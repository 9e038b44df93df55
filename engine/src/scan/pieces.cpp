#include "scan/pieces.h"

#include <sched.h>

#include <atomic>
#include <system_error>
#include <thread>

namespace firstfault {
namespace {

unsigned usable_processors() {
#ifdef __linux__
  cpu_set_t set;
  if (sched_getaffinity(0, sizeof set, &set) == 0) return CPU_COUNT(&set);
#endif
  return std::max(1U, std::thread::hardware_concurrency());
}

}  // namespace

unsigned useful_threads(std::span<const ArrayView> arrays, unsigned allowed) {
  constexpr std::int64_t kBytesPerThread = 8U << 20U;
  std::int64_t bytes = 0;
  for (const ArrayView& array : arrays) bytes += Layout(array).bytes();
  const std::int64_t wanted = bytes / kBytesPerThread;
  if (wanted < 2) return 1;
  return static_cast<unsigned>(std::min<std::int64_t>(wanted, allowed == 0 ? usable_processors() : allowed));
}

void run_tasks(std::size_t count, unsigned threads, const std::function<void(std::size_t)>& task) {
  std::atomic<std::size_t> next{0};
  const auto drain = [&] {
    const DefaultFloatMode mode;
    for (std::size_t index = next++; index < count; index = next++) task(index);
  };
  std::vector<std::thread> helpers;
  helpers.reserve(threads);
  while (helpers.size() + 1 < threads) {
    try {
      helpers.emplace_back(drain);
    } catch (const std::system_error&) {
      break;  // The system allows no more threads, and those that there are will do it all.
    }
  }
  drain();
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace firstfault
