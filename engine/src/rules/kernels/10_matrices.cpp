// Explains a matrix that has no inverse, or no real log-determinant.
#include <algorithm>
#include <cmath>
#include <vector>

#include "rules/rule.h"

namespace firstfault::rules {
namespace {

// Elimination is cubic; beyond this size the general rule answers instead.
constexpr std::int64_t kLargest = 2048;

struct Echelon {
  std::int64_t rank = 0;
  bool negative = false;  // the sign of the determinant
};

Echelon eliminate(const ArrayView& batch, std::int64_t which) {
  const std::int64_t n = batch.shape[batch.rank - 1];
  std::vector<double> a(n * n);
  double largest = 0;
  for (std::int64_t i = 0; i < n * n; ++i) {
    a[i] = batch.at(which * n * n + i);
    largest = std::max(largest, std::abs(a[i]));
  }
  Echelon found;
  for (std::int64_t column = 0; column < n; ++column) {
    const std::int64_t top = found.rank;
    std::int64_t pivot = top;
    for (std::int64_t row = top; row < n; ++row) {
      if (std::abs(a[row * n + column]) > std::abs(a[pivot * n + column])) pivot = row;
    }
    const double head = a[pivot * n + column];
    if (std::abs(head) <= largest * epsilon(batch.dtype) * static_cast<double>(n)) continue;
    if (pivot != top) std::swap_ranges(&a[pivot * n], &a[pivot * n] + n, &a[top * n]);
    found.negative ^= (pivot != top) != (head < 0);
    for (std::int64_t row = top + 1; row < n; ++row) {
      const double factor = a[row * n + column] / head;
      for (std::int64_t k = column; k < n; ++k) a[row * n + k] -= factor * a[top * n + k];
    }
    ++found.rank;
  }
  return found;
}

Message negative_determinant(const Site& site) { return {"rules.domain_negative_determinant", {{"op", site.name()}}}; }

}  // namespace

Answer matrices(const Site& site) {
  // PyTorch's logdet is slogdet, followed by a constant NaN that it selects where the sign is negative.
  if (site.name().ends_with("logdet") && site.is("scalar_tensor where") && site.made_nan()) {
    return negative_determinant(site);
  }
  const bool factor = site.is("solve_triangular triangular_solve cholesky_solve cholesky_inverse lu_solve");
  if (!factor && !site.is("inv inverse solve slogdet logdet")) return std::nullopt;
  const Operand* matrix = site.input("A LU input2");
  if (matrix == nullptr && !site.call().inputs.empty()) matrix = site.call().inputs.data();
  if (matrix == nullptr || site.result() == nullptr || site.stats(*matrix).bad()) return std::nullopt;
  const ArrayView& array = matrix->array;
  if (array.rank < 2 || array.count() == 0) return std::nullopt;
  const std::int64_t n = array.shape[array.rank - 1];
  if (array.shape[array.rank - 2] != n || (!factor && n > kLargest)) return std::nullopt;

  const std::int64_t count = array.count() / (n * n);
  for (std::int64_t which = 0; which < count; ++which) {
    const Message singular{"rules.domain_singular_matrix",
                           {{"op", site.name()}, {"size", n}, {"matrix", when(count > 1, which)}}};
    if (factor) {
      for (std::int64_t i = 0; i < n; ++i) {
        if (array.at((which * n + i) * n + i) == 0) return singular.with({{"zero_entry", i}});
      }
      continue;
    }
    const Echelon found = eliminate(array, which);
    if (found.rank < n) return singular.with({{"rank", found.rank}});
    if (found.negative && site.is("logdet")) return negative_determinant(site);
  }
  return std::nullopt;
}

}  // namespace firstfault::rules
