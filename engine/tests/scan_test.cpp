#include "firstfault/scan.h"

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cfenv>
#include <cfloat>

#include "check.h"
#include "samples.h"

using namespace firstfault;
using namespace samples;

namespace {

Stats reference(const ArrayView& array) {
  Stats stats{.count = array.count()};
  long double squares = 0;
  for (std::int64_t i = 0; i < stats.count; ++i) {
    const double value = array.at(i);
    if (std::isfinite(value)) {
      stats.min = std::fmin(stats.min, value);
      stats.max = std::fmax(stats.max, value);
      squares += static_cast<long double>(value) * value;
      continue;
    }
    if (!stats.bad()) stats.first_bad = i;
    ++(std::isnan(value) ? stats.nan : stats.inf);
    stats.negative_inf += value < 0 ? 1 : 0;
  }
  stats.norm = static_cast<double>(std::min<long double>(std::sqrt(squares), DBL_MAX));
  return stats;
}

void check_same(const Stats& got, const Stats& wanted, double tolerance) {
  CHECK_EQ(got.count, wanted.count);
  CHECK_EQ(got.nan, wanted.nan);
  CHECK_EQ(got.inf, wanted.inf);
  CHECK_EQ(got.negative_inf, wanted.negative_inf);
  CHECK_EQ(got.first_bad, wanted.first_bad);
  if (std::isnan(wanted.min)) {
    CHECK(std::isnan(got.min) && std::isnan(got.max));
  } else {
    CHECK_EQ(got.min, wanted.min);
    CHECK_EQ(got.max, wanted.max);
  }
  if (!close(got.norm, wanted.norm, tolerance, tolerance > 0 ? DBL_TRUE_MIN : 0)) CHECK_EQ(got.norm, wanted.norm);
}

double checked_norm(const ArrayView& array, unsigned threads = 1) {
  double norm = -1;
  checked_norms({&array, 1}, {&norm, 1}, threads);
  return norm;
}

void check_against_reference(const ArrayView& array) {
  const Stats wanted = reference(array);
  on_every_isa([&] {
    check_same(scan(array), wanted, array.dtype == DType::float64 ? 1e-14 : 3e-7);
    const double norm = checked_norm(array);
    CHECK(wanted.bad() ? std::isnan(norm) : close(norm, wanted.norm, 1e-4, DBL_TRUE_MIN));
  });
}

#if defined(__x86_64__)
constexpr std::uint64_t kFlushToZero = 0x8040;
std::uint64_t control_bits() { return __builtin_ia32_stmxcsr() & ~0x3fU; }
void set_control_bits(std::uint64_t bits) { __builtin_ia32_ldmxcsr(bits); }
#elif defined(__aarch64__)
constexpr std::uint64_t kFlushToZero = 1U << 24U;
std::uint64_t control_bits() {
  std::uint64_t bits = 0;
  asm volatile("mrs %0, fpcr" : "=r"(bits));
  return bits;
}
void set_control_bits(std::uint64_t bits) { asm volatile("msr fpcr, %0" : : "r"(bits) : "memory"); }
#endif

}  // namespace

TEST(every_length_around_the_vector_widths) {
  auto random = seeded(1);
  for (const DType dtype : kFloatTypes) {
    for (std::int64_t count = 0; count < 280; ++count) {
      Buffer buffer(dtype, count);
      buffer.fill(random);
      check_against_reference(buffer.view());
      buffer.poison(random, static_cast<int>(random() % 3 + 1));
      check_against_reference(buffer.view());
    }
  }
}

TEST(every_value_of_the_small_types_alone_among_zeros) {
  for (const DType dtype : {DType::float16, DType::bfloat16, DType::float8_e4m3fn, DType::float8_e5m2}) {
    const std::uint64_t end = 2 * Buffer(dtype, 0).sign_bit();
    for (std::uint64_t bits = 0; bits < end; bits += end > 256 && bits % 128 > 0 && bits % 128 < 127 ? 63 : 1) {
      Buffer buffer(dtype, 64);
      buffer.set_bits(static_cast<std::int64_t>(bits % 61), bits);
      check_against_reference(buffer.view());
    }
  }
}

TEST(every_float8_in_every_place_of_a_word_among_others) {
  for (const DType dtype : {DType::float8_e4m3fn, DType::float8_e5m2}) {
    for (std::uint64_t bits = 0; bits < 256; ++bits) {
      for (std::int64_t place = 0; place < 4; ++place) {
        Buffer buffer(dtype, 640);
        for (std::int64_t at = 0; at < 640; ++at) buffer.set_bits(at, at % 3 == 0 ? 0x81 : 0x02);
        buffer.set_bits(static_cast<std::int64_t>(bits % 160) * 4 + place, bits);
        check_against_reference(buffer.view());
      }
    }
  }
}

TEST(runs_of_very_different_sizes) {
  auto random = seeded(2);
  for (const DType dtype : kFloatTypes) {
    for (int round = 0; round < 2; ++round) {
      std::vector<std::byte> bytes;
      for (int part = 0; part < 3; ++part) {
        Buffer buffer(dtype, 66000);
        buffer.fill(random);
        buffer.poison(random, round == 0 ? part : 0);
        const auto* data = static_cast<const std::byte*>(buffer.view().data);
        bytes.insert(bytes.end(), data, data + 66000 * buffer.size());
      }
      check_against_reference(ArrayView::flat(bytes.data(), dtype, 3 * 66000));
    }
  }
}

