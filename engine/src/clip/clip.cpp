#include "firstfault/clip.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <stdexcept>
#include <string>
#include <vector>

#include "clip/kernel.h"
#include "scan/pieces.h"
#include "scan/wide_sum.h"
#include "simd/dispatch.h"

namespace firstfault {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Throws for what the work, which may run on other threads, could not do.
const ClipKernel* kernels_for(std::span<const ArrayView> arrays) {
  for (const ArrayView& array : arrays) {
    if (!is_float(array.dtype)) throw std::invalid_argument("cannot clip " + std::string(info(array.dtype).name));
  }
  return with_isa([](auto isa) { return clip_kernels<isa()>(); });
}

void require_order(double p) {
  if (std::isnan(p)) throw std::invalid_argument("norm_type must not be NaN");
}

// Reduces the arrays. `run(array, kernel, data, count)` gives the Part of one run. Returns each array's merged Part.
template <class Part, class Run>
std::vector<Part> reduce_runs(std::span<const ArrayView> arrays, unsigned threads, Run run) {
  const ClipKernel* kernels = kernels_for(arrays);
  std::vector<Part> parts(arrays.size());
  reduce_pieces<Part>(
      arrays, threads,
      [&](std::size_t array, const Layout& layout, std::int64_t begin, std::int64_t end) {
        Part part;
        layout.read(begin, end, [&](const std::byte* data, std::int64_t count) {
          part.merge(run(array, kernels[static_cast<int>(layout.dtype())], data, count));
        });
        return part;
      },
      [&](std::size_t array, const Layout&, const Part& part) { parts[array] = part; });
  return parts;
}

WideSum sum_of(double term) {
  WideSum sum;
  sum.add(term);
  return sum;
}

struct Extent {
  Sizes sizes{kInfinity, 0};

  void merge(const Extent& other) {
    sizes.least = std::min(sizes.least, other.sizes.least);
    if (other.sizes.greatest > sizes.greatest || std::isnan(other.sizes.greatest))
      sizes.greatest = other.sizes.greatest;
  }
};

// Returns (size / pivot)^p. With a small p, a ratio far too small for a double still counts.
double relative_power(Magnitude size, Magnitude pivot, double p) {
  if (size.fraction() == 0) return 0;
  const double ratio = size.fraction() / pivot.fraction();
  const std::int64_t shift = size.exponent() - pivot.exponent();
  if (std::abs(shift) < 1000) return std::pow(std::ldexp(ratio, static_cast<int>(shift)), p);
  return std::exp2(p * (std::log2(ratio) + static_cast<double>(shift)));
}

double relative_power(double size, double pivot, double p) {
  if (size == 0) return 0;
  if (p == 0) return 1;
  const double ratio = size / pivot;
  return std::isnormal(ratio) ? std::pow(ratio, p) : relative_power(Magnitude(size), Magnitude(pivot), p);
}

WideSum sum_relative_powers(const ClipKernel& kernel, const std::byte* data, std::int64_t count, std::size_t item_size,
                            double pivot, double p) {
  constexpr std::int64_t kBatch = 512;
  std::array<double, kBatch> sizes;
  WideSum sum;
  for (std::int64_t done = 0; done < count; done += kBatch) {
    const std::int64_t batch = std::min(kBatch, count - done);
    kernel.copy_sizes(data + done * item_size, batch, sizes.data());
    for (std::int64_t i = 0; i < batch; ++i) sum.add(relative_power(sizes[i], pivot, p));
  }
  return sum;
}

double repeats(const ArrayView& array) { return static_cast<double>(Layout(array).repeats()); }

// Computes norms in two passes. The first finds the value with the greatest power, and the second divides all by it, so
// that every term is at most 1 and their sum at least 1.
void norms_by_pivot(std::span<const ArrayView> arrays, double p, std::span<Magnitude> norms, unsigned threads) {
  const auto extents = reduce_runs<Extent>(
      arrays, threads, [](std::size_t, const ClipKernel& kernel, const std::byte* data, std::int64_t count) {
        return Extent{kernel.sizes(data, count)};
      });
  std::vector<ArrayView> open;
  std::vector<std::size_t> places;
  std::vector<double> pivots;
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    const auto [least, greatest] = extents[i].sizes;
    const double pivot = p < 0 && std::isfinite(greatest) ? std::min(least, greatest) : greatest;
    norms[i] = Magnitude(pivot);
    if (pivot == 0 || !std::isfinite(pivot) || std::isinf(p)) continue;
    open.push_back(arrays[i]);
    places.push_back(i);
    pivots.push_back(pivot);
  }
  const auto sums = reduce_runs<WideSum>(
      open, threads, [&](std::size_t i, const ClipKernel& kernel, const std::byte* data, std::int64_t count) {
        return sum_relative_powers(kernel, data, count, info(open[i].dtype).size, pivots[i], p);
      });
  for (std::size_t i = 0; i < open.size(); ++i) {
    const double sum = sums[i].scaled() * repeats(open[i]);
    norms[places[i]] = p == 0 ? Magnitude(sum) : Magnitude::from_powers(Magnitude(pivots[i]), sum, p);
  }
}

