add_library(check STATIC check.cpp)

# These link the kernels alone, so that `make test-neon` cross-compiles nothing else.
set(kernel_tests scan_test clip_test)

file(GLOB test_sources CONFIGURE_DEPENDS *_test.cpp)
foreach(source IN LISTS test_sources)
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  add_test(NAME ${name} COMMAND ${name})
  if(name IN_LIST kernel_tests)
    target_include_directories(${name} PRIVATE ../include)
    target_sources(${name} PRIVATE ${array_objects})
    target_link_libraries(${name} PRIVATE check Threads::Threads)
    set_tests_properties(${name} PROPERTIES LABELS kernels)
  else()
    target_link_libraries(${name} PRIVATE check firstfault::engine)
  endif()
endforeach()

add_test(NAME kernel_symbols
  COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} "-DOBJECTS=${kernel_objects}" -P ${CMAKE_CURRENT_SOURCE_DIR}/kernel_symbols.cmake)
set_tests_properties(kernel_symbols PROPERTIES LABELS kernels)
