// Runs the experiments that test a suspect before it is blamed. The integration runs each trial as a replay.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

namespace firstfault {

// Names one bad value in a way that holds from one replay to the next.
using Origin = std::int64_t;

// Replays with these origins made finite, and gives the origin that the walk then finds: none if the symptom is gone.
using SanitizingTrial = std::function<std::optional<Origin>(const std::vector<Origin>& sanitized)>;

// Holds the origin that causes the symptom, and the harmless ones beside it.
struct Isolated {
  Origin origin = 0;
  std::vector<Origin> benign;  // bad values to keep sanitized, so that the origin is seen alone
  bool confirmed = false;      // with them all sanitized, the symptom was gone
};

// Finds the first origin that gives the symptom with no help from the others. The walk follows whole tensors, and one
// tensor can carry both a harmless NaN that is masked later and the harmful one.
Isolated isolate_origin(Origin first, const SanitizingTrial& trial);

enum class Outcome : std::uint8_t { faulty, healthy, unknown };

// Replays with position i of the batch holding sample `rows[i]`. Rows past the batch's end are the spare samples.
using BatchTrial = std::function<Outcome(const std::vector<int>& rows)>;

// Describes the batch to search, and limits the trials.
struct BatchSearch {
  int count = 0;           // samples in the batch
  int spare = 0;           // samples from outside it that may stand in
  std::vector<int> hints;  // rows to try first
  int max_trials = 120;
  bool fails_alone = false;  // one bad sample is enough, as for an exception, so more of the batch may be blamed
};

// Finds the few samples without which the batch is healthy, while the same change to other samples does not help. It is
// empty when the fault belongs to the batch as a whole, or to the weights.
std::vector<int> find_bad_samples(const BatchSearch& search, const BatchTrial& trial);

}  // namespace firstfault