// Each multiplication shrinks the value, so no step overflows, and none underflows unless the result does.
SplitFactor split(Magnitude factor, DType dtype) {
  const std::int64_t step = dtype == DType::float64 ? -1000 : -120;
  SplitFactor result{{factor.fraction(), 1, 1}};
  std::int64_t left = factor.exponent();
  for (double& part : result.parts) {
    const std::int64_t taken = std::max(left, step);
    part = std::ldexp(part, static_cast<int>(taken));
    left -= taken;
  }
  return result;
}

}  // namespace

void p_norms(std::span<const ArrayView> arrays, double p, std::span<Magnitude> norms, unsigned threads) {
  require_order(p);
  if (arrays.size() != norms.size()) throw std::invalid_argument("there must be one norm for each array");
  const DefaultFloatMode mode;
  if (p != 1 && p != 2) return norms_by_pivot(arrays, p, norms, threads);
  const auto sums = reduce_runs<WideSum>(
      arrays, threads, [p](std::size_t, const ClipKernel& kernel, const std::byte* data, std::int64_t count) {
        return sum_of(p == 2 ? kernel.sum_squares(data, count) : kernel.sum_sizes(data, count));
      });
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    const double sum = sums[i].scaled() * repeats(arrays[i]);
    const bool underflowed = arrays[i].dtype == DType::float64 && sum < 0x1p-900;
    if (std::isfinite(sum) && !underflowed) {
      norms[i] = Magnitude(p == 2 ? std::sqrt(sum) : sum);
    } else {
      norms_by_pivot(arrays.subspan(i, 1), p, norms.subspan(i, 1), threads);
    }
  }
}

Magnitude total_norm(std::span<const Magnitude> norms, double p) {
  require_order(p);
  if (norms.empty()) return {};
  const DefaultFloatMode mode;
  double fractions = 0;
  for (const Magnitude& norm : norms) fractions += norm.fraction();
  if (!std::isfinite(fractions)) return Magnitude(fractions);
  if (p == 0) {
    return Magnitude(static_cast<double>(std::ranges::count_if(norms, [](auto norm) { return norm.fraction() != 0; })));
  }
  const auto [least, greatest] = std::minmax_element(norms.begin(), norms.end());
  const Magnitude pivot = p < 0 ? *least : *greatest;
  if (std::isinf(p) || pivot.fraction() == 0) return pivot;
  WideSum sum;
  for (const Magnitude& norm : norms) sum.add(relative_power(norm, pivot, p));
  return Magnitude::from_powers(pivot, sum.scaled(), p);
}

std::optional<Magnitude> clip_factor(Magnitude norm, double max_norm) {
  const DefaultFloatMode mode;
  if (!(max_norm >= 0)) throw std::invalid_argument("max_norm must be 0 or more");
  const Magnitude limit(max_norm);
  if (!norm.finite() || !limit.finite() || !(limit < norm)) return std::nullopt;
  return Magnitude(limit.fraction() / norm.fraction(), limit.exponent() - norm.exponent());
}

void scale(std::span<const ArrayView> arrays, Magnitude factor, unsigned threads) {
  if (!factor.finite() || factor.fraction() < 0 || Magnitude(1) < factor) {
    throw std::invalid_argument("the factor must be from 0 to 1");
  }
  struct Nothing {
    void merge(Nothing /*other*/) {}
  };
  const ClipKernel* kernels = kernels_for(arrays);
  reduce_pieces<Nothing>(
      arrays, threads,
      [&](std::size_t, const Layout& layout, std::int64_t begin, std::int64_t end) {
        const SplitFactor parts = split(factor, layout.dtype());
        const auto kernel = kernels[static_cast<int>(layout.dtype())].scale;
        layout.update(begin, end, [&](std::byte* data, std::int64_t count) { kernel(data, count, parts); });
        return Nothing{};
      },
      [](auto&&...) {});
}

Magnitude clip_norm(std::span<const ArrayView> arrays, double max_norm, double p, unsigned threads) {
  std::vector<ArrayView> filled(arrays.begin(), arrays.end());
  std::erase_if(filled, [](const ArrayView& array) { return array.count() == 0; });
  std::vector<Magnitude> norms(filled.size());
  p_norms(filled, p, norms, threads);
  const Magnitude norm = total_norm(norms, p);
  std::ranges::reverse(filled);  // the last to be read are still in the cache
  if (const auto factor = clip_factor(norm, max_norm)) scale(filled, *factor, threads);
  return norm;
}

}  // namespace firstfault
