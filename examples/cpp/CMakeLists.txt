cmake_minimum_required(VERSION 3.20)
project(check_scenes LANGUAGES CXX)

find_package(firstfault 0.1 REQUIRED)

add_executable(check_scenes check_scenes.cpp)
target_compile_options(check_scenes PRIVATE -g)
target_link_libraries(check_scenes PRIVATE firstfault::engine)
