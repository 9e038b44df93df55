// Decides when an update, or a result, is invalid, and when it only looks odd.
#pragma once

#include <optional>
#include <vector>

#include "aggregate/survey.h"

namespace firstfault::aggregation {

// Returns the problem of a weight that is negative or not finite.
std::optional<Problem> check_weight(double weight);

// Returns the problem of each row. `stats` goes by tensor and then by row, and may be empty where an array is known to
// be valid. Rows that are invalid by themselves are found first, and alone: the others must be checked again without
// them.
std::vector<std::optional<Problem>> check_rows(std::span<const Tensor> tensors, const Table& table,
                                               std::span<const Stats> stats);

// Returns the problem of one tensor. `may_be_infinite` is for a result whose updates held infinities on purpose.
std::optional<Problem> check_tensor(std::span<const Tensor> tensors, std::size_t tensor, const Stats& stats,
                                    bool may_be_infinite);

// Returns whether each tensor is a statistic: by its role or its type, or, with no role, by having the place and the
// values of a normalization layer's in the table's first two rows.
std::vector<bool> find_statistics(std::span<const Tensor> tensors, const Table& table);

// Returns whether a tensor's shape, and its values in the table's first two rows, are those that a variance could have.
bool could_be_variance(const Table& table, std::size_t tensor);

// Finds the updates that lie far from the others.
std::vector<Outlier> find_outliers(std::span<const Tensor> tensors, const Table& table, const Survey& survey,
                                   std::span<const double> weights);

}  // namespace firstfault::aggregation
