// Implements the loops over rows. Sums are kept in doubles, with shares that add up to less than 1, so that none can
// overflow. Narrower types then round to the right value by themselves; a float64 result is held between its column's
// least and greatest value.
#include "aggregate/kernel.h"
#include "simd/formats.h"

namespace firstfault::aggregation {
namespace {

constexpr std::size_t kDoubles = kWidth / sizeof(double);
constexpr std::size_t kCacheLine = 64;

template <class F>
constexpr bool kIsDouble = F::kSize == sizeof(double);

FIRSTFAULT_INLINE Doubles get(const double* values) {
  return load<Doubles>(reinterpret_cast<const std::byte*>(values));
}
FIRSTFAULT_INLINE void put(double* values, Doubles v) { store(reinterpret_cast<std::byte*>(values), v); }

// The place may lie past the end of the array, where a pointer may not.
FIRSTFAULT_INLINE void prefetch(const std::byte* data, std::size_t ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(data) + ahead));
}

// A NaN stays one, and so does the sign of a zero.
template <class V>
FIRSTFAULT_INLINE V held(V value, V low, V high) {
  return greater(low, lesser(high, value));
}

// Out of line: GCC 12 keeps a vector in memory all through its loop if it sees it taken apart afterwards.
template <class F>
[[gnu::noinline]] double sum_lanes(typename F::Reals v) {
  return sum_of<typename F::Real>(v);
}

// Does as `as_doubles`, for the vector that was read at `data`. Converting from memory saves a shuffle.
template <class F, class Body>
FIRSTFAULT_INLINE void reread_as_doubles([[maybe_unused]] const std::byte* data, typename F::Reals v, Body body) {
#if defined(FIRSTFAULT_AVX2)
  if constexpr (std::is_same_v<F, Float32>) {
    body(Doubles(_mm256_cvtps_pd(load<__m128>(data))), 0);
    return body(Doubles(_mm256_cvtps_pd(load<__m128>(data + kWidth / 2))), 1);
  }
#endif
  as_doubles(v, body);
}

template <class F>
void widen(const std::byte* row, std::size_t count, double* values) {
  for (std::size_t at = 0; at < count; at += F::kLanes) {
    as_doubles(F::read(row + at * F::kSize), [&](Doubles part, int half) { put(values + at + half * kDoubles, part); });
  }
}

template <class F>
bool narrow(const double* values, std::size_t count, std::byte* row) {
  using Reals = typename F::Reals;
  Words zeros{};
  for (std::size_t at = 0; at < count; at += F::kLanes) {
    using Wide = Vector<double, F::kLanes * sizeof(double)>;
    Reals v = __builtin_convertvector(load<Wide>(reinterpret_cast<const std::byte*>(values + at)), Reals);
    if constexpr (F::kSize < 4 && !std::is_same_v<F, BFloat16>) {
      // The number after the type's largest has the bits of its Inf, or of NaN if it has no Inf.
      const Reals beyond = Reals{} + (std::is_same_v<F, Float8E4M3> ? 480.0F : 65536.0F);
      v = greater(lesser(v, beyond), -beyond);
    }
    F::write(row + at * F::kSize, v);
    zeros |= bits_as<Words>(F::read(row + at * F::kSize) * 0);
  }
  return sum_lanes<F>(bits_as<Reals>(zeros)) == 0;
}

