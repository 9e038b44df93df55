#include "firstfault/partial_scan.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>
#include <vector>

#include "check.h"

using namespace firstfault;

namespace {

constexpr float kInf = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr std::int64_t kRows = 1000, kColumns = 100, kBlock = WrittenBlocks::kUsualBytes / sizeof(float);

// Holds a matrix of ones whose rows straddle blocks, and whose last block is short.
struct Table {
  Table() { update(); }

  [[nodiscard]] ArrayView view() const {
    return ArrayView::contiguous(values.data(), DType::float32, std::array{kRows, kColumns});
  }
  [[nodiscard]] ArrayView run(std::int64_t first, std::int64_t count) const {
    return ArrayView::flat(&values[first], DType::float32, count);
  }
  [[nodiscard]] ArrayView column(std::int64_t position, std::int64_t rows) const {
    ArrayView own = run(position, rows);
    own.strides[0] = kColumns * sizeof(float);
    return own;
  }
  void write(std::int64_t position, float value) {
    values[position] = value;
    written.add(Part{run(position, 1)});
    update();
  }
  void update() { norms.update(written, DType::float32); }
  [[nodiscard]] bool has_right_norm() const { return std::abs(norms.norm() / scan(view()).norm - 1) < 1e-5; }

  std::vector<float> values = std::vector<float>(kRows * kColumns, 1);
  WrittenBlocks written{memory_of(view())};
  BlockNorms norms;
};

}  // namespace

TEST(a_part_is_bad_only_for_its_own_values) {
  Table table;
  table.values[7 * kColumns + 3] = kNan;
  table.values[2 * kColumns] = 3e38F;
  constexpr std::int64_t kRowBytes = kColumns * sizeof(float);
  CHECK(is_bad({table.run(0, kColumns), {2 * kRowBytes, 7 * kRowBytes}}));
  CHECK(!is_bad({table.run(0, kColumns), {2 * kRowBytes, 6 * kRowBytes, 8 * kRowBytes}}));
  CHECK(!is_bad({table.run(0, kColumns), {}}));
  CHECK(is_bad({table.column(3, 8)}));
  CHECK(!is_bad({table.column(3, 7)}));
  CHECK(!is_bad({table.column(4, kRows)}));
}

TEST(blocks_that_fit_the_rows_read_no_neighbours) {
  for (const std::int64_t columns : {32, 48, 100, 128, 300, 768}) {
    std::vector<float> values(kRows * columns, 1);
    const auto view = ArrayView::contiguous(values.data(), DType::float32, std::array{kRows, columns});
    WrittenBlocks written(view);
    BlockNorms norms;
    const auto write = [&](float value) {
      values[8 * columns - 1] = value;
      written.add({ArrayView::flat(values.data(), DType::float32, columns), {view.strides[0], 7 * view.strides[0]}});
      norms.update(written, DType::float32);
    };
    write(2);
    write(3);
    write(1000);
    CHECK_EQ(norms.read(), 2 * columns);
    CHECK(std::abs(norms.norm() / scan(view).norm - 1) < 1e-5);
    write(kNan);
    CHECK(norms.worst() == Worst::nan);
  }
}

TEST(only_an_array_without_gaps_has_memory) {
  const Table table;
  ArrayView transposed = table.view();
  std::swap(transposed.shape[0], transposed.shape[1]);
  std::swap(transposed.strides[0], transposed.strides[1]);
  CHECK_EQ(memory_of(transposed).size(), table.values.size() * sizeof(float));
  ArrayView reversed = table.run(9, 10);
  reversed.strides[0] *= -1;
  CHECK(static_cast<const void*>(memory_of(reversed).data()) == table.values.data());
  ArrayView repeated = table.view();
  repeated.strides[0] = 0;
  CHECK(memory_of(repeated).empty());
  CHECK(memory_of(table.column(0, 5)).empty());
}

TEST(a_small_write_reads_only_its_blocks) {
  Table table;
  CHECK_EQ(table.norms.read(), kRows * kColumns);
  table.write(0, 2);
  table.write(5000, 3);
  CHECK_EQ(table.norms.read(), kBlock);
  table.written.add(Part{table.column(1, 10)});
  table.update();
  CHECK_EQ(table.norms.read(), 10 * kBlock);
  table.write(kRows * kColumns - 1, 4);
  CHECK_EQ(table.norms.read(), kRows * kColumns % kBlock);
  table.update();
  CHECK_EQ(table.norms.read(), 0);
  CHECK(table.has_right_norm());
}

TEST(the_worst_value_comes_and_goes) {
  Table table;
  table.write(100, -kInf);
  CHECK(table.norms.worst() == Worst::negative_inf);
  table.write(900, kInf);
  CHECK(table.norms.worst() == Worst::inf);
  table.write(901, kNan);
  table.write(5000, 2);
  CHECK(table.norms.worst() == Worst::nan);
  CHECK(std::isnan(table.norms.norm()));
  for (const int position : {901, 900, 100}) table.write(position, 0);
  CHECK(table.norms.worst() == Worst::finite);
  CHECK(table.has_right_norm());
}

TEST(the_norm_survives_large_values) {
  for (const float large : {1e14F, 3e38F}) {
    Table table;
    table.write(10, large);
    CHECK(table.norms.worst() == Worst::finite);
    CHECK(table.has_right_norm());
    table.write(10, 1);
    CHECK(table.has_right_norm());
  }
}

TEST(random_strided_writes_agree_with_a_whole_scan) {
  Table table;
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  const auto below = [&](std::int64_t end) { return static_cast<std::int64_t>(random() % end); };
  for (int round = 0; round < 500; ++round) {
    const std::int64_t count = 1 + below(40);
    const std::int64_t stride = below(400) - 200;
    const std::int64_t first = 10'000 + below(80'000);
    for (std::int64_t i = 0; i < count; ++i) table.values[first + i * stride] = static_cast<float>(below(1000));
    Part part{table.run(first, count)};
    part.view.strides[0] *= stride;
    table.written.add(part);
    table.update();
    CHECK(table.has_right_norm());
  }
}

TEST(a_list_stays_inside_its_memory_and_gives_up_at_half) {
  Table table;
  WrittenBlocks inner(memory_of(table.run(1000, 10 * kBlock)));
  inner.clear();
  inner.add(Part{table.run(0, 500)});
  inner.add(Part{table.run(5000, 500)});
  CHECK(inner.none());
  inner.add(Part{table.run(990, 20)});
  CHECK_EQ(inner.ranges().size(), 1U);
  CHECK_EQ(inner.ranges()[0].end, 1);
  inner.add(WrittenBlocks::Range{5, 20});
  CHECK(inner.all());
}

TEST(the_search_for_a_bad_block_wraps_around) {
  Table table;
  table.values[0] = 3e38F;
  CHECK(!find_bad_block(table.view(), 5));
  table.values[3 * kBlock] = -kInf;
  table.values[9 * kBlock + 1] = kNan;
  CHECK(find_bad_block(table.view(), 4) == 9);
  CHECK(find_bad_block(table.view(), 10) == 3);
  CHECK(find_bad_block(table.view(), 1'000'000).has_value());
}
