// Finds where the numbers of two runs of one model first differ.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "firstfault/series.h"

namespace firstfault {

// Holds a range of steps, with both ends included.
struct StepRange {
  std::uint32_t first = 0;
  std::uint32_t last = 0;
};

// Holds one quantity in both runs.
struct Contrast {
  StepRange steps;
  float a = 0;
  float b = 0;
};

// Says what sets a layer apart from the others.
enum class Clue : std::uint8_t {
  kOnlyWeights,    // no other layer's weights differ
  kFirstGradient,  // the losses agree, and it is the first in the backward pass whose gradient differs
  kMostWeights,
  kMostGradient,
};

// Names the layer in which the runs seem to differ first.
struct Suspect {
  std::size_t layer = 0;
  Clue clue = Clue::kMostGradient;
  Contrast norms;
};

// Says when and how two runs first differ.
struct FirstDifference {
  std::uint64_t agreed = 0;        // updates that are known to be the same in both
  std::optional<StepRange> steps;  // the first difference lies here; nothing if none was seen
  std::optional<Suspect> suspect;  // compared over `norms.steps`, which may be wider
  std::optional<Contrast> loss;    // these three, where they differ at the difference
  std::optional<Contrast> learning_rate;
  std::optional<Contrast> input_scale;
  bool rounding = false;             // every value is then still within 1e-4 of the other run's
  std::optional<StepRange> visible;  // where the loss or the gradient norm first differs by more than 1%
};

// Compares two runs' series. Layers are compared only if `same_layers`, and the series have as many.
FirstDifference find_first_difference(const Series& a, const Series& b, bool same_layers);

}  // namespace firstfault
