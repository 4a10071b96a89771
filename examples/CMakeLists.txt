cmake_minimum_required(VERSION 3.20)
project(flasht_example LANGUAGES C)

find_package(flasht REQUIRED)

foreach(name attention serving)
  add_executable(${name} ${name}.c)
  target_link_libraries(${name} PRIVATE flasht::flasht ${CMAKE_DL_LIBS})
endforeach()
