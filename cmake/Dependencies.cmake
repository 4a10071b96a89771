find_package(Threads REQUIRED)

function(flasht_require package)
  foreach(variable IN LISTS ARGN)
    if(NOT ${variable})
      message(FATAL_ERROR "${variable} was not found. On Debian or Ubuntu: apt-get install ${package}")
    endif()
  endforeach()
endfunction()

if(FLASHT_BUNDLE)
  include(${CMAKE_CURRENT_LIST_DIR}/Bundle.cmake)
  return()
endif()

find_path(XXHASH_INCLUDE_DIR xxhash.h)
flasht_require(libxxhash-dev XXHASH_INCLUDE_DIR)

find_path(ZSTD_INCLUDE_DIR zstd.h)
find_library(ZSTD_LIBRARY zstd)
flasht_require(libzstd-dev ZSTD_INCLUDE_DIR ZSTD_LIBRARY)

# The shared Lua: distributions' static one is not position-independent.
if(FLASHT_JIT)
  find_package(Lua 5.4 EXACT QUIET)
  flasht_require(liblua5.4-dev LUA_FOUND)
endif()
