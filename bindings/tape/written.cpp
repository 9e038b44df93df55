#include "tape/written.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "arrays.h"
#include "tape/context.h"

namespace firstfault::python {
namespace {

using Sizes = std::vector<std::int64_t>;

// Holds an index as the byte offsets that it selects, in row-major order.
struct Index {
  Sizes shape;
  Sizes offsets;
};

bool is_mask(const ArrayView& index) { return index.dtype == DType::boolean || index.dtype == DType::uint8; }

template <class Number, class Body>
void for_each_as(const ArrayView& array, const std::byte* data, int axis, Body& body) {
  const bool is_last = axis >= array.rank - 1;
  const std::int64_t length = array.rank == 0 ? 1 : array.shape[axis];
  for (std::int64_t i = 0; i < length; ++i, data += array.strides[axis]) {
    if (is_last) {
      Number number;
      std::memcpy(&number, data, sizeof number);
      body(static_cast<std::int64_t>(number));
    } else {
      for_each_as<Number>(array, data, axis + 1, body);
    }
  }
}

// Calls `body` with each value in row-major order. Returns false for a type that PyTorch does not index with.
template <class Body>
bool for_each_integer(const ArrayView& array, Body body) {
  const auto* data = static_cast<const std::byte*>(array.data);
  if (array.dtype == DType::int64) {
    for_each_as<std::int64_t>(array, data, 0, body);
  } else if (array.dtype == DType::int32) {
    for_each_as<std::int32_t>(array, data, 0, body);
  } else if (is_mask(array)) {
    for_each_as<std::uint8_t>(array, data, 0, body);
  } else {
    return false;
  }
  return true;
}

// Reads an int, or a tensor or a NumPy scalar that stands for one, without running the program's code.
std::optional<std::int64_t> integer_in(PyObject* object) {
  if (object == nullptr || PyBool_Check(object)) return std::nullopt;
  std::optional<std::int64_t> value;
  if (PyLong_Check(object)) {
    int overflow = 0;
    value = PyLong_AsLongLongAndOverflow(object, &overflow);
    return overflow == 0 ? value : std::nullopt;
  }
  std::optional<ArrayView> view = view_tensor(object);
  std::optional<Borrowed> scalar;
  if (!view && PyObject_CheckBuffer(object) != 0) scalar = try_borrow(object);
  if (scalar) view = scalar->view;
  if (view && view->count() == 1 && !is_mask(*view)) for_each_integer(*view, [&](std::int64_t own) { value = own; });
  return value;
}

// Narrows a view axis by axis, as indexing does. Each method returns false for what it cannot follow.
class Selection {
 public:
  explicit Selection(const ArrayView& target) : target_(target), view_(target) {}

  bool slice(int axis, PyObject* object) {
    const auto* given = reinterpret_cast<PySliceObject*>(object);
    const auto bound = [](PyObject* own, std::int64_t usual) { return own == Py_None ? usual : integer_in(own); };
    const auto start = bound(given->start, 0);
    const auto stop = bound(given->stop, PY_SSIZE_T_MAX);
    const auto step = bound(given->step, 1);
    if (!start || !stop || !step || *step < 1) return false;
    Py_ssize_t first = *start;
    Py_ssize_t last = *stop;
    view_.shape[axis] = PySlice_AdjustIndices(view_.shape[axis], &first, &last, *step);
    view_.data = static_cast<const std::byte*>(view_.data) + first * view_.strides[axis];
    if (view_.shape[axis] > 1) view_.strides[axis] *= *step;
    return true;
  }

  void keep_first(int axis, std::int64_t length) { view_.shape[axis] = std::min(view_.shape[axis], length); }

  bool take(int axis, const ArrayView& positions) {
    if (positions.count() > most_offsets()) return false;
    Index index{Sizes(positions.shape.begin(), positions.shape.begin() + positions.rank), {}};
    index.offsets.resize(positions.count());
    std::int64_t* next = index.offsets.data();
    const bool is_read = for_each_integer(positions, [&next](std::int64_t position) { *next++ = position; });
    const std::int64_t length = target_.shape[axis], stride = target_.strides[axis];
    bool inside = true;
    for (std::int64_t& offset : index.offsets) {
      inside = inside && offset >= -length && offset < length;
      offset = inside ? (offset < 0 ? offset + length : offset) * stride : 0;
    }
    view_.shape[axis] = 1;
    return is_read && inside && combine(std::move(index));
  }

