add_library(check STATIC check.cpp)

file(GLOB test_sources CONFIGURE_DEPENDS *_test.cpp)
foreach(source IN LISTS test_sources)
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE check firstfault::engine)
  add_test(NAME ${name} COMMAND ${name})
endforeach()
