#include "jax/queue.h"

#include <algorithm>

#include "jax/checks.h"

namespace firstfault::python::jax {
namespace {

using namespace std::chrono_literals;

// Waiting for a step costs two switches between threads, which is a tenth of a small step. So one wait serves several.
constexpr std::size_t kMostBehind = 16;
constexpr std::size_t kMostQueuedBytes = std::size_t{4} << 20U;
// A larger step is checked before the next one is made, so that three copies of its state are never alive at once.
constexpr std::size_t kMostOverlappedBytes = std::size_t{8} << 20U;
constexpr std::size_t kRecent = 8;
// Steps that come faster than this share one scan of their state, even if each is ready in time.
constexpr auto kScanInterval = 2ms;

// A window lasts so many times as long as its copy and its scan are likely to take.
constexpr int kCostRatio = 64;
constexpr auto kLongestWindow = 30s;
constexpr std::size_t kWindowBytes = std::size_t{16} << 20U;  // of batches; or half the state, if that is more

std::chrono::nanoseconds cost_of_copy(std::size_t arrays, std::size_t bytes) {
  return 40us + 2us * static_cast<std::int64_t>(arrays) + 1ns * static_cast<std::int64_t>(bytes / 2);
}

}  // namespace

CallPointer Queue::latest(const Step* step) const {
  for (std::size_t back = 1; back <= std::min(size(), kRecent); ++back) {
    if (const CallPointer& call = calls_[size() - back]; call->step == step) return call;
  }
  return nullptr;
}

void Queue::push(CallPointer call) {
  call->serial = ++serial_;
  call->successor = 0;
  if (const CallPointer earlier = latest(call->step); earlier != nullptr && call->continues(*earlier))
    earlier->successor = serial_;
  bytes_ += call->bytes;
  ++run;
  calls_.push_back(std::move(call));
}

CallPointer Queue::pop() {
  CallPointer call = std::move(calls_.front());
  calls_.pop_front();
  bytes_ -= call->bytes;
  read_ -= std::min<std::size_t>(read_, 1);
  if (std::exchange(indexed_, 0) > 0) arrays_.clear();
  return call;
}

void Queue::reset() {
  while (!is_empty()) pop();
  cleared.clear();
  close_window();
  run = 0;
}

void Queue::close_window() {
  if (!std::exchange(is_window_, false)) return;
  copies = nb::dict();
  copied_.clear();
}

std::size_t Queue::most_behind() const {
  return is_shared || program_deletes_ ? 1 : std::clamp<std::size_t>(run / 2, 1, kMostBehind);
}

bool Queue::is_window_over() const {
  return most_behind() == 1 || size() >= run / 2 || !calls_.back()->is_repeatable ||
         bytes_ > std::max(kWindowBytes, copied_bytes_ / 2) || Clock::now() > window_end_;
}

bool Queue::clear(std::size_t count, nb::handle substitutes) {
  const Checker checker(substitutes);
  const std::uint64_t first = is_empty() ? 0 : calls_.front()->serial;
  const auto is_intact = [&] { return size() >= count && calls_.front()->serial == first; };
  // From the newest: a call is done, and its lasting results are sound, if that holds for the one that continues it.
  for (std::size_t at = count; at-- > 0;) {
    const CallPointer call = calls_[at];
    const bool is_continued = call->successor != 0 && call->successor - first < count;
    call->is_done |= is_continued;
    if (!checker.read(*call) || !(is_continued || checker.scan_lasting(*call))) return false;
    if (at == 0 && count > 1 && !is_window_) program_deletes_ |= call->has_lost_arguments();
    if (!is_intact()) return true;
  }
  for (; count > 0; --count) cleared.push_back(pop());
  if (is_empty()) close_window();
  return true;
}

bool Queue::advance() {
  const std::size_t length = size();
  if (length <= read_ + 1) return true;
  const Checker checker(copies);
  const bool must_wait = length - 1 - read_ >= most_behind() || !calls_[length - 2]->is_repeatable ||
                         (!is_window_ && bytes_ > kMostQueuedBytes);
  std::size_t count = must_wait ? length - 1 : read_;
  while (count + 1 < size() && checker.is_ready(*CallPointer(calls_[count]))) ++count;
  if (size() != length) return true;
  if (!is_window_ && (must_wait || length > kMostBehind || most_behind() < kMostBehind || Clock::now() >= next_scan_)) {
    if (count > 0) next_scan_ = Clock::now() + kScanInterval;
    return clear(count, copies);
  }
  // From the newest, so that there is one wait.
  for (std::size_t at = count; at-- > read_;) {
    const CallPointer call = calls_[at];
    call->is_done |= call->successor != 0 && call->successor - calls_.front()->serial < count;
    if (!checker.read(*call)) return false;
    if (size() != length) return true;
  }
  read_ = count;
  return true;
}

bool Queue::make_room() {
  if (is_empty()) return true;
  return !(is_window_ ? is_window_over() : bytes_ > kMostOverlappedBytes) || clear_all();
}

bool Queue::clear_if_done() {
  if (is_empty() || (is_window_ && !is_window_over())) return true;
  return !Checker(copies).is_ready(*CallPointer(calls_.back())) || clear_all();
}

bool Queue::before_donating_step(Call& call) {
  Jax& jax = Jax::shared();
  const Step& step = *call.step;
  CallPointer earlier = is_window_ ? latest(&step) : nullptr;
  if (earlier != nullptr && (!call.continues(*earlier) || !earlier->is_repeatable || is_window_over()))
    earlier = nullptr;
  if (earlier == nullptr && !clear_all()) return false;
  if (!step.transient.empty() || !step.clipped.empty() || !step.guarded.empty()) {
    const Checker checker(copies);
    if ((earlier != nullptr && !checker.read(*earlier)) || !checker.sample_arguments(call)) return false;
  }

  // What the earlier call made can be computed again. The rest is copied.
  nb::object others;
  std::size_t bytes = 0;
  for (const std::size_t at : call.donated) {
    const std::optional<std::size_t>& result = step.replaced_by[at];
    if (earlier != nullptr && result && earlier->made[*result] == call.given[at]) continue;
    if (!others.is_valid()) others = nb::list();
    nb::borrow<nb::list>(others).append(nb::handle(call.given[at]));
    bytes += jax.bytes_of(call.given[at]);
  }
  if (!others.is_valid()) return true;
  const nb::object made = jax.copies(others);
  for (std::size_t at = 0; at < nb::len(others); ++at) {
    copies[checked(PyLong_FromVoidPtr(item(others, at)))] = nb::handle(item(made, at));
  }
  copied_.push_back(others);
  if (std::exchange(is_window_, true)) {
    call.bytes += bytes;
  } else {
    copied_bytes_ = bytes;
    window_end_ = Clock::now() +
                  std::min<std::chrono::nanoseconds>(kCostRatio * cost_of_copy(nb::len(others), bytes), kLongestWindow);
  }
  return true;
}

bool Queue::before_donation(const Call& call) {
  for (; indexed_ < size(); ++indexed_) {
    arrays_.insert(calls_[indexed_]->given.begin(), calls_[indexed_]->given.end());
    arrays_.insert(calls_[indexed_]->made.begin(), calls_[indexed_]->made.end());
  }
  const auto is_needed = [&](std::size_t at) { return arrays_.contains(call.given[at]); };
  return std::ranges::none_of(call.donated, is_needed) || clear_all();
}

}  // namespace firstfault::python::jax
