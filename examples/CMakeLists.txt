cmake_minimum_required(VERSION 3.20)
project(flasht_example LANGUAGES C)

find_package(flasht REQUIRED)

add_executable(attention attention.c)
target_link_libraries(attention PRIVATE flasht::flasht ${CMAKE_DL_LIBS})
