# A build of a kernel may export only functions that have its instruction set as a template argument. The linker could
# give any other, wide instructions and all, to code that runs on a processor without them.
foreach(object IN LISTS OBJECTS)
  execute_process(COMMAND ${NM} -g -C --defined-only ${object} OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
  if(NOT symbols MATCHES "<\\(firstfault::Isa\\)[0-9]+>")
    message(FATAL_ERROR "${object} exports no kernel")
  endif()
  string(REGEX REPLACE "[^\n]*(<\\(firstfault::Isa\\)[0-9]+>|__gxx_personality|__clang_call_terminate)[^\n]*\n" ""
    others "${symbols}")
  if(others)
    message(FATAL_ERROR "${object} exports code that other builds could share:\n${others}")
  endif()
endforeach()
