#include "tensorflow/variable.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>
#include <utility>

namespace firstfault::python::tensorflow {
namespace {

// Reads variables with one operation for each device. With `scans`, an accelerator's floats are scanned together too.
std::vector<std::shared_ptr<Value>> read(std::span<Variable* const> variables, bool scans) {
  std::vector<std::shared_ptr<Value>> values(variables.size());
  std::vector<int> devices;
  for (const Variable* variable : variables) {
    if (std::ranges::find(devices, variable->device) == devices.end()) devices.push_back(variable->device);
  }
  for (const int device : devices) {
    std::vector<std::size_t> positions;
    std::vector<nb::object> handles;
    std::vector<int> dtypes;
    positions.reserve(variables.size());
    handles.reserve(variables.size());
    dtypes.reserve(variables.size());
    for (std::size_t at = 0; at < variables.size(); ++at) {
      if (variables[at]->device != device) continue;
      nb::object handle = variables[at]->handle();
      if (handle.is_none()) continue;
      positions.push_back(at);
      handles.push_back(std::move(handle));
      dtypes.push_back(variables[at]->dtype);
    }
    if (handles.empty()) continue;
    std::vector<Tensor> tensors = Tensor::read(handles, dtypes), floats;
    std::vector<std::size_t> float_positions;
    for (std::size_t at = 0; at < tensors.size(); ++at) {
      if (scans && device != 0 && variables[positions[at]]->is_float) {
        floats.push_back(std::move(tensors[at]));
        float_positions.push_back(positions[at]);
      } else {
        values[positions[at]] = std::make_shared<Value>(std::move(tensors[at]));
      }
    }
    if (floats.empty()) continue;
    const std::vector<Stats> found = stats_on_device(floats);
    for (std::size_t at = 0; at < floats.size(); ++at) {
      values[float_positions[at]] = std::make_shared<Value>(std::move(floats[at]), found.at(at));
    }
  }
  return values;
}

// Brings a table's copy up to date. Returns false if the rows are unusual, which only the whole table can explain.
bool measure_rows(Write& write, const Rows& rows) {
  const Variable& variable = *write.variable.get();
  const std::shared_ptr<TableCopy> copy = variable.copy;
  Tensor gathered;
  std::uint64_t writes = 0;
  do {  // another thread may bring the copy newer rows meanwhile
    writes = copy->writes();
    gathered = Tensor::gather(variable.handle(), variable.dtype, rows);
  } while (writes != copy->writes());
  const auto values = gathered.view();
  if (!values || variable.copy != copy) return false;
  const Stats stats = is_float(values->dtype) ? scan(*values) : Stats{};  // with the GIL, so that no thread overtakes
  if (variable.is_unusual(stats)) return false;
  write.replaced = copy->write(rows, *values);
  if (variable.is_float) write.stats = stats;
  return true;
}

// A copy pays only if whole writes do not keep spoiling it, and a table that is unusual is tried ever more rarely.
bool is_copy_due(const Variable& variable) {
  return variable.row_writes > 1 && std::has_single_bit(variable.row_writes);
}

void copy_table(Variable& variable, Value& value) {
  const auto values = value.tensor().view();
  const std::vector<std::int64_t>& shape = variable.table_shape;
  if (!values || values->count() != std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies())) return;
  variable.copy = std::make_shared<TableCopy>(*values, variable.dtype, shape);
}

}  // namespace

std::optional<Rows> rows_in(const Variable& table, nb::handle tensors) {
  if (table.table_shape.empty() || tensors.is_none()) return std::nullopt;
  const std::int64_t length = table.table_shape[0];
  Rows rows;
  for (const nb::handle given : tensors) {
    const Tensor tensor = Tensor::of(given);
    const auto indices = tensor.view();
    if (!indices || std::ssize(rows) + indices->count() > length / 2) return std::nullopt;
    for (std::int64_t at = 0, count = indices->count(); at < count; ++at) {
      const double index = indices->at(at);
      // On its way to the write it may have been cast to int32, which would make another row of it.
      if (!(std::abs(index) <= std::numeric_limits<std::int32_t>::max())) return std::nullopt;
      if (const auto row = static_cast<std::int64_t>(index); row >= 0 && row < length) rows.push_back(row);
    }
  }
  return rows;
}

std::vector<std::shared_ptr<Value>> values_of(std::span<Variable* const> variables) {
  std::vector<std::shared_ptr<Value>> values;
  std::vector<Variable*> unknown;
  std::vector<std::uint64_t> versions;
  values.reserve(variables.size());
  for (Variable* variable : variables) {
    values.push_back(variable->copy ? variable->copy->keep() : variable->latest);
    if (values.back() != nullptr) continue;
    unknown.push_back(variable);
    versions.push_back(variable->version);
  }
  if (unknown.empty()) return values;
  const std::vector<std::shared_ptr<Value>> found = read(unknown, false);
  std::size_t next = 0;
  for (std::shared_ptr<Value>& value : values) {
    if (value != nullptr) continue;
    value = found[next];
    if (unknown[next]->version == versions[next]) unknown[next]->latest = value;
    ++next;
  }
  return values;
}

void measure(std::span<Write> writes, Reading reading) {
  std::vector<Write*> whole;
  std::vector<Variable*> variables;
  whole.reserve(writes.size());
  variables.reserve(writes.size());
  for (Write& write : writes) {
    Variable& variable = *write.variable.get();
    const bool is_last = variable.version == write.version;
    variable.begin_write();  // what another thread is reading now may be from before this write
    if (is_last) write.version = variable.version;
    variable.row_writes = write.rows ? variable.row_writes + 1 : 0;
    if (variable.copy && write.rows && measure_rows(write, *write.rows)) continue;
    variable.copy.reset();
    const bool is_checked = reading != Reading::tables && (variable.is_float || variable.is_counter);
    if (reading != Reading::all && !is_checked && !is_copy_due(variable)) continue;
    whole.push_back(&write);
    variables.push_back(&variable);
  }
  if (whole.empty()) return;
  std::vector<std::shared_ptr<Value>> values = read(variables, true);
  for (std::size_t at = 0; at < whole.size(); ++at) {
    Write& write = *whole[at];
    Variable& variable = *variables[at];
    write.value = std::move(values[at]);
    if (write.value == nullptr) continue;
    if (variable.is_float) write.stats = write.value->stats();
    if (variable.version != write.version) continue;
    if (is_copy_due(variable) && !(write.stats && variable.is_unusual(*write.stats)))
      copy_table(variable, *write.value);
    if (!variable.copy && (reading == Reading::all || variable.is_table)) variable.latest = write.value;
  }
}

}  // namespace firstfault::python::tensorflow
