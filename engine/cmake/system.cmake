# Included before project(), which on a system without a compiler would fail first, and for the wrong reason.
set(firstfault_system "${CMAKE_SYSTEM_NAME}")
if(NOT firstfault_system)
  set(firstfault_system "${CMAKE_HOST_SYSTEM_NAME}")
endif()
if(NOT firstfault_system STREQUAL "Linux")
  message(FATAL_ERROR "firstfault runs only on Linux, and this is ${firstfault_system}. "
    "Install it in a Linux container or virtual machine, or on Windows in WSL 2.")
endif()
