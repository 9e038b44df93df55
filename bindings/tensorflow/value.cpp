#include "tensorflow/value.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <utility>

namespace firstfault::python::tensorflow {
namespace {

std::span<const std::byte> bytes_of(const ArrayView& flat) {
  return {static_cast<const std::byte*>(flat.data), static_cast<std::size_t>(flat.count()) * info(flat.dtype).size};
}

}  // namespace

const Tensor& Value::tensor() {
  if (table_ == nullptr) return tensor_;
  Tensor made = Tensor::copy_of(table_->dtype_, table_->shape_, table_->values_);
  const auto view = made.view();
  if (!view) throw std::runtime_error("a new tensor is not on the host");
  auto* values = static_cast<std::byte*>(const_cast<void*>(view->data));  // nothing else has this tensor yet
  const std::size_t size = table_->row_bytes_;
  for (std::size_t at = old_rows_.size(); at-- > 0;) {
    std::memcpy(values + old_rows_[at] * size, &old_values_[at * size], size);
  }
  *this = Value(std::move(made));
  return tensor_;
}

const Stats& Value::stats() {
  if (!stats_) stats_ = tensor().stats();
  return *stats_;
}

nb::object Value::to_python() {
  if (!python_.is_valid()) python_ = tensor().to_python();
  return python_;
}

std::optional<bool> Value::is_unchanged(const TableCopy* table) const {
  if (table == nullptr || table_.get() != table) return std::nullopt;
  const std::size_t size = table->row_bytes_;
  for (std::size_t at = 0; at < old_rows_.size(); ++at) {
    if (std::memcmp(&table->values_[old_rows_[at] * size], &old_values_[at * size], size) != 0) return false;
  }
  return true;
}

TableCopy::TableCopy(const ArrayView& values, int dtype, std::vector<std::int64_t> shape)
    : dtype_(dtype),
      shape_(std::move(shape)),
      values_(bytes_of(values).begin(), bytes_of(values).end()),
      row_bytes_(values_.size() / static_cast<std::size_t>(shape_.at(0))) {}

std::shared_ptr<Value> TableCopy::keep() {
  std::erase_if(kept_, [](const std::weak_ptr<Value>& kept) { return kept.expired(); });
  auto value = std::make_shared<Value>(shared_from_this());
  kept_.push_back(value);
  return value;
}

Stats TableCopy::write(std::span<const std::int64_t> rows, const ArrayView& values) {
  const std::span<const std::byte> given = bytes_of(values);
  if (given.size() != rows.size() * row_bytes_) throw std::runtime_error("a table has changed its shape");
  ++writes_;
  replaced_.resize(given.size());
  constexpr std::size_t kAhead = 8, kLine = 64, kMostFetched = 4 * kLine;
  for (std::size_t at = 0; at < rows.size(); ++at) {
    for (std::size_t byte = 0; at + kAhead < rows.size() && byte < std::min(row_bytes_ + kLine - 1, kMostFetched);
         byte += kLine) {
      __builtin_prefetch(&values_[rows[at + kAhead] * row_bytes_ + std::min(byte, row_bytes_ - 1)], 1);
    }
    std::memcpy(&replaced_[at * row_bytes_], &values_[rows[at] * row_bytes_], row_bytes_);
  }
  for (const std::weak_ptr<Value>& kept : kept_) {
    const std::shared_ptr<Value> value = kept.lock();
    if (value == nullptr || value->table_ == nullptr) continue;
    if (value->old_values_.size() + replaced_.size() > values_.size()) {
      value->tensor();  // by now a whole copy is the smaller
      continue;
    }
    value->old_rows_.insert(value->old_rows_.end(), rows.begin(), rows.end());
    value->old_values_.insert(value->old_values_.end(), replaced_.begin(), replaced_.end());
  }
  for (std::size_t at = 0; at < rows.size(); ++at) {
    std::memcpy(&values_[rows[at] * row_bytes_], &given[at * row_bytes_], row_bytes_);
  }
  return is_float(values.dtype) ? scan(ArrayView::flat(replaced_.data(), values.dtype, values.count())) : Stats{};
}

}  // namespace firstfault::python::tensorflow