template <class F, std::size_t size>
FIRSTFAULT_INLINE void add_rows(const std::byte* const* data, const std::byte* previous, const double* shares,
                                std::size_t count, double* sums, double* ring, const std::byte* result) {
  using Reals = typename F::Reals;
  const std::byte* rows[size];
  Doubles share[size];
  Reals gaps[size]{};
#pragma GCC unroll 8
  for (std::size_t i = 0; i < size; ++i) {
    rows[i] = data[i];
    share[i] = Doubles{} + shares[i];
  }
  const auto add_vector = [&](std::size_t offset) FIRSTFAULT_INLINE_LAMBDA {
    double* place = sums + offset / F::kSize;
    Doubles sum[2]{get(place), get(place + F::kLanes - kDoubles)};
    Reals last = F::read(previous + offset);
#pragma GCC unroll 8
    for (std::size_t i = 0; i < size; ++i) {
      const Reals v = F::read(rows[i] + offset);
      gaps[i] += (v - last) * (v - last);
      last = v;
      reread_as_doubles<F>(rows[i] + offset, v,
                           [&](Doubles part, int half) FIRSTFAULT_INLINE_LAMBDA { sum[half] += part * share[i]; });
    }
    put(place, sum[0]);
    if constexpr (!kIsDouble<F>) put(place + kDoubles, sum[1]);
  };
  for (std::size_t line = 0; line < count * F::kSize; line += kCacheLine) {
#pragma GCC unroll 8
    for (std::size_t i = 0; i < size; ++i) prefetch(rows[i], line + 16 * kCacheLine);
    if (result != nullptr) prefetch(result, line);
#pragma GCC unroll 2
    for (std::size_t offset = 0; offset < kCacheLine; offset += F::kStep) add_vector(line + offset);
  }
#pragma GCC unroll 8
  for (std::size_t i = 0; i < size; ++i) ring[i] += sum_lanes<F>(gaps[i]);
}

template <class F>
void mean(Rows rows, const double* shares, double total, double* values, double* ring, const std::byte* result) {
#pragma GCC unroll 4
  for (std::size_t at = 0; at < rows.count; at += kDoubles) put(values + at, -Doubles{});
  const auto before = [&](std::size_t i) { return rows.data[(i == 0 ? rows.size : i) - 1]; };
  // Memory gives most to eight rows at once. More would push each other out of the first-level cache.
  std::size_t i = 0;
  const auto add_by = [&]<std::size_t size>(std::integral_constant<std::size_t, size>) FIRSTFAULT_INLINE_LAMBDA {
    for (; i + size <= rows.size; i += size) {
      add_rows<F, size>(rows.data + i, before(i), shares + i, rows.count, values, ring + i,
                        i + size == rows.size ? result : nullptr);
    }
  };
  add_by(std::integral_constant<std::size_t, 8>{});
  add_by(std::integral_constant<std::size_t, 3>{});
  add_by(std::integral_constant<std::size_t, 1>{});
  const double reciprocal = 1 / total;
#pragma GCC unroll 4
  for (std::size_t at = 0; at < rows.count; at += kDoubles) {
    // The reciprocal's rounding is lost in that of a narrower type.
    Doubles result = kIsDouble<F> ? get(values + at) / total : get(values + at) * reciprocal;
    if constexpr (kIsDouble<F>) {
      Doubles low = F::read(rows.data[0] + at * F::kSize), high = low;
      for (i = 1; i < rows.size; ++i) {
        low = lesser(F::read(rows.data[i] + at * F::kSize), low);
        high = greater(F::read(rows.data[i] + at * F::kSize), high);
      }
      result = held(result, low, high);
    }
    put(values + at, result);
  }
}

template <class Reals, std::size_t line>
void sort_columns(const Network& network, std::byte* room) {
  for (const Comparator *pair = network.comparators, *end = pair + network.size; pair != end; ++pair) {
    std::byte* low = room + pair->low * line;
    std::byte* high = room + pair->high * line;
#pragma GCC unroll 8
    for (std::size_t offset = 0; offset < line; offset += kWidth) {
      const auto a = load<Reals>(low + offset), b = load<Reals>(high + offset);
      store(low + offset, lesser(a, b));
      store(high + offset, greater(b, a));
    }
  }
}

