# Builds Lua and zstd from their sources, to be linked in with hidden symbols. Distributions' static Lua is not
# position-independent, and a shared copy in a wheel would take the place of the system's.
include(FetchContent)
if(POLICY CMP0135)
  cmake_policy(SET CMP0135 NEW)
endif()

# Debian keeps the sources of its current releases in the first place, and of older ones in the second.
function(flasht_fetch name file hash)
  FetchContent_Declare(${name} URL_HASH SHA256=${hash} SOURCE_SUBDIR none
    URL https://deb.debian.org/debian/pool/main/${file} https://archive.debian.org/debian/pool/main/${file})
  FetchContent_MakeAvailable(${name})
  set(${name}_SOURCE_DIR ${${name}_SOURCE_DIR} PARENT_SCOPE)
endfunction()

flasht_fetch(lua l/lua5.4/lua5.4_5.4.7.orig.tar.gz 9fbf5e28ef86c69858f6d3d34eccc32e911c1a28b4120ff3e84aaa70cfbf1e30)
flasht_fetch(xxhash x/xxhash/xxhash_0.8.3.orig.tar.gz aae608dfe8213dfd05d909a57718ef82f30722c392344583d3f39050c7f29a80)
flasht_fetch(zstd libz/libzstd/libzstd_1.5.7+dfsg.orig.tar.xz
  0c092ef267edce57ba7f3f2645c861f72eaf5e76273c6c3632869423464b90a5)

file(GLOB lua_sources ${lua_SOURCE_DIR}/src/*.c)
list(FILTER lua_sources EXCLUDE REGEX "/luac?\\.c$")
add_library(bundled_lua STATIC EXCLUDE_FROM_ALL ${lua_sources})
target_compile_definitions(bundled_lua PRIVATE LUA_USE_POSIX)
target_compile_options(bundled_lua PRIVATE -w -O2)

file(GLOB zstd_sources ${zstd_SOURCE_DIR}/lib/common/*.c ${zstd_SOURCE_DIR}/lib/*compress/*.c)
add_library(bundled_zstd STATIC ${zstd_sources})
target_compile_definitions(bundled_zstd PRIVATE ZSTD_DISABLE_ASM ZSTD_NO_INLINE ZSTD_TRACE=0)
target_compile_definitions(bundled_zstd PUBLIC ZSTDLIB_VISIBLE= ZSTDERRORLIB_VISIBLE=)
target_compile_options(bundled_zstd PRIVATE -w -O2)

set(LUA_INCLUDE_DIR ${lua_SOURCE_DIR}/src)
set(LUA_LIBRARY bundled_lua)
set(XXHASH_INCLUDE_DIR ${xxhash_SOURCE_DIR})
set(ZSTD_INCLUDE_DIR ${zstd_SOURCE_DIR}/lib)
set(ZSTD_LIBRARY bundled_zstd)
