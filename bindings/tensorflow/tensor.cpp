#include "tensorflow/tensor.h"

#include <dlfcn.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include "unlocked.h"

namespace firstfault::python::tensorflow {
namespace {

constexpr int kFloat32 = 1, kInt64 = 9, kResource = 20;  // of TensorFlow's DataType

// Every pointer of TensorFlow's is opaque here.
struct Api {
  void* library;

  template <class Function>
  Function* find(const char* name) const {
    void* found = library == nullptr ? nullptr : dlsym(library, name);
    if (found == nullptr) throw std::runtime_error(std::string("this build of TensorFlow does not export ") + name);
    return reinterpret_cast<Function*>(found);
  }

#define FIRSTFAULT_FIND(member, name, ...) std::add_pointer_t<__VA_ARGS__> member = find<__VA_ARGS__>(name)
  // These three join the C API to Python. They are declared in tensorflow/python/eager, and have C++ linkage.
  FIRSTFAULT_FIND(id, "_Z16PyEagerTensor_IDPK7_object", std::int64_t(PyObject*));
  FIRSTFAULT_FIND(handle, "_Z18EagerTensor_HandlePK7_object", void*(PyObject*));
  FIRSTFAULT_FIND(wrap, "_Z21EagerTensorFromHandleP16TFE_TensorHandleb", PyObject*(void*, bool));

  FIRSTFAULT_FIND(new_status, "TF_NewStatus", void*());
  FIRSTFAULT_FIND(delete_status, "TF_DeleteStatus", void(void*));
  FIRSTFAULT_FIND(code, "TF_GetCode", int(void*));
  FIRSTFAULT_FIND(message, "TF_Message", const char*(void*));

  FIRSTFAULT_FIND(allocate, "TF_AllocateTensor", void*(int, const std::int64_t*, int, std::size_t));
  FIRSTFAULT_FIND(tensor_data, "TF_TensorData", void*(void*));
  FIRSTFAULT_FIND(delete_tensor, "TF_DeleteTensor", void(void*));

  FIRSTFAULT_FIND(new_handle, "TFE_NewTensorHandle", void*(void*, void*));
  FIRSTFAULT_FIND(share_handle, "TFE_TensorHandleCopySharingTensor", void*(void*, void*));
  FIRSTFAULT_FIND(delete_handle, "TFE_DeleteTensorHandle", void(void*));
  FIRSTFAULT_FIND(dtype, "TFE_TensorHandleDataType", int(void*));
  FIRSTFAULT_FIND(count, "TFE_TensorHandleNumElements", std::int64_t(void*, void*));
  FIRSTFAULT_FIND(device, "TFE_TensorHandleBackingDeviceName", const char*(void*, void*));
  FIRSTFAULT_FIND(data, "TFE_TensorHandleDevicePointer", void*(void*, void*));

  FIRSTFAULT_FIND(new_op, "TFE_NewOp", void*(void*, const char*, void*));
  FIRSTFAULT_FIND(delete_op, "TFE_DeleteOp", void(void*));
  FIRSTFAULT_FIND(add_input, "TFE_OpAddInput", void(void*, void*, void*));
  FIRSTFAULT_FIND(add_inputs, "TFE_OpAddInputList", void(void*, void**, int, void*));
  FIRSTFAULT_FIND(set_type, "TFE_OpSetAttrType", void(void*, const char*, int));
  FIRSTFAULT_FIND(set_types, "TFE_OpSetAttrTypeList", void(void*, const char*, const int*, int));
  FIRSTFAULT_FIND(execute, "TFE_Execute", void(void*, void**, int*, void*));

  FIRSTFAULT_FIND(executor, "TFE_ContextGetExecutorForThread", void*(void*));
  FIRSTFAULT_FIND(is_async, "TFE_ExecutorIsAsync", bool(void*));
  FIRSTFAULT_FIND(wait, "TFE_ExecutorWaitForAllPendingNodes", void(void*, void*));
  FIRSTFAULT_FIND(delete_executor, "TFE_DeleteExecutor", void(void*));
#undef FIRSTFAULT_FIND
};

struct Modules {
  nb::object context, tensors, tensor_type;
};

// These two are never released, as tensors may be dropped until the interpreter is gone.
const Api* api = nullptr;
const Modules* modules = nullptr;
enum class Access : std::uint8_t { python, untested, direct } access = Access::python;

using Owned = std::unique_ptr<void, void (*)(void*)>;

class Status {
 public:
  [[nodiscard]] void* get() const { return status_.get(); }
  [[nodiscard]] bool is_ok() const { return api->code(get()) == 0; }
  void check() const {
    if (!is_ok()) throw std::runtime_error(api->message(get()));
  }