TEST(any_strides) {
  auto random = seeded(3);
  for (int round = 0; round < 360; ++round) {
    Buffer buffer(kFloatTypes[round % 6], static_cast<std::int64_t>(random() % (round % 7 == 0 ? 12000 : 600) + 1));
    buffer.fill(random);
    buffer.poison(random, static_cast<int>(random() % 6));
    check_against_reference(scrambled(buffer.view(), random));
  }
}

TEST(nothing_finite) {
  auto random = seeded(4);
  for (const DType dtype : kFloatTypes) {
    Buffer buffer(dtype, 70);
    buffer.poison(random, 3000);
    CHECK(std::isnan(scan(buffer.view()).min));
    check_against_reference(buffer.view());
  }
}

TEST(integers) {
  auto random = seeded(5);
  for (const DType dtype : {DType::int64, DType::int32, DType::int16, DType::int8, DType::uint8, DType::boolean}) {
    Buffer buffer(dtype, 500);
    for (int i = 0; i < 500; ++i) buffer.set_bits(i, dtype == DType::boolean ? random() % 2 : random());
    check_against_reference(buffer.view());
    check_against_reference(scrambled(buffer.view(), random));
  }
}

TEST(never_reads_past_either_end) {
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  auto* pages = static_cast<std::byte*>(mmap(nullptr, 3 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  CHECK_EQ(mprotect(pages + page, page, PROT_READ | PROT_WRITE), 0);
  std::memset(pages + page, 0x3c, page);
  for (const DType dtype : kFloatTypes) {
    for (std::int64_t count = 1; count < 140; count += 3) {
      check_against_reference(ArrayView::flat(pages + page, dtype, count));
      check_against_reference(ArrayView::flat(pages + 2 * page - count * info(dtype).size, dtype, count));
    }
  }
  munmap(pages, 3 * page);
}

TEST(threads_change_no_bit_and_work_after_a_fork) {
  std::vector<float> values(6'400'000);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = 0.1F + static_cast<float>(i % 1009);
  values[5'000'001] = values[6'000'000] = NAN;
  const std::array arrays{ArrayView::flat(values.data(), DType::float32, 1000),
                          ArrayView::flat(values.data(), DType::float32, 0),
                          ArrayView::flat(values.data(), DType::float32, 6'400'000)};
  std::array<Stats, 3> alone, together;
  scan_many(arrays, alone, 1);
  scan_many(arrays, together, 3);
  for (std::size_t i = 0; i < arrays.size(); ++i) check_same(together[i], alone[i], 0);
  CHECK_EQ(alone[2].first_bad, 5'000'001);
  const ArrayView finite = ArrayView::flat(values.data(), DType::float32, 4'400'000);
  CHECK_EQ(checked_norm(finite, 2), checked_norm(finite, 1));

  const pid_t child = fork();
  if (child == 0) _exit(scan(arrays[2], 3).norm == alone[2].norm ? 0 : 1);
  int status = -1;
  waitpid(child, &status, 0);
  CHECK_EQ(status, 0);
}

TEST(merged_chunks_equal_the_whole) {
  auto random = seeded(6);
  for (int round = 0; round < 50; ++round) {
    Buffer buffer(DType::float64, 20);
    buffer.fill(random);
    buffer.poison(random, round % 4);
    const std::int64_t cut = round % 21;
    const auto* data = static_cast<const std::byte*>(buffer.view().data);
    const Stats later = scan(ArrayView::flat(data + 8 * cut, DType::float64, 20 - cut));
    Stats wanted = reference(buffer.view());
    const Stats got = scan(ArrayView::flat(data, DType::float64, cut)).merged(later);
    if (wanted.norm < DBL_MIN && close(got.norm, wanted.norm, 0, 2 * DBL_TRUE_MIN)) wanted.norm = got.norm;
    check_same(got, wanted, 1e-14);
  }
}

#if defined(__x86_64__) || defined(__aarch64__)
TEST(the_programs_float_mode_has_no_effect_and_is_kept) {
  for (const DType dtype : kFloatTypes) {
    Buffer buffer(dtype, 200);
    for (int i = 0; i < 200; ++i) buffer.set_bits(i, 1 + i % 3);
    for (const bool overflowing : {false, true}) {
      if (overflowing) buffer.set_bits(7, buffer.largest_bits());
      on_every_isa([&] {
        const Stats wanted = scan(buffer.view());
        const double wanted_norm = checked_norm(buffer.view());
        const std::uint64_t usual = control_bits();
        std::fesetround(FE_UPWARD);
#ifdef __GLIBC__
        feenableexcept(FE_OVERFLOW | FE_INVALID);
#endif
        set_control_bits(control_bits() | kFlushToZero);
        const std::uint64_t unusual = control_bits();
        const Stats got = scan(buffer.view());
        const double norm = checked_norm(buffer.view());
        CHECK_EQ(control_bits(), unusual);
        std::fesetenv(FE_DFL_ENV);
        CHECK_EQ(control_bits(), usual);
        check_same(got, wanted, 0);
        CHECK_EQ(norm, wanted_norm);
      });
    }
  }
}
#endif
