// Declares the parts of the DLPack ABI, version 1, that are read here.
#pragma once

#include <cstdint>
#include <optional>

#include "firstfault/array.h"

namespace firstfault::python::dlpack {

// Mirrors DLTensor.
struct Tensor {
  void* data;
  std::int32_t device_type, device_id;
  std::int32_t rank;
  std::uint8_t type_code, type_bits;
  std::uint16_t type_lanes;
  const std::int64_t* shape;
  const std::int64_t* strides;  // in elements; null means row-major
  std::uint64_t byte_offset;
};

constexpr std::int32_t kHost = 1;

constexpr int type_key(int code, int bits) { return code * 256 + bits; }

inline std::optional<DType> dtype_of(const Tensor& tensor) {
  enum Code : std::uint8_t { kInt = 0, kUnsigned = 1, kFloat = 2, kBFloat = 4, kBool = 6, kE4M3 = 10, kE5M2 = 12 };
  if (tensor.type_lanes != 1) return std::nullopt;
  switch (type_key(tensor.type_code, tensor.type_bits)) {
    case type_key(kFloat, 64): return DType::float64;
    case type_key(kFloat, 32): return DType::float32;
    case type_key(kFloat, 16): return DType::float16;
    case type_key(kBFloat, 16): return DType::bfloat16;
    case type_key(kE4M3, 8): return DType::float8_e4m3fn;
    case type_key(kE5M2, 8): return DType::float8_e5m2;
    case type_key(kInt, 64): return DType::int64;
    case type_key(kInt, 32): return DType::int32;
    case type_key(kInt, 16): return DType::int16;
    case type_key(kInt, 8): return DType::int8;
    case type_key(kUnsigned, 8): return DType::uint8;
    case type_key(kBool, 8): return DType::boolean;
    default: return std::nullopt;
  }
}

// Fills `view`, or returns false for a tensor that the engine cannot read.
inline bool fill(const Tensor& tensor, ArrayView& view) {
  const auto dtype = dtype_of(tensor);
  if (!dtype || tensor.device_type != kHost || tensor.rank > ArrayView::kMaxRank) return false;
  view.data = static_cast<const std::byte*>(tensor.data) + tensor.byte_offset;
  view.dtype = *dtype;
  view.rank = tensor.rank;
  const std::int64_t size = tensor.type_bits / 8;
  std::int64_t dense = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    view.shape[axis] = tensor.shape[axis];
    view.strides[axis] = size * (tensor.strides != nullptr ? tensor.strides[axis] : dense);
    dense *= tensor.shape[axis];
  }
  return true;
}

}  // namespace firstfault::python::dlpack
