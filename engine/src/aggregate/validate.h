// When an update, or a result, is invalid, and when it only looks odd.
#pragma once

#include <optional>
#include <vector>

#include "aggregate/survey.h"

namespace firstfault::aggregation {

std::optional<Problem> judge_weight(double weight);

// The problem of each row. `stats` goes by tensor and then by row, and may be empty where an array is known to be
// valid. Rows that are invalid by themselves are found first, and alone: the others are to be judged without them.
std::vector<std::optional<Problem>> judge_rows(std::span<const Tensor> tensors, const Table& table,
                                               std::span<const Stats> stats);

// `may_be_infinite` is for a result whose updates held infinities on purpose.
std::optional<Problem> judge_result(std::span<const Tensor> tensors, std::size_t tensor, const Stats& stats,
                                    bool may_be_infinite);

// Whether each tensor is a statistic: by its role or its type, or, with no role, by having the place and the values
// of a normalization layer's in the table's first two rows.
std::vector<bool> find_statistics(std::span<const Tensor> tensors, const Table& table);

// Whether a tensor's shape, and its values in the table's first two rows, are those that a variance could have.
bool could_be_variance(const Table& table, std::size_t tensor);

std::vector<Outlier> find_outliers(std::span<const Tensor> tensors, const Table& table, const Survey& survey,
                                   std::span<const double> weights);

}  // namespace firstfault::aggregation
