// Stands in for what NCCL does on a rank that waits: the main thread is in the CUDA driver, with no frame of c10d's,
// and the watchdog's thread ends the process with an exception that nothing catches.
#include <unistd.h>

#include <stdexcept>
#include <string>
#include <thread>

extern "C" void cudaStreamSynchronize() {
  while (true) pause();
}

extern "C" void start_watchdog(const char* message, unsigned seconds) {
  std::thread([text = std::string(message), seconds] {
    sleep(seconds);
    throw std::runtime_error(text);
  }).detach();
}
