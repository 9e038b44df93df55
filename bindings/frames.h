// Walks the interpreter's own frames. Python's public way makes an object for each frame that it passes, and on some
// versions reads a local only by filling `f_locals`, which would keep all the frame's tensors alive.
#pragma once

#include <Python.h>
#include <frameobject.h>

#if PY_VERSION_HEX >= 0x030B0000 && PY_VERSION_HEX < 0x030C0000
#define Py_BUILD_CORE
#include <internal/pycore_frame.h>
#undef Py_BUILD_CORE
#endif

#include <cstddef>
#include <cstdint>

namespace firstfault::python {

// Refers to a frame that is running, or to none. It allocates nothing, so a signal handler may use all but `local`.
class RunningFrame {
 public:
  RunningFrame() = default;
  // Returns a thread's innermost frame.
  static RunningFrame of(PyThreadState* thread);

  explicit operator bool() const { return frame_ != nullptr; }
  [[nodiscard]] RunningFrame caller() const;
  // Returns null for some of the frames that the interpreter adds for itself. `is_added` knows the others.
  [[nodiscard]] PyCodeObject* code() const;
  // From 3.13 on, the one around a constructor has its code in read-only memory, where even reading `co_code` crashes.
  [[nodiscard]] static bool is_added(PyCodeObject* code) {
    return PyUnicode_CompareWithASCIIString(code->co_filename, "<shim>") == 0 ||
           PyUnicode_CompareWithASCIIString(code->co_filename, "__init__") == 0;
  }
  // Returns the offset of the instruction that is running, in bytes.
  [[nodiscard]] int offset() const;
  [[nodiscard]] PyObject* globals() const;
  // Returns a borrowed reference to a local or to the contents of its cell, or null if it is not bound.
  [[nodiscard]] PyObject* local(int index) const {
    PyObject* value = local_or_cell(index);
    return value != nullptr && PyCell_Check(value) ? PyCell_GET(value) : value;
  }

 private:
#if PY_VERSION_HEX >= 0x030C0000
  // How a frame begins in these versions, whose own header is not for C++.
  struct Frame {
    std::uintptr_t code;
    Frame* previous;
    std::uintptr_t function;
    PyObject* globals;
  };

  // From 3.14 on, a frame's references have flags in their lowest bits.
  static PyObject* untagged(std::uintptr_t word) { return reinterpret_cast<PyObject*>(word & ~std::uintptr_t{3}); }
  static std::size_t find_locals();
#elif PY_VERSION_HEX >= 0x030B0000
  using Frame = _PyInterpreterFrame;
#else
  using Frame = PyFrameObject;
#endif

  explicit RunningFrame(Frame* frame) : frame_(frame) {}
  [[nodiscard]] PyObject* local_or_cell(int index) const;

  Frame* frame_;
};

#if PY_VERSION_HEX >= 0x030C0000

inline RunningFrame RunningFrame::of(PyThreadState* thread) {
#if PY_VERSION_HEX >= 0x030D0000
  return RunningFrame(reinterpret_cast<Frame*>(thread->current_frame));
#else
  return RunningFrame(reinterpret_cast<Frame*>(thread->cframe->current_frame));
#endif
}
inline RunningFrame RunningFrame::caller() const { return RunningFrame(frame_->previous); }
inline PyCodeObject* RunningFrame::code() const {
  PyObject* code = untagged(frame_->code);
  return code != nullptr && PyCode_Check(code) ? reinterpret_cast<PyCodeObject*>(code) : nullptr;
}
inline int RunningFrame::offset() const {
  return PyUnstable_InterpreterFrame_GetLasti(reinterpret_cast<_PyInterpreterFrame*>(frame_));
}
inline PyObject* RunningFrame::globals() const { return frame_->globals; }
inline PyObject* RunningFrame::local_or_cell(int index) const {
  static std::size_t first = 0;
  if (first == 0) first = find_locals();
  return untagged(reinterpret_cast<const std::uintptr_t*>(frame_)[first + index]);
}

#elif PY_VERSION_HEX >= 0x030B0000

inline RunningFrame RunningFrame::of(PyThreadState* thread) { return RunningFrame(thread->cframe->current_frame); }
inline RunningFrame RunningFrame::caller() const { return RunningFrame(frame_->previous); }
inline PyCodeObject* RunningFrame::code() const { return frame_->f_code; }
inline int RunningFrame::offset() const { return _PyInterpreterFrame_LASTI(frame_) * 2; }
inline PyObject* RunningFrame::globals() const { return frame_->f_globals; }
inline PyObject* RunningFrame::local_or_cell(int index) const { return frame_->localsplus[index]; }

#else

inline RunningFrame RunningFrame::of(PyThreadState* thread) { return RunningFrame(thread->frame); }
inline RunningFrame RunningFrame::caller() const { return RunningFrame(frame_->f_back); }
inline PyCodeObject* RunningFrame::code() const { return frame_->f_code; }
inline int RunningFrame::offset() const { return frame_->f_lasti * 2; }
inline PyObject* RunningFrame::globals() const { return frame_->f_globals; }
inline PyObject* RunningFrame::local_or_cell(int index) const { return frame_->f_localsplus[index]; }

#endif

}  // namespace firstfault::python
