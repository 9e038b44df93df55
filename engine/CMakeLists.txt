cmake_minimum_required(VERSION 3.20)
include(cmake/system.cmake)
project(firstfault_engine VERSION 0.1.0 LANGUAGES CXX)

if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12)
  message(FATAL_ERROR "firstfault needs GCC 12 or later, and ${CMAKE_CXX_COMPILER} is ${CMAKE_CXX_COMPILER_VERSION}. "
    "Install a newer one and name it, as in: CXX=g++-12 pip install .")
endif()

option(FIRSTFAULT_TESTS "Build the engine's tests" OFF)
option(FIRSTFAULT_FUZZ "Build the fuzzers with libFuzzer, which needs Clang" OFF)
set(FIRSTFAULT_SANITIZE "" CACHE STRING "A value for -fsanitize, such as address,undefined or thread")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
add_compile_options(-Wall -Wextra)
find_package(Threads REQUIRED)

set(kernel_optimization -O2)
if(FIRSTFAULT_SANITIZE)
  set(kernel_optimization -O1)
  add_compile_options(-fsanitize=${FIRSTFAULT_SANITIZE} -fno-sanitize-recover=all -O1 -g1 -fno-omit-frame-pointer)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${FIRSTFAULT_SANITIZE})
endif()

file(GLOB_RECURSE engine_sources CONFIGURE_DEPENDS src/*.cpp)
set(kernel_sources ${engine_sources})
list(FILTER kernel_sources INCLUDE REGEX "\\.isa\\.cpp$")
list(FILTER engine_sources EXCLUDE REGEX "\\.isa\\.cpp$")

# Each src/rules/kernels/NN_name.cpp defines the rule `name`, and explain.cpp tries them in this order.
file(GLOB kernel_rules CONFIGURE_DEPENDS src/rules/kernels/*.cpp)
list(TRANSFORM kernel_rules REPLACE "^.*/[0-9]+_(.+)\\.cpp$" "\\1")
list(JOIN kernel_rules "," kernel_rules)
set_source_files_properties(src/rules/explain.cpp PROPERTIES COMPILE_DEFINITIONS FIRSTFAULT_KERNEL_RULES=${kernel_rules})

# Every *.isa.cpp is compiled once per instruction set. The list must agree with `with_isa` in src/simd/dispatch.h.
function(add_kernel_build isa)
  add_library(kernels_${isa} OBJECT ${kernel_sources})
  string(TOUPPER ${isa} upper)
  target_compile_definitions(kernels_${isa} PRIVATE FIRSTFAULT_BUILD=${isa} FIRSTFAULT_${upper})
  target_compile_options(kernels_${isa} PRIVATE ${kernel_optimization} -ffp-contract=fast -Wno-psabi ${ARGN})
  target_include_directories(kernels_${isa} PRIVATE include src)
  set(kernel_objects ${kernel_objects} $<TARGET_OBJECTS:kernels_${isa}> PARENT_SCOPE)
endfunction()

add_kernel_build(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  add_kernel_build(avx2 -mavx2 -mfma -mf16c)
  add_kernel_build(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_kernel_build(neon)
endif()

# What the kernels need and nothing else, so that their tests cross-compile in seconds.
set(array_sources ${engine_sources})
list(FILTER array_sources INCLUDE REGEX "/src/((array|message)\\.cpp|(simd|scan|clip|state|aggregate)/[^/]*)$")
list(REMOVE_ITEM engine_sources ${array_sources})
add_library(firstfault_arrays OBJECT ${array_sources})
target_include_directories(firstfault_arrays PRIVATE include src)
set(array_objects $<TARGET_OBJECTS:firstfault_arrays> ${kernel_objects})

add_library(firstfault_engine STATIC ${engine_sources} ${array_objects})
add_library(firstfault::engine ALIAS firstfault_engine)
target_compile_features(firstfault_engine PUBLIC cxx_std_20)
target_include_directories(firstfault_engine PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> PRIVATE src)
target_link_libraries(firstfault_engine PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

# Not as a part of the Python package, or of another project.
if(CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
  include(cmake/package.cmake)
endif()

if(FIRSTFAULT_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(FIRSTFAULT_TESTS OR FIRSTFAULT_FUZZ)
  add_subdirectory(fuzz)
endif()
