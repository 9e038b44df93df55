// Holds the arrays of a round, as one row for each update, read a block of columns at a time. The cuts depend on the
// arrays alone, so any number of threads gives the same bits.
#pragma once

#include <array>
#include <functional>
#include <span>
#include <vector>

#include "aggregate/kernel.h"
#include "firstfault/aggregate.h"

namespace firstfault::aggregation {

constexpr std::size_t kBlock = 2048;

// Holds one thread's working memory.
struct Scratch {
  struct alignas(64) Line {
    std::array<std::byte, kGrain * sizeof(double)> bytes;
  };
  using Values = std::array<double, kBlock>;

  alignas(64) Values values, other, first, second;
  alignas(64) std::array<std::byte, kBlock * sizeof(double)> bytes;
  std::vector<Line> lines;
  std::vector<const std::byte*> rows;
  std::vector<double> gaps;
};

// Points to the same columns of every row.
struct Block {
  std::size_t group, piece, tensor;
  DType dtype;
  std::int64_t begin;  // the row-major position in the tensor
  std::size_t count;   // the values that are real; zeros follow up to `rows.count`
  Rows rows;
  Scratch& scratch;

  [[nodiscard]] const RowKernel& kernel() const;  // for floats only
  [[nodiscard]] std::size_t bytes() const { return count * info(dtype).size; }
  // Returns where this block lies in a writable row-major array.
  [[nodiscard]] std::byte* place(const ArrayView& result) const;
  void widen(std::size_t row, Scratch::Values& values) const;
  // Rounds floats into `to`, and returns whether they are all finite there.
  bool narrow(const Scratch::Values& values, std::byte* to) const;
};

// Cuts a round's arrays into blocks, and visits them on several threads.
class Table {
 public:
  struct Piece {
    std::size_t tensor;
    std::int64_t begin, end;
  };
  using Visit = std::function<void(const Block&)>;
  using Filter = std::function<bool(std::size_t tensor)>;

  Table(std::span<const std::span<const ArrayView>> rows, unsigned threads);

  [[nodiscard]] std::size_t rows() const { return rows_; }
  [[nodiscard]] std::size_t tensors() const { return arrays_.size() / rows_; }
  [[nodiscard]] const ArrayView& at(std::size_t tensor, std::size_t row = 0) const {
    return arrays_[tensor * rows_ + row];
  }
  [[nodiscard]] unsigned threads() const { return threads_; }
  [[nodiscard]] std::span<const Piece> pieces() const { return pieces_; }
  [[nodiscard]] std::size_t groups() const { return group_ends_.size(); }

  // Visits every block. The blocks of a piece, and the pieces of a group, are visited in order on one thread.
  void sweep(const Visit& visit, const Filter& wanted = nullptr) const;

 private:
  void sweep_group(std::size_t group, const Visit& visit, const Filter& wanted) const;

  std::size_t rows_;
  std::vector<ArrayView> arrays_;
  unsigned threads_;
  std::vector<Piece> pieces_;
  std::vector<std::size_t> group_ends_;
};

// Returns the double-precision loops of the active instruction set.
const WideKernel& wide();

// Has the system map the pages of one piece of a new result in one call, which costs less than a fault for each.
void map_pages(const ArrayView& result, const Table::Piece& piece);

bool is_row_major(const ArrayView& array);
// Check shapes and types, and throw std::invalid_argument.
void require_alike(const ArrayView& a, const ArrayView& b);
void require_fit(std::span<const Tensor> tensors, std::span<const ArrayView> arrays);
void require_result(const ArrayView& result, const ArrayView& like);

}  // namespace firstfault::aggregation
