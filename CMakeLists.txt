cmake_minimum_required(VERSION 3.20)
include(engine/cmake/system.cmake)
project(firstfault_python LANGUAGES CXX)

set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(FIRSTFAULT_ENGINE "" CACHE PATH "Where the engine is already installed, so that it is not compiled again")
if(FIRSTFAULT_ENGINE)
  find_package(firstfault CONFIG REQUIRED PATHS ${FIRSTFAULT_ENGINE} NO_DEFAULT_PATH)
else()
  add_subdirectory(engine)
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

file(GLOB_RECURSE binding_sources CONFIGURE_DEPENDS bindings/*.cpp)
# NOMINSIZE: the tape's per-call path lives here, and nanobind would otherwise compile it for size.
nanobind_add_module(_extension NOMINSIZE LTO NB_SUPPRESS_WARNINGS ${binding_sources})
target_compile_features(_extension PRIVATE cxx_std_20)
target_compile_options(_extension PRIVATE -Wall -Wextra -fno-plt)
target_include_directories(_extension PRIVATE bindings)
target_link_libraries(_extension PRIVATE firstfault::engine)
install(TARGETS _extension LIBRARY DESTINATION firstfault/_native)

nanobind_add_stub(native_stub MODULE _extension OUTPUT _extension.pyi PYTHON_PATH $<TARGET_FILE_DIR:_extension> DEPENDS _extension
  PATTERN_FILE ${CMAKE_CURRENT_SOURCE_DIR}/bindings/stub_patterns.txt)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_extension.pyi DESTINATION firstfault/_native)
