# How a user's CMake project finds the libraries.
cmake_minimum_required(VERSION 3.13)
project(consumer C)
find_package(ucx 1.13 REQUIRED)
add_executable(consumer consumer.c)
target_link_libraries(consumer ucx::ucp ucx::ucs ucx::uct)
