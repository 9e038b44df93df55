#include "crash/python_stack.h"

#include <array>
#include <charconv>
#include <cstdint>

#include "frames.h"

namespace firstfault::python {
namespace {

PyThreadState* main_thread = nullptr;

class Writer {
 public:
  explicit Writer(std::span<char> room) : room_(room) {}

  // False once the room is full.
  bool frame(PyCodeObject* code, int offset) {
    int line = 0, column = -1, end_column = -1;
#if PY_VERSION_HEX >= 0x030B0000
    int end_line = 0;
    PyCode_Addr2Location(code, offset, &line, &column, &end_line, &end_column);
    if (end_line != line) end_column = -1;
#else
    line = PyCode_Addr2Line(code, offset);
#endif
    text(code->co_name);
    text(code->co_filename);
    for (const int value : {line > 0 ? line : code->co_firstlineno, column, end_column}) number(value);
    if (used_ <= room_.size()) whole_ = used_;
    return used_ <= room_.size();
  }

  [[nodiscard]] std::size_t size() const { return whole_; }

 private:
  void put(std::uint32_t byte) {
    if (used_++ < room_.size()) room_[used_ - 1] = static_cast<char>(byte);
  }

  void text(PyObject* string) {
    for (Py_ssize_t index = 0; index < PyUnicode_GET_LENGTH(string) && used_ <= room_.size(); ++index) {
      const Py_UCS4 letter = PyUnicode_READ_CHAR(string, index);
      unsigned more = (letter >= 0x80 ? 1 : 0) + (letter >= 0x800 ? 1 : 0) + (letter >= 0x10000 ? 1 : 0);
      put(more == 0 ? letter : (0xFF80U >> more) | (letter >> (6 * more)));
      while (more-- > 0) put(0x80U | ((letter >> (6 * more)) & 0x3FU));
    }
    put(0);
  }

  void number(int value) {
    std::array<char, 12> digits{};
    const char* end = std::to_chars(digits.begin(), digits.end(), value).ptr;
    for (const char* digit = digits.data(); digit != end; ++digit) put(*digit);
    put(0);
  }

  std::span<char> room_;
  std::size_t used_ = 0, whole_ = 0;
};

void walk(PyThreadState* thread, Writer& writer) {
  for (RunningFrame frame = RunningFrame::of(thread); frame; frame = frame.caller()) {
    PyCodeObject* code = frame.code();
    if (code != nullptr && !RunningFrame::is_added(code) && !writer.frame(code, frame.offset())) return;
  }
}

}  // namespace

void remember_main_thread() { main_thread = PyThreadState_Get(); }

std::size_t write_python_stack(std::span<char> room) {
  if (Py_IsInitialized() == 0) return 0;
  PyThreadState* own = PyGILState_GetThisThreadState();
  Writer writer(room);
  if (PyThreadState* thread = own != nullptr ? own : main_thread) walk(thread, writer);
  return writer.size();
}

}  // namespace firstfault::python
