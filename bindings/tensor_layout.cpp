#include "tensor_layout.h"

#include <algorithm>
#include <array>
#include <bit>
#include <span>
#include <stdexcept>

namespace nb = nanobind;
using namespace nb::literals;

namespace firstfault::python {
namespace {

constexpr std::size_t kWord = sizeof(std::uintptr_t);
constexpr std::size_t kImplBytes = 192, kSparseImplBytes = 240, kStorageBytes = 64, kCounterBytes = 24;
// Up to this rank, the sizes and then the strides follow the rank itself. Beyond it, a pointer to them does.
constexpr std::size_t kInlineRank = 5;

struct ElementType {
  std::optional<DType> dtype;
  std::int64_t size = 1;
};

// By c10::ScalarType, whose numbers are part of PyTorch's file formats and so never change.
constexpr auto kElementTypes = [] {
  std::array<ElementType, 32> types{};
  types[0] = {DType::uint8, 1};
  types[1] = {DType::int8, 1};
  types[2] = {DType::int16, 2};
  types[3] = {DType::int32, 4};
  types[4] = {DType::int64, 8};
  types[5] = {DType::float16, 2};
  types[6] = {DType::float32, 4};
  types[7] = {DType::float64, 8};
  types[8].size = 4;  // the three complex types
  types[9].size = 8;
  types[10].size = 16;
  types[11] = {DType::boolean, 1};
  types[15] = {DType::bfloat16, 2};
  types[23] = {DType::float8_e5m2, 1};
  types[24] = {DType::float8_e4m3fn, 1};
  return types;
}();

const ElementType& element_type(std::uint16_t number) {
  return kElementTypes[std::min<std::size_t>(number, kElementTypes.size() - 1)];
}

void expect(bool holds) {
  if (!holds) throw std::runtime_error("unknown layout");
}

template <class Matches>
std::size_t first_offset(std::size_t limit, const Matches& matches, std::size_t step = kWord) {
  std::size_t offset = 0;
  while (offset + step <= limit && !matches(offset)) offset += step;
  expect(offset + step <= limit);
  return offset;
}

struct Known {
  std::uintptr_t object;
  std::uint64_t value;
};

std::size_t offset_of(Known first, Known second, std::size_t limit) {
  return first_offset(limit, [&](std::size_t offset) {
    return field_at(first.object, offset) == first.value && field_at(second.object, offset) == second.value;
  });
}

std::uintptr_t impl_of(nb::handle tensor) { return nb::cast<std::uintptr_t>(tensor.attr("_cdata")); }

nb::object empty(nb::handle torch, int count, const char* dtype = "float32", const char* device = "cpu") {
  return torch.attr("empty")(count, "dtype"_a = torch.attr(dtype), "device"_a = device);
}

}  // namespace

std::optional<TensorLayout> TensorLayout::find(nb::handle torch) try {
  // The first tensor may arrive under any of the program's modes, which must neither see nor alter the samples.
  const nb::object core = torch.attr("_C");
  const Entered no_functions(core.attr("DisableTorchFunction")());
  const Entered no_inference(core.attr("_InferenceMode")(false));
  const Entered no_dispatch(core.attr("_DisableTorchDispatch")());
  const Entered no_transforms(core.attr("_DisableFuncTorch")());
  TensorLayout layout;
  layout.find_geometry(torch);
  layout.find_version(torch);
  layout.find_memory(torch);
  layout.find_sparse(torch);

  const nb::object deep = empty(torch, 128, "bfloat16").attr("view")(2, 2, 2, 2, 2, 4).attr("narrow")(5, 1, 3);
  ArrayView view;
  expect(layout.describe(impl_of(deep), view) && view.dtype == DType::bfloat16 && view.rank == 6);
  expect(view.shape[5] == 3 && view.strides[0] == 128);
  expect(reinterpret_cast<std::uintptr_t>(view.data) == nb::cast<std::uintptr_t>(deep.attr("data_ptr")()));
  return layout;
} catch (const std::exception&) {
  return std::nullopt;
}

void TensorLayout::find_geometry(nb::handle torch) {
  const nb::object core = torch.attr("_C");
  const nb::object plain = empty(torch, 256).attr("as_strided")(nb::make_tuple(3, 5), nb::make_tuple(41, 7), 37);
  const nb::object negated = empty(torch, 256, "int64")
                                 .attr("as_strided")(nb::make_tuple(2, 4, 6), nb::make_tuple(100, 13, 2), 39)
                                 .attr("_neg_view")();
  const std::uintptr_t first = impl_of(plain), second = impl_of(negated);
  const auto address = [](nb::handle tensor) { return reinterpret_cast<std::uintptr_t>(tensor.ptr()); };
  const auto storage_of = [&](nb::handle tensor) {
    return nb::cast<std::uintptr_t>(core.attr("_storage_address")(tensor));
  };
  impl_ = offset_of({address(plain), first}, {address(negated), second},
                    nb::cast<std::size_t>(core.attr("TensorBase").attr("__basicsize__")));
  storage_ = offset_of({first, storage_of(plain)}, {second, storage_of(negated)}, kImplBytes);
  rank_ = offset_of({first, 2}, {second, 3}, kImplBytes);
  offset_ = offset_of({first, 37}, {second, 39}, kImplBytes);
  count_ = offset_of({first, 15}, {second, 48}, kImplBytes);
  type_ = count_ + kWord;
  expect(field_at(first, rank_ + kWord) == 3 && field_at(first, rank_ + (1 + kInlineRank) * kWord) == 41);
  expect(element_type(type(first)).dtype == DType::float32 && element_type(type(second)).dtype == DType::int64);
  // The dispatch keys come last, and being negated is one of them.
  keys_ = first_offset(kImplBytes, [&](std::size_t offset) {
    return offset > type_ && std::has_single_bit(field_at(first, offset) ^ field_at(second, offset));
  });
  ordinary_keys_ = keys(first);
  host_keys_ = ordinary_keys_ & ~keys(impl_of(empty(torch, 1, "float32", "meta")));
  expect(!is_ordinary(second) && host_keys_ != 0);
}

// The counter is the one thing that a new tensor has and an inference tensor lacks.
void TensorLayout::find_version(nb::handle torch) {
  const nb::object tensor = empty(torch, 1), fresh = empty(torch, 1), inferred = [&] {
    const Entered inference(torch.attr("_C").attr("_InferenceMode")(true));
    return empty(torch, 1);
  }();
  const std::uintptr_t own = impl_of(tensor), other = impl_of(inferred);
  counter_ = first_offset(rank_, [&](std::size_t offset) {
    return offset > storage_ && field_at(own, offset) != 0 && field_at(other, offset) == 0;
  });
  constexpr std::uint32_t kWrites = 7;
  const nb::object increment = torch.attr("autograd").attr("graph").attr("increment_version");
  for (std::uint32_t i = 0; i < kWrites; ++i) increment(tensor);
  const auto holds_version = [&](std::size_t offset) {
    return field_at<std::uint32_t>(field_at(own, counter_), offset) == kWrites;
  };
  version_ = first_offset(kCounterBytes, holds_version, sizeof kWrites);
  expect(version(impl_of(fresh)) == 0);
}

// Every storage that borrows its memory has the same deleter, and no public attribute tells: pinned, loaded and shared
// storages are not resizable either.
void TensorLayout::find_memory(nb::handle torch) {
  const auto borrowing = [&](std::size_t bytes) {
    return torch.attr("frombuffer")(nb::bytearray("abcde", bytes), "dtype"_a = torch.attr("uint8"));
  };
  const std::array<nb::object, 3> tensors{borrowing(3), borrowing(5), empty(torch, 1)};
  const std::uintptr_t first = storage(impl_of(tensors[0])), second = storage(impl_of(tensors[1]));
  const std::uintptr_t owner = storage(impl_of(tensors[2]));
  const auto data_of = [](nb::handle tensor) { return nb::cast<std::uintptr_t>(tensor.attr("data_ptr")()); };
  data_ = offset_of({first, data_of(tensors[0])}, {second, data_of(tensors[1])}, kStorageBytes);
  capacity_ = offset_of({first, 3}, {second, 5}, kStorageBytes);
  deleter_ = first_offset(kStorageBytes, [&](std::size_t offset) {
    const std::uintptr_t word = field_at(first, offset);
    return offset > data_ && word == field_at(second, offset) && word != field_at(owner, offset);
  });
  borrowing_deleter_ = deleter(first);
}

// The indices and the values follow the numbers of sparse and of dense axes. If they are not found, sparse tensors are
// read through Python.
void TensorLayout::find_sparse(nb::handle torch) try {
  const nb::object sparse = empty(torch, 1).attr("view")(1, 1, 1, 1, 1).attr("to_sparse")(3);
  const std::uintptr_t own = impl_of(sparse);
  const auto holds_ranks = [&](std::size_t offset) {
    return offset > type_ && field_at(own, offset) == 3 && field_at(own, offset + kWord) == 2;
  };
  members_ = first_offset(kSparseImplBytes, holds_ranks) + 2 * kWord;
  sparse_keys_ = keys(own);
  expect(storage(sparse_member(own, Member::indices)) == storage(impl_of(sparse.attr("_indices")())));
  expect(storage(sparse_member(own, Member::values)) == storage(impl_of(sparse.attr("_values")())));
} catch (const std::exception&) {
  sparse_keys_ = 0;
}

std::uintptr_t TensorLayout::sparse_member(std::uintptr_t impl, Member member) const {
  const std::uint64_t telling = sparse_keys_ & ~ordinary_keys_;
  const bool is_sparse = (keys(impl) & ~sparse_keys_) == 0 && (keys(impl) & telling) == telling && is_on_host(impl);
  return is_sparse ? field_at(impl, members_ + static_cast<std::size_t>(member) * kWord) : 0;
}

std::int64_t TensorLayout::item_size(std::uintptr_t impl) const { return element_type(type(impl)).size; }

bool TensorLayout::is_plainly_below(std::uintptr_t impl, float limit) const {
  constexpr std::int64_t kFew = 256;
  const std::optional<DType> dtype = element_type(type(impl)).dtype;
  const std::size_t rank = field_at(impl, rank_);
  const std::uintptr_t memory = storage(impl);
  if (!is_ordinary(impl) || !dtype || rank > kInlineRank || memory == 0) return false;
  if (*dtype != DType::float32 || count(impl) > kFew) return !is_float(*dtype);
  std::int64_t length = 1;
  for (std::size_t axis = rank; axis > 0; --axis) {
    const auto size = field_at<std::int64_t>(impl, rank_ + axis * kWord);
    if (size != 1 && field_at<std::int64_t>(impl, rank_ + (axis + kInlineRank) * kWord) != length) return false;
    length *= size;
  }
  const auto* data = field_at<const float*>(memory, data_);
  const auto start = field_at<std::int64_t>(impl, offset_);
  if (data == nullptr || (start + length) * std::int64_t{sizeof(float)} > field_at<std::int64_t>(memory, capacity_)) {
    return false;
  }
  // As integers, which neither raise a floating-point flag nor keep the loop from being vectorised.
  const auto magnitude = [](float value) { return std::bit_cast<std::int32_t>(value) & INT32_MAX; };
  if (length == 1) return magnitude(data[start]) < magnitude(limit);
  int beyond = 0;
  for (const float value : std::span(data + start, length)) beyond |= magnitude(value) >= magnitude(limit) ? 1 : 0;
  return beyond == 0;
}

bool TensorLayout::describe(std::uintptr_t impl, ArrayView& view) const {
  const auto& [dtype, size] = element_type(type(impl));
  const std::size_t rank = field_at(impl, rank_);
  const std::uintptr_t memory = storage(impl);
  if (!dtype || rank > ArrayView::kMaxRank || memory == 0) return false;
  const std::uintptr_t sizes = rank <= kInlineRank ? impl + rank_ + kWord : field_at(impl, rank_ + kWord);
  const std::uintptr_t strides = sizes + std::max(rank, kInlineRank) * kWord;
  const std::int64_t start = field_at<std::int64_t>(impl, offset_) * size;
  std::int64_t end = start + size;
  for (std::size_t axis = 0; axis < rank; ++axis) {
    view.shape[axis] = field_at<std::int64_t>(sizes, axis * kWord);
    view.strides[axis] = field_at<std::int64_t>(strides, axis * kWord) * size;
    end += (view.shape[axis] - 1) * view.strides[axis];
  }
  const std::uintptr_t data = field_at(memory, data_);
  view.data = reinterpret_cast<const void*>(data + start);
  view.dtype = *dtype;
  view.rank = static_cast<int>(rank);
  return count(impl) == 0 || (data != 0 && end <= field_at<std::int64_t>(memory, capacity_));
}

}  // namespace firstfault::python
