add_library(check STATIC check.cpp)

# These link the kernels alone, so that `make test-neon` cross-compiles nothing else.
set(kernel_tests scan_test clip_test aggregate_test)

file(GLOB test_sources CONFIGURE_DEPENDS *_test.cpp)
foreach(source IN LISTS test_sources)
  get_filename_component(name ${source} NAME_WE)
  if(name IN_LIST kernel_tests)
    add_library(${name}_objects OBJECT ${source})
    target_include_directories(${name}_objects PRIVATE ../include)
    list(APPEND kernel_test_objects $<TARGET_OBJECTS:${name}_objects>)
    add_executable(${name} $<TARGET_OBJECTS:${name}_objects> ${array_objects})
    target_link_libraries(${name} PRIVATE check Threads::Threads)
  else()
    add_executable(${name} ${source})
    target_link_libraries(${name} PRIVATE check firstfault::engine)
  endif()
  add_test(NAME ${name} COMMAND ${name})
endforeach()

if(FIRSTFAULT_SANITIZE MATCHES thread)
  target_compile_definitions(crash_test PRIVATE UNDER_TSAN)
endif()

# The rest is about how the engine is compiled and linked, which a sanitizer changes.
if(FIRSTFAULT_SANITIZE)
  return()
endif()

add_test(NAME kernel_symbols COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} "-DOBJECTS=${kernel_objects}"
  -P ${CMAKE_CURRENT_SOURCE_DIR}/kernel_symbols.cmake)
set_tests_properties(${kernel_tests} kernel_symbols PROPERTIES LABELS kernels)

if(NOT CMAKE_CROSSCOMPILING)
  add_test(NAME package COMMAND ${CMAKE_COMMAND} -DENGINE=${PROJECT_BINARY_DIR} -DCOMPILER=${CMAKE_CXX_COMPILER}
    -DEXAMPLE=${PROJECT_SOURCE_DIR}/../examples/cpp "-DGENERATOR=${CMAKE_GENERATOR}"
    -P ${CMAKE_CURRENT_SOURCE_DIR}/package.cmake)
endif()

if(TARGET kernels_avx512 AND NOT CMAKE_CROSSCOMPILING)
  include(CheckCXXSourceRuns)
  check_cxx_source_runs([[int main() { return !__builtin_cpu_supports("avx2") || __builtin_cpu_supports("avx512vl"); }]]
    HOST_STOPS_AT_AVX2)
endif()
if(HOST_STOPS_AT_AVX2)
  add_executable(avx512_emulated ${kernel_sources} ../src/simd/isa.cpp ${kernel_test_objects}
    "$<FILTER:$<TARGET_OBJECTS:firstfault_arrays>,EXCLUDE,/simd/isa\\.cpp>"
    $<TARGET_OBJECTS:kernels_portable> $<TARGET_OBJECTS:kernels_avx2>)
  target_compile_definitions(avx512_emulated PRIVATE FIRSTFAULT_BUILD=avx512 FIRSTFAULT_AVX512)
  target_compile_options(avx512_emulated PRIVATE -O0 -mavx2 -mfma -mf16c -Wno-psabi -Wno-ignored-attributes
    -include ${CMAKE_CURRENT_SOURCE_DIR}/avx512_emulation.h)
  target_include_directories(avx512_emulated PRIVATE ../include ../src)
  target_link_libraries(avx512_emulated PRIVATE check Threads::Threads)
  set_target_properties(avx512_emulated PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  add_test(NAME avx512_emulated COMMAND avx512_emulated)
endif()