template <class F>
void middle(Rows rows, const Network& network, std::byte* room, double* values) {
  using Reals = typename F::Reals;
  constexpr std::size_t kLine = kGrain * sizeof(typename F::Real);
  const std::byte* kept = room + network.first * kLine;
  for (std::size_t at = 0; at < rows.count; at += kGrain) {
    for (std::size_t i = 0; i < rows.size; ++i) {
      const std::byte* row = rows.data[i] + at * F::kSize;
      // The next block comes from memory while this one is sorted.
      for (std::size_t offset = 0; offset < kGrain * F::kSize; offset += kCacheLine) {
        prefetch(row, rows.count * F::kSize + offset);
      }
#pragma GCC unroll 8
      for (std::size_t v = 0; v < kGrain / F::kLanes; ++v) {
        store(room + i * kLine + v * kWidth, F::read(row + v * F::kStep));
      }
    }
    sort_columns<Reals, kLine>(network, room);
    for (std::size_t v = 0; v < kGrain / F::kLanes; ++v) {
      const auto ranked = [&](std::size_t rank) { return load<Reals>(kept + rank * kLine + v * kWidth); };
      Doubles sum[2]{-Doubles{}, -Doubles{}};
      for (std::size_t rank = 0; rank < network.kept; ++rank) {
        as_doubles(ranked(rank), [&](Doubles part, int half) { sum[half] += part * network.share; });
      }
      double* out = values + at + v * F::kLanes;
      if constexpr (kIsDouble<F>) {
        put(out, held(sum[0] / network.total, ranked(0), ranked(network.kept - 1)));
      } else {
        put(out, sum[0] / network.total);
        put(out + kDoubles, sum[1] / network.total);
      }
    }
  }
}

// Two sums for each pair, whatever `size` is: equal rows must get equal gaps.
template <class F, std::size_t size>
FIRSTFAULT_INLINE void gaps_to(const std::byte* row, const std::byte* const* others, std::size_t count, double* gaps) {
  using Reals = typename F::Reals;
  Reals sums[size][2]{};
  for (std::size_t offset = 0; offset < count * F::kSize; offset += 2 * F::kStep) {
    Reals a[2], b[2];
    prefetch_ahead<1>(row + offset);
    read_two<F>(row + offset, a[0], a[1]);
#pragma GCC unroll 4
    for (std::size_t i = 0; i < size; ++i) {
      read_two<F>(others[i] + offset, b[0], b[1]);
      sums[i][0] += (a[0] - b[0]) * (a[0] - b[0]);
      sums[i][1] += (a[1] - b[1]) * (a[1] - b[1]);
    }
  }
#pragma GCC unroll 4
  for (std::size_t i = 0; i < size; ++i) gaps[i] = sum_lanes<F>(sums[i][0] + sums[i][1]);
}

template <class F>
void rough_gaps(const std::byte* row, Rows others, double* gaps) {
  std::size_t i = 0;
  for (; i + 4 <= others.size; i += 4) gaps_to<F, 4>(row, others.data + i, others.count, gaps + i);
  for (; i + 2 <= others.size; i += 2) gaps_to<F, 2>(row, others.data + i, others.count, gaps + i);
  if (i < others.size) gaps_to<F, 1>(row, others.data + i, others.count, gaps + i);
}

template <class F>
void blend(const std::byte* row, std::size_t count, double keep, double take, double* mean) {
  for (std::size_t at = 0; at < count; at += F::kLanes) {
    as_doubles(F::read(row + at * F::kSize), [&](Doubles part, int half) {
      double* place = mean + at + half * kDoubles;
      const Doubles old = get(place);
      put(place, held(old * keep + part * take, lesser(old, part), greater(old, part)));
    });
  }
}

template <class F>
struct Kernel {
  static constexpr RowKernel kEntry{widen<F>, narrow<F>, mean<F>, middle<F>, rough_gaps<F>, blend<F>};
};

}  // namespace

template <Isa isa>
const RowKernel* row_kernels() {
  return kPerFloatType<RowKernel, Kernel>;
}
template const RowKernel* row_kernels<kBuild>();

}  // namespace firstfault::aggregation