 private:
  Owned status_{api->new_status(), api->delete_status};
};

nb::object python_context() {
  nb::object context = FIRSTFAULT_ATTR(modules->context, "_context");
  return context.is_none() ? modules->context.attr("context")() : context;
}

void* native_context() {
  const nb::object capsule = FIRSTFAULT_ATTR(python_context(), "_context_handle");
  void* context = PyCapsule_GetPointer(capsule.ptr(), PyCapsule_GetName(capsule.ptr()));
  if (context == nullptr) throw nb::python_error();
  return context;
}

// Under asynchronous execution a result is not there yet, and an operation ahead of it may need the GIL.
void wait_for_results(void* context) {
  const Owned executor(api->executor(context), api->delete_executor);
  if (!api->is_async(executor.get())) return;
  const Status ignored;  // the error stays with the executor, for the program to meet
  const nb::gil_scoped_release released;
  api->wait(executor.get(), ignored.get());
}

// Builds one operation, and runs it on the device of the variables that it is given.
class Operation {
 public:
  explicit Operation(const char* kind) : op_(api->new_op(context_, kind, status_.get()), api->delete_op) {
    status_.check();
  }

  [[nodiscard]] void* get() const { return op_.get(); }

  void add(void* input) {
    api->add_input(get(), input, status_.get());
    status_.check();
  }

  void add(std::span<void*> inputs) {
    api->add_inputs(get(), inputs.data(), static_cast<int>(inputs.size()), status_.get());
    status_.check();
  }

  void run(std::span<void*> results) {
    int count = static_cast<int>(results.size());
    {
      const nb::gil_scoped_release released;  // TensorFlow's threads may all be waiting for it, in a `py_function`
      api->execute(get(), results.data(), &count, status_.get());
    }
    status_.check();
    wait_for_results(context_);
  }

