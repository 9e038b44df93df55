// A reader whose files hold one letter, which says how it is to go wrong.
#include <unistd.h>

#include <cassert>
#include <csignal>
#include <cstdlib>
#include <fstream>

namespace bones {

volatile int zero = 0;
int calls = 0;
bool damaged = false;

int descend(volatile int depth) { return depth < 0 ? 0 : descend(depth + 1) + depth; }

void free_twice() {
  void* volatile block = malloc(8);
  free(block);
  free(block);
}

int measure(char letter, int fatal_call) {
  assert(letter != 'a');
  if (letter == 's') return *reinterpret_cast<volatile int*>(zero);
  if (letter == 'k') raise(SIGKILL);
  if (letter == 'x') exit(9);
  if (letter == 'r') return descend(0);
  if (letter == 'f') free_twice();
  if (damaged && letter != 'i') __builtin_trap();
  damaged |= letter == 'd';
  while (letter == 'h') usleep(1000);
  if (++calls == fatal_call) __builtin_trap();
  return letter;
}

}  // namespace bones

extern "C" int read_bone(const char* path, int fatal_call) {
  char letter = 0;
  std::ifstream(path) >> letter;
  return bones::measure(letter, fatal_call);
}
