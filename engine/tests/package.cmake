# Installs the engine, moves the installation, and builds and runs the example against it.
set(work ${ENGINE}/package-test)
file(REMOVE_RECURSE ${work})

function(run)
  execute_process(COMMAND ${ARGN} OUTPUT_QUIET COMMAND_ERROR_IS_FATAL ANY)
endfunction()

run(${CMAKE_COMMAND} --install ${ENGINE} --prefix ${work}/installed)
file(RENAME ${work}/installed ${work}/moved)
run(${CMAKE_COMMAND} -S ${EXAMPLE} -B ${work}/build -G ${GENERATOR} -DCMAKE_CXX_COMPILER=${COMPILER}
  -DCMAKE_PREFIX_PATH=${work}/moved)
run(${CMAKE_COMMAND} --build ${work}/build)

file(WRITE ${work}/good.txt "2  10 5  20 4")
file(WRITE ${work}/parked.txt "1  10 5  0 0  8 2")
file(WRITE ${work}/no_lanes.txt "0  10 5")
file(WRITE ${work}/empty.txt "")

function(expect wanted_status pattern)
  execute_process(COMMAND ${work}/build/check_scenes ${ARGN} WORKING_DIRECTORY ${work}
    RESULT_VARIABLE status ERROR_VARIABLE said)
  if(NOT status EQUAL wanted_status OR NOT said MATCHES "${pattern}")
    message(FATAL_ERROR "check_scenes ${ARGN} gave status ${status}, and said:\n${said}")
  endif()
endfunction()

expect(0 "^$" good.txt)
expect(3 "^parked.txt: 1 NaN and 0 Inf in 3 values, the first at 1\n$" good.txt parked.txt)
expect(3 "number of lanes.*sample 1 \\(empty.txt\\).*simulator::seconds_to_contact" good.txt empty.txt)
cmake_host_system_information(RESULT processor QUERY OS_PLATFORM)
if(processor STREQUAL x86_64)  # elsewhere an integer division by zero does not trap
  expect(3 "integer division by zero.*sample 2 \\(no_lanes.txt\\).*seconds_to_contact[^\n]*check_scenes.cpp:24"
    good.txt good.txt no_lanes.txt)
endif()
