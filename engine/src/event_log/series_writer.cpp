// Writes a series into the event log.
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <limits>
#include <stdexcept>
#include <utility>

#include "event_log/series_layout.h"
#include "firstfault/series.h"

namespace firstfault {
namespace {

using event_log::SeriesHeader;
using event_log::StoredRow;

constexpr float kUnknown = std::numeric_limits<float>::quiet_NaN();

float narrow(double value) {
  constexpr double kLargest = std::numeric_limits<float>::max();
  return std::isfinite(value) ? static_cast<float>(std::clamp(value, -kLargest, kLargest)) : kUnknown;
}

std::uint64_t mixed(std::uint64_t digest, float value) {
  digest = (digest ^ std::bit_cast<std::uint32_t>(value)) * 0x9E3779B97F4A7C15U;
  return digest ^ (digest >> 29U);
}

std::span<float> values_of(StoredRow& row, std::size_t layers) {
  return {reinterpret_cast<float*>(&row + 1), kFirstLayer + 2 * layers};
}

}  // namespace

std::size_t most_layers(std::size_t slot) {
  return slot < event_log::kSlots.size() ? event_log::layers_in(event_log::kSlots.at(slot)) : 0;
}

SeriesWriter::SeriesWriter(EventLogWriter& log, std::size_t slot, std::vector<std::uint32_t> layer_of)
    : pace_(log.pace()), layer_of_(std::move(layer_of)) {
  if (log.history().empty() || most_layers(slot) == 0) return;
  const std::size_t layers = layer_of_.empty() ? 0 : std::size_t{std::ranges::max(layer_of_)} + 1;
  if (layers > most_layers(slot)) throw std::invalid_argument("too many layers for this slot");
  room_ = log.history().subspan(event_log::kSlots.at(slot).offset, event_log::kSlots.at(slot).size);
  squares_.resize(layers);
  weights_.assign(layers, kUnknown);
  rows_claimed_ = event_log::SeriesLayout(room_.size(), layers).ring_offset;
  if (claim(marks_claimed_, sizeof(SeriesHeader))) reinterpret_cast<SeriesHeader*>(room_.data())->layers = layers;
}

// The history is a hole in the file, so that a short run takes little space. The kernel makes the first store to each
// page, because on a full disk it gets an error where ours would get SIGBUS.
bool SeriesWriter::claim(std::size_t& claimed, std::size_t end) {
  constexpr std::size_t kPage = 4096;
  while (claimed < end) {
    std::byte* place = &room_[claimed];
    if (syscall(SYS_getcpu, place, nullptr, nullptr) != 0) {
      room_ = {};
      return false;
    }
    std::memset(place, 0, sizeof(unsigned));
    claimed += kPage - reinterpret_cast<std::uintptr_t>(place) % kPage;
  }
  return true;
}

void SeriesWriter::add(const Observation& observation, std::span<const double> norms) {
  time_step();
  if (room_.empty() || count_ == event_log::kMostUpdates) return;
  const std::size_t layers = squares_.size();
  const event_log::SeriesLayout layout(room_.size(), layers);
  const std::size_t last_row =
      count_ < event_log::kLatest ? layout.latest(count_) : layout.row(count_ - event_log::kLatest);
  if (!claim(marks_claimed_, layout.mark(count_) + sizeof(event_log::StoredMark))) return;
  if (!claim(rows_claimed_, last_row + layout.row_bytes)) return;
  const auto row_at = [&](std::size_t offset) -> StoredRow& { return *reinterpret_cast<StoredRow*>(&room_[offset]); };
  const auto step = static_cast<std::uint32_t>(observation.step);

  StoredRow& latest = row_at(layout.latest(count_));
  latest = {step, step};
  measure(observation, norms, values_of(latest, layers));
  *reinterpret_cast<event_log::StoredMark*>(&room_[layout.mark(count_)]) = {step,
                                                                            static_cast<std::uint32_t>(digest_ >> 32U)};
  if (count_ >= event_log::kLatest) {
    const std::uint64_t position = count_ - event_log::kLatest;
    StoredRow& leaving = row_at(layout.latest(position));
    StoredRow& row = row_at(layout.row(position));
    if (position == 0 || layout.row(position - 1) != layout.row(position)) {
      std::memcpy(&row, &leaving, layout.row_bytes);
    } else {
      row.last_step = leaving.last_step;
      const std::span<float> values = values_of(row, layers);
      std::ranges::transform(values, values_of(leaving, layers), values.begin(),
                             [](float one, float other) { return other > one || std::isnan(one) ? other : one; });
    }
  }
  std::atomic_ref(reinterpret_cast<SeriesHeader*>(room_.data())->count).store(++count_, std::memory_order_release);
}

void SeriesWriter::time_step() {
  const auto now = std::chrono::steady_clock::now();
  if (const auto before = std::exchange(last_, now)) {
    ++pace_[event_log::pace_bin(static_cast<std::uint64_t>(std::chrono::nanoseconds(now - *before).count()))];
  }
}

void SeriesWriter::weigh(std::span<const double> norms) {
  if (!room_.empty()) by_layer(norms, weights_);
}

void SeriesWriter::measure(const Observation& observation, std::span<const double> norms, std::span<float> values) {
  values[kLoss] = narrow(observation.loss);
  values[kLearningRate] = narrow(observation.learning_rate);
  values[kGradientNorm] = narrow(by_layer(norms, values.subspan(kFirstLayer, squares_.size())));
  values[kInputScale] = narrow(observation.input_scale);
  std::ranges::copy(weights_, values.last(weights_.size()).begin());
  std::ranges::fill(weights_, kUnknown);
  digest_ = mixed(mixed(digest_, values[kLoss]), values[kLearningRate]);
}

// Also takes the norms into the digest, and returns the norm of them all.
double SeriesWriter::by_layer(std::span<const double> norms, std::span<float> layers) {
  double total = norms.empty() ? Observation::kUnknown : 0;
  std::ranges::fill(squares_, total);
  for (std::size_t at = 0; at < norms.size(); ++at) {
    total += norms[at] * norms[at];
    if (at < layer_of_.size()) squares_[layer_of_[at]] += norms[at] * norms[at];
    digest_ = mixed(digest_, narrow(norms[at]));
  }
  std::ranges::transform(squares_, layers.begin(), [](double squares) { return narrow(std::sqrt(squares)); });
  return std::sqrt(total);
}

}  // namespace firstfault