  bool mask(int first_axis, const ArrayView& mask) {
    for (int axis = 0; axis < mask.rank; ++axis) {
      if (mask.shape[axis] != std::exchange(view_.shape[first_axis + axis], 1)) return false;
    }
    Sizes offsets;
    std::int64_t position = -1;
    const std::int64_t most = most_offsets();
    for_each_integer(mask, [&](std::int64_t is_set) {
      ++position;
      if (is_set == 0 || std::ssize(offsets) > most) return;
      std::int64_t& offset = offsets.emplace_back();
      std::int64_t rest = position;
      for (int axis = mask.rank - 1; axis >= 0; rest /= mask.shape[axis--]) {
        offset += rest % mask.shape[axis] * target_.strides[first_axis + axis];
      }
    });
    Sizes shape{std::ssize(offsets)};
    return std::ssize(offsets) <= most && combine({std::move(shape), std::move(offsets)});
  }

  Part part() && { return index_ ? Part{view_, std::move(index_->offsets)} : Part{view_}; }

 private:
  // With more, the list would cost more than a scan of everything.
  [[nodiscard]] std::int64_t most_offsets() const { return target_.count() / 16 + 1; }

  // Broadcasts an index against those before it.
  bool combine(Index other) {
    if (!index_) {
      index_ = std::move(other);
      return true;
    }
    Index& own = *index_;
    const std::size_t rank = std::max(own.shape.size(), other.shape.size());
    for (Index* index : {&own, &other}) index->shape.insert(index->shape.begin(), rank - index->shape.size(), 1);
    Index both{own.shape, {}};
    std::int64_t count = 1;
    for (std::size_t axis = 0; axis < rank; ++axis) {
      if (own.shape[axis] == 1) both.shape[axis] = other.shape[axis];
      if (other.shape[axis] != 1 && other.shape[axis] != both.shape[axis]) return false;
      count *= both.shape[axis];
      if (count > most_offsets()) return false;
    }
    both.offsets.resize(count);
    for (const Index* index : {&own, &other}) {
      ArrayView spread = ArrayView::contiguous(index->offsets.data(), DType::int64, index->shape);
      for (std::size_t axis = 0; axis < rank; ++axis) {
        if (std::exchange(spread.shape[axis], both.shape[axis]) == 1) spread.strides[axis] = 0;
      }
      for_each_integer(spread, [next = both.offsets.begin()](std::int64_t offset) mutable { *next++ += offset; });
    }
    own = std::move(both);
    return true;
  }

  const ArrayView& target_;
  ArrayView view_;
  std::optional<Index> index_;
};

// Holds one item of a subscript.
struct Item {
  PyObject* object;
  std::optional<Borrowed> array;  // its values, unless it is a slice or an ellipsis
  Sizes numbers;                  // where an array that was made from Python's numbers lies

  [[nodiscard]] int axes() const {
    if (object == Py_Ellipsis) return 0;
    return array && is_mask(array->view) ? array->view.rank : 1;
  }

  bool read() {
    if (object == Py_Ellipsis || PySlice_Check(object)) return true;
    if (const std::optional<ArrayView> view = view_tensor(object)) {
      array = Borrowed{*view, {}};
    } else if (PyLong_Check(object) || PyList_Check(object) || PyTuple_Check(object) || PyRange_Check(object)) {
      const nb::object listed =
          checked(PyLong_Check(object) ? PyTuple_Pack(1, object) : PySequence_Fast(object, "an index"));
      for (PyObject* number : std::span(PySequence_Fast_ITEMS(listed.ptr()), PySequence_Fast_GET_SIZE(listed.ptr()))) {
        const std::optional<std::int64_t> value =
            PyLong_Check(number) || !is_array(number) ? integer_in(number) : std::nullopt;
        if (!value) return false;
        numbers.push_back(*value);
      }
      array = Borrowed{ArrayView::flat(numbers.data(), DType::int64, std::ssize(numbers)), {}};
    } else if (PyObject_CheckBuffer(object) != 0) {
      array = try_borrow(object);
    }
    return array.has_value();
  }