 private:
  Status status_;
  void* context_ = native_context();
  Owned op_;
};

void* handle_of(nb::handle tensor) {
  if (!is_tensor(tensor)) throw nb::type_error("expected an eager tensor");
  return api->handle(tensor.ptr());
}

std::optional<DType> engine_dtype(int dtype) {
  switch (dtype) {
    case kFloat32: return DType::float32;
    case 2: return DType::float64;
    case 3: return DType::int32;
    case 4: return DType::uint8;
    case 5: return DType::int16;
    case 6: return DType::int8;
    case kInt64: return DType::int64;
    case 10: return DType::boolean;
    case 14: return DType::bfloat16;
    case 19: return DType::float16;
    default: return std::nullopt;
  }
}

void find_api(const char* library) {
  const Api found{dlopen(library, RTLD_LAZY | RTLD_NOLOAD)};
  if (api == nullptr) api = new Api(found);
}

// Throws unless the C API finds in a tensor what Python put there, and gives it back.
void test_api() {
  const std::vector<float> values{2, 3, 5};
  const nb::object tensor = modules->tensor_type(nb::cast(values), modules->tensors.attr("HOST"), kFloat32);
  const auto require = [](bool holds) {
    if (!holds) throw std::runtime_error("TensorFlow's C API and its Python disagree about a tensor");
  };
  require(api->id(tensor.ptr()) == nb::cast<std::int64_t>(tensor.attr("_id")));
  const Status status;
  void* handle = api->handle(tensor.ptr());
  require(handle != nullptr && api->dtype(handle) == kFloat32 && api->count(handle, status.get()) == 3);
  wait_for_results(native_context());
  const void* data = api->data(handle, status.get());
  require(status.is_ok() && data != nullptr &&
          std::equal(values.begin(), values.end(), static_cast<const float*>(data)));
  const nb::object wrapped = nb::steal(api->wrap(api->share_handle(handle, status.get()), false));
  if (!wrapped.is_valid()) throw nb::python_error();
  require(is_tensor(wrapped));
}

template <class Attempt>
bool succeeds(Attempt attempt) {
  try {
    attempt();
    return true;
  } catch (const std::exception& error) {
    modules->tensors.attr("note_slow_path")(error.what());
    return false;
  }
}

}  // namespace

void load_api(const char* library, nb::object context, nb::object tensors) {
  nb::object tensor_type = tensors.attr("ops").attr("EagerTensor");
  if (modules == nullptr) modules = new Modules{std::move(context), std::move(tensors), std::move(tensor_type)};
  access = succeeds([&] { find_api(library); }) ? Access::untested : Access::python;
}

bool has_api() {
  if (access == Access::untested) [[unlikely]] {
    access = Access::python;  // for the other threads, meanwhile
    if (succeeds(test_api)) access = Access::direct;
  }
  return access == Access::direct;
}

nb::object thread_context() { return FIRSTFAULT_ATTR(python_context(), "_thread_local_data"); }
bool is_eager() { return FIRSTFAULT_ATTR(thread_context(), "is_eager").is(Py_True); }

bool is_tensor(nb::handle object) { return object.type().is(modules->tensor_type); }

bool is_resource(nb::handle tensor) {
  if (!is_tensor(tensor)) return false;
  return (has_api() ? api->dtype(api->handle(tensor.ptr())) : nb::cast<int>(tensor.attr("_datatype_enum")())) ==
         kResource;
}

std::int64_t id_of(nb::handle tensor) {
  return is_tensor(tensor) && has_api() ? api->id(tensor.ptr()) : nb::cast<std::int64_t>(tensor.attr("_id"));
}

std::int64_t count_of(nb::handle tensor) {
  if (!is_tensor(tensor)) return 0;
  if (!has_api()) return nb::cast<std::int64_t>(tensor.attr("_num_elements")());
  const Status status;
  const std::int64_t count = api->count(handle_of(tensor), status.get());
  return status.is_ok() ? count : 0;
}

void Tensor::Release::operator()(void* handle) const { api->delete_handle(handle); }

Tensor Tensor::of(nb::handle tensor) {
  if (!has_api()) return Tensor(nb::borrow(tensor));
  const Status status;
  Tensor shared(api->share_handle(handle_of(tensor), status.get()));
  status.check();
  wait_for_results(native_context());
  return shared;
}

Tensor Tensor::copy_of(int dtype, std::span<const std::int64_t> shape, std::span<const std::byte> values) {
  const Owned tensor(api->allocate(dtype, shape.data(), static_cast<int>(shape.size()), values.size()),
                     api->delete_tensor);
  if (tensor == nullptr || (!values.empty() && api->tensor_data(tensor.get()) == nullptr)) throw std::bad_alloc();
  if (!values.empty()) std::memcpy(api->tensor_data(tensor.get()), values.data(), values.size());
  const Status status;
  Tensor made(api->new_handle(tensor.get(), status.get()));
  status.check();
  return made;
}

std::vector<Tensor> Tensor::read(std::span<const nb::object> handles, std::span<const int> dtypes) {
  std::vector<Tensor> values;
  values.reserve(handles.size());
  if (!has_api()) {
    const std::vector given(handles.begin(), handles.end());
    for (const nb::handle value : modules->tensors.attr("read")(given, std::vector(dtypes.begin(), dtypes.end()))) {
      values.push_back(Tensor(nb::borrow(value)));
    }
    return values;
  }
  std::vector<void*> inputs, results(handles.size());
  inputs.reserve(handles.size());
  for (const nb::object& handle : handles) inputs.push_back(handle_of(handle));
  Operation op(inputs.size() == 1 ? "ReadVariableOp" : "_ReadVariablesOp");
  if (inputs.size() == 1) {
    op.add(inputs[0]);
    api->set_type(op.get(), "dtype", dtypes[0]);
  } else {
    op.add(inputs);
    api->set_types(op.get(), "dtypes", dtypes.data(), static_cast<int>(dtypes.size()));
  }
  op.run(results);
  for (void* result : results) values.push_back(Tensor(result));
  return values;
}

Tensor Tensor::gather(nb::handle handle, int dtype, std::span<const std::int64_t> rows) {
  const Tensor indices = copy_of(kInt64, std::array{std::ssize(rows)}, std::as_bytes(rows));
  Operation op("ResourceGather");
  op.add(handle_of(handle));
  op.add(indices.handle_.get());
  api->set_type(op.get(), "dtype", dtype);
  void* result = nullptr;
  op.run({&result, 1});
  return Tensor(result);
}

nb::object Tensor::to_python() const {
  if (python_.is_valid()) return python_;
  const Status status;
  void* shared = api->share_handle(handle_.get(), status.get());
  status.check();
  nb::object tensor = nb::steal(api->wrap(shared, false));
  if (!tensor.is_valid()) throw nb::python_error();
  return tensor;
}

std::optional<ArrayView> Tensor::view() const {
  if (handle_ == nullptr) return std::nullopt;
  const auto dtype = engine_dtype(api->dtype(handle_.get()));
  if (!dtype) return std::nullopt;
  const Status status;
  const char* device = api->device(handle_.get(), status.get());
  if (!status.is_ok() || std::string_view(device) != "/job:localhost/replica:0/task:0/device:CPU:0") return {};
  const void* data = api->data(handle_.get(), status.get());
  if (!status.is_ok()) return std::nullopt;
  const std::int64_t count = api->count(handle_.get(), status.get());
  status.check();
  return ArrayView::flat(data, *dtype, count);
}

Stats Tensor::stats() const {
  if (const auto values = view()) return stats_of(*values);
  return nb::cast<Stats>(modules->tensors.attr("stats_of")(to_python()));
}

double Tensor::number() const {
  if (const auto values = view(); values && values->count() == 1) return values->at(0);
  return nb::cast<double>(modules->tensors.attr("number_in")(to_python()));
}

Stats stats_of(const ArrayView& view) {
  if (!is_float(view.dtype)) return {};
  const UnlockedIfLarge unlocked({&view, 1});
  return scan(view);
}

std::vector<Stats> stats_on_device(std::span<const Tensor> tensors) {
  nb::list given;
  for (const Tensor& tensor : tensors) given.append(tensor.to_python());
  return nb::cast<std::vector<Stats>>(modules->tensors.attr("stats_on_device")(given));
}

}  // namespace firstfault::python::tensorflow
