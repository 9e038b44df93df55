// Tells statistics from parameters, by name or by place and values.
#include <algorithm>

#include "aggregate/validate.h"
#include "firstfault/state.h"
#include "state/names.h"

namespace firstfault::aggregation {

TensorRole role_from_name(std::string_view name) {
  if (role_of(name) != Role::ordinary) return TensorRole::variance;
  return state::is_statistic(name) ? TensorRole::statistic : TensorRole::parameter;
}

bool could_be_variance(const Table& table, std::size_t tensor) {
  const ArrayView& array = table.at(tensor);
  const auto axes = std::count_if(&array.shape[0], &array.shape[0] + array.rank, [](auto size) { return size > 1; });
  if (!is_float(array.dtype) || axes > 1) return false;
  for (std::size_t row = 0; row < std::min<std::size_t>(table.rows(), 2); ++row) {
    const Stats stats = scan(table.at(tensor, row));
    if (stats.bad() || !(stats.min >= 0 && stats.max > 0)) return false;
  }
  return true;
}

// PyTorch and Keras both list a normalization layer as scale, shift, mean and variance, all of one length. PyTorch
// adds a counter, and may leave out the first two.
std::vector<bool> find_statistics(std::span<const Tensor> tensors, const Table& table) {
  std::vector<bool> found(tensors.size());
  const auto unknown = [&](std::size_t tensor) { return tensors[tensor].role == TensorRole::unknown; };
  const auto length = [&](std::size_t tensor) -> std::int64_t {
    const bool vector = tensor < tensors.size() && table.at(tensor).rank == 1 && is_float(table.at(tensor).dtype);
    return vector ? table.at(tensor).count() : 0;
  };
  bool has_layers = false;
  for (std::size_t tensor = 0; tensor < tensors.size(); ++tensor) {
    const TensorRole role = tensors[tensor].role;
    found[tensor] = role == TensorRole::statistic || role == TensorRole::variance || !is_float(table.at(tensor).dtype);
    has_layers |= table.at(tensor).rank > 1;
  }
  std::size_t run = 0;
  for (std::size_t tensor = 0; tensor < tensors.size(); ++tensor) {
    run = tensor > 0 && length(tensor) == length(tensor - 1) ? run + 1 : 1;
    if (length(tensor) == 0 || length(tensor) == length(tensor + 1) || !unknown(tensor)) continue;
    const bool single_follows = tensor + 1 < tensors.size() && table.at(tensor + 1).count() == 1;
    const bool counted = single_follows && !is_float(table.at(tensor + 1).dtype);
    if (!(counted ? run >= 2 : run >= 4 && has_layers) || !could_be_variance(table, tensor)) continue;
    found[tensor] = true;
    if (unknown(tensor - 1)) found[tensor - 1] = true;
    if (single_follows && unknown(tensor + 1)) found[tensor + 1] = true;
  }
  return found;
}

}  // namespace firstfault::aggregation