  static bool is_array(PyObject* object) { return is_tensor(object) || PySequence_Check(object) != 0; }
};

// Follows `target[subscript] = values`, and `index_put_`, whose indices are such a subscript.
bool select_by_subscript(Selection& selection, const ArrayView& target, PyObject* subscript) {
  if (subscript == nullptr) return false;
  std::span<PyObject*> given(&subscript, 1);
  if (PyTuple_Check(subscript) || PyList_Check(subscript)) {
    const std::span members(PySequence_Fast_ITEMS(subscript), PySequence_Fast_GET_SIZE(subscript));
    if (PyTuple_Check(subscript) || (!members.empty() && std::ranges::all_of(members, is_tensor))) given = members;
  }
  std::vector<Item> items;
  items.reserve(given.size());
  int unnamed = target.rank;
  for (PyObject* object : given) {
    if (object == Py_None || PyBool_Check(object)) continue;
    if (!items.emplace_back(Item{object, {}, {}}).read()) return false;
    unnamed -= items.back().axes();
  }
  if (unnamed < 0 || std::ranges::count(given, Py_Ellipsis) > 1) return false;
  int axis = 0;
  for (const Item& item : items) {
    if (item.object == Py_Ellipsis) {
      axis += unnamed;
    } else if (!item.array                 ? !selection.slice(axis, item.object)
               : is_mask(item.array->view) ? !selection.mask(axis, item.array->view)
                                           : !selection.take(axis, item.array->view)) {
      return false;
    }
    axis += item.axes();
  }
  return true;
}

// Follows `index_add_` and its like, whose index is a vector, and `scatter_`, whose index has the target's rank.
bool select_along_axis(Selection& selection, const ArrayView& target, PyObject* dim, PyObject* given) {
  const std::optional<std::int64_t> named = integer_in(dim);
  std::optional<ArrayView> index = given == nullptr ? std::nullopt : view_tensor(given);
  if (!named || !index || *named < -target.rank || *named >= target.rank) return false;
  const auto along = static_cast<int>(*named < 0 ? *named + target.rank : *named);
  if (index->rank != target.rank) return index->rank <= 1 && selection.take(along, *index);
  for (int axis = 0; axis < target.rank; ++axis) {
    if (axis == along) continue;
    if (index->strides[axis] == 0 || index->shape[axis] <= 1) {  // every position on this axis has the same indices
      selection.keep_first(axis, std::exchange(index->shape[axis], std::min<std::int64_t>(index->shape[axis], 1)));
      continue;
    }
    Sizes positions(index->shape[axis]);
    std::iota(positions.begin(), positions.end(), 0);
    Sizes shape(target.rank, 1);
    shape[axis] = std::ssize(positions);
    if (!selection.take(axis, ArrayView::contiguous(positions.data(), DType::int64, shape))) return false;
  }
  return selection.take(along, *index);
}

// Follows `put_`, which counts the target's elements in row-major order.
Part part_at_positions(const ArrayView& target, PyObject* given) {
  const std::optional<ArrayView> index = given == nullptr ? std::nullopt : view_tensor(given);
  const ArrayView plain = ArrayView::contiguous(target.data, target.dtype, std::span(target.shape).first(target.rank));
  if (!index || !std::equal(plain.strides.begin(), plain.strides.begin() + plain.rank, target.strides.begin())) {
    return {target};
  }
  const ArrayView flat = ArrayView::flat(target.data, target.dtype, target.count());
  Selection selection(flat);
  return selection.take(0, *index) ? std::move(selection).part() : Part{target};
}

}  // namespace

Part written_part(const Invocation& call, const ArrayView& target) {
  static PyObject* const out = PyUnicode_InternFromString("out");
  const unsigned traits = call.keyword(out) == nullptr ? call.traits : 0;
  const auto argument = [&](std::size_t position, const char* name) {
    if (position < call.size()) return call[position];
    return call.kwargs == nullptr ? nullptr : PyDict_GetItemString(call.kwargs, name);
  };
  if ((traits & kAdds) != 0) {
    PyObject* other = argument(1, "other");
    return other == nullptr ? Part{target} : part_under(target, other);
  }
  if ((traits & kWritesAtPositions) != 0) return part_at_positions(target, argument(1, "index"));
  Selection selection(target);
  const bool is_selected = (traits & kWritesAtSubscript) != 0
                               ? select_by_subscript(selection, target, argument(1, "indices"))
                               : (traits & kWritesAlongAxis) != 0 &&
                                     select_along_axis(selection, target, argument(1, "dim"), argument(2, "index"));
  return is_selected ? std::move(selection).part() : Part{target};
}

Part part_under(const ArrayView& target, PyObject* sparse) {
  const std::optional<ArrayView> rows = Torch::shared().view_sparse(sparse, TensorLayout::Member::indices);
  if (!rows || rows->rank != 2 || rows->shape[0] > target.rank) return {target};
  Selection selection(target);
  for (int axis = 0; axis < rows->shape[0]; ++axis) {
    const std::byte* start = static_cast<const std::byte*>(rows->data) + axis * rows->strides[0];
    ArrayView row = ArrayView::flat(start, rows->dtype, rows->shape[1]);
    row.strides[0] = rows->strides[1];
    if (!selection.take(axis, row)) return {target};
  }
  return std::move(selection).part();
}

std::optional<ArrayView> view_sparse_values(PyObject* tensor) {
  return Torch::shared().view_sparse(tensor, TensorLayout::Member::values);
}

}  // namespace firstfault::python
