#include "aggregate/rule.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "aggregate/integers.h"

namespace firstfault::aggregation {
namespace {

// Builds Batcher's merge exchange, which sorts any number of values.
std::vector<Comparator> sorting_network(std::uint32_t size) {
  std::vector<Comparator> network;
  const std::uint32_t top = std::bit_ceil(size) / 2;
  for (std::uint32_t bit = top; bit > 0; bit /= 2) {
    std::uint32_t distance = bit, side = 0;
    for (std::uint32_t span = top; span >= bit; span /= 2) {
      for (std::uint32_t i = 0; i + distance < size; ++i) {
        if ((i & bit) == side) network.push_back({i, i + distance});
      }
      distance = span - bit;
      side = bit;
    }
  }
  return network;
}

// Drops the comparators that no rank from `cut` to `size - cut` depends on.
std::vector<Comparator> pruned(const std::vector<Comparator>& network, std::size_t size, std::size_t cut) {
  std::vector<bool> needed(size);
  for (std::size_t rank = cut; rank < size - cut; ++rank) needed[rank] = true;
  std::vector<Comparator> kept;
  for (auto pair = network.rbegin(); pair != network.rend(); ++pair) {
    if (!needed[pair->low] && !needed[pair->high]) continue;
    needed[pair->low] = needed[pair->high] = true;
    kept.push_back(*pair);
  }
  std::ranges::reverse(kept);
  return kept;
}

}  // namespace

Rule Rule::mean(std::span<const double> weights) {
  // Scaling by powers of two keeps whole weights exact.
  int exponent = std::ilogb(std::ranges::max(weights));
  double sum = 0;
  for (const double weight : weights) sum += std::ldexp(weight, -exponent);
  exponent += std::ilogb(sum) + 1;
  Rule rule;
  for (std::size_t row = 0; row < weights.size(); ++row) {
    const double share = std::ldexp(weights[row], -exponent);
    if (share == 0) continue;
    rule.members_.push_back(row);
    rule.total_ += rule.shares_.emplace_back(share);
    rule.whole_total_ += rule.whole_shares_.emplace_back(std::llround(std::ldexp(share, 62)));
  }
  return rule;
}

Rule Rule::trimmed(std::size_t rows, std::size_t cut) {
  Rule rule = mean(std::vector<double>(rows - 2 * cut, 1));
  rule.cut_ = cut;
  if (cut > 0) rule.network_ = pruned(sorting_network(static_cast<std::uint32_t>(rows)), rows, cut);
  return rule;
}

void measure_ring(const Block& block, double* ring) {
  const Rows& rows = block.rows;
  const RowKernel& kernel = block.kernel();
  for (std::size_t row = 0; row < rows.size; ++row) {
    double gap = 0;
    kernel.rough_gaps(rows.data[row], {rows.data + (row == 0 ? rows.size : row) - 1, 1, rows.count}, &gap);
    ring[row] += gap;
  }
}

void Rule::apply(const Block& block, double* ring, const std::byte* result) const {
  Scratch& scratch = block.scratch;
  const bool fused = cut_ == 0 && members_.size() == block.rows.size;
  if (ring != nullptr && !fused) measure_ring(block, ring);
  if (cut_ > 0) {
    scratch.lines.resize(block.rows.size);
    const Network network{network_.data(), network_.size(), cut_, members_.size(), shares_.front(), total_};
    return block.kernel().middle(block.rows, network, reinterpret_cast<std::byte*>(scratch.lines.data()),
                                 scratch.values.data());
  }
  scratch.rows.clear();
  for (const std::size_t row : members_) scratch.rows.push_back(block.rows.data[row]);
  scratch.gaps.resize(members_.size());
  block.kernel().mean({scratch.rows.data(), members_.size(), block.rows.count}, shares_.data(), total_,
                      scratch.values.data(), ring != nullptr && fused ? ring : scratch.gaps.data(), result);
}

bool Rule::write(const Block& block, const ArrayView& result, double* ring) const {
  if (!is_float(block.dtype)) {
    write_integers(block, block.place(result));
    return true;
  }
  apply(block, ring, block.place(result));
  return block.narrow(block.scratch.values, block.place(result));
}

void Rule::write_integers(const Block& block, std::byte* to) const {
  const std::span rows(block.rows.data, block.rows.size);
  // Most large integer tensors are indices and masks, which no client changes.
  if (std::ranges::all_of(rows, [&](const std::byte* row) { return std::memcmp(row, rows[0], block.bytes()) == 0; })) {
    std::memcpy(to, rows[0], block.bytes());
    return;
  }
  std::vector<std::int64_t> column(rows.size());
  for (std::size_t at = 0; at < block.count; ++at) {
    for (std::size_t row = 0; row < rows.size(); ++row) column[row] = read_integer(block.dtype, rows[row], at);
    if (cut_ > 0) std::ranges::sort(column);
    __int128_t sum = 0;
    for (std::size_t i = 0; i < members_.size(); ++i) sum += __int128_t{whole_shares_[i]} * column[cut_ + members_[i]];
    write_integer(block.dtype, to, at, static_cast<std::int64_t>(rounded(0, sum, whole_total_)));
  }
}

}  // namespace firstfault::aggregation
