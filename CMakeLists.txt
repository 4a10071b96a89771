cmake_minimum_required(VERSION 3.20)

file(STRINGS runtime/flasht.h version_line REGEX "^#define FLASHT_VERSION ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(flasht VERSION ${version} DESCRIPTION "Exact attention on NVIDIA GPUs" LANGUAGES C)

option(FLASHT_JIT "Include the generator. OFF gives a pack-only runtime with no Lua." ON)
option(FLASHT_BUNDLE "Download Lua, zstd and xxHash, and link them in" OFF)
option(FLASHT_TESTS "Build the tests and benchmarks" OFF)
option(FLASHT_WERROR "Treat warnings as errors" OFF)
set(FLASHT_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")
set(FLASHT_NVRTC_DIR "" CACHE PATH "A last place to look for libnvrtc at run time")

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES AND CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-Wall -Wextra -Wshadow -Wconversion $<$<BOOL:${FLASHT_WERROR}>:-Werror>)
if(FLASHT_SANITIZE)
  add_compile_options(-fsanitize=${FLASHT_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -g)
  add_link_options(-fsanitize=${FLASHT_SANITIZE})
endif()

include(GNUInstallDirs)
include(cmake/Dependencies.cmake)

# Everything in the library. The program and the tests link it whole, to reach what it does not export.
add_library(flasht_core STATIC
  generator/error.c generator/files.c generator/hash.c generator/kernel_list.c generator/key.c generator/overrides.c
  generator/mod.c generator/mod_band.c generator/mod_graph.c generator/mod_parser.c generator/mod_text.c
  generator/pack_read.c
  runtime/api.c runtime/band.c runtime/device.c runtime/driver.c runtime/kernel.c runtime/launch.c runtime/lookup.c
  runtime/mistakes.c runtime/mods.c runtime/packs.c runtime/params.c runtime/parts.c runtime/problem.c runtime/record.c
  runtime/recording.c runtime/settings.c runtime/splits.c runtime/tensor_maps.c runtime/tensors.c runtime/version_1.c
  runtime/work.c)
target_include_directories(flasht_core PUBLIC ${PROJECT_SOURCE_DIR})
target_include_directories(flasht_core SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR} ${ZSTD_INCLUDE_DIR})
target_compile_definitions(flasht_core PUBLIC _GNU_SOURCE FLASHT_JIT=$<BOOL:${FLASHT_JIT}>)
target_link_libraries(flasht_core PUBLIC ${ZSTD_LIBRARY} Threads::Threads ${CMAKE_DL_LIBS} m)

function(flasht_embed name root)
  set(output ${PROJECT_BINARY_DIR}/${name}.c)
  add_custom_command(OUTPUT ${output}
    COMMAND ${CMAKE_COMMAND} -DNAME=${name} -DROOT=${root} "-DFILES=${ARGN}" -DOUTPUT=${output}
            -P ${PROJECT_SOURCE_DIR}/cmake/EmbedFiles.cmake
    DEPENDS ${ARGN} cmake/EmbedFiles.cmake
    VERBATIM)
  target_sources(flasht_core PRIVATE ${output})
endfunction()

if(FLASHT_JIT)
  file(GLOB_RECURSE templates CONFIGURE_DEPENDS templates/*.lua templates/*.cu templates/*.in)
  flasht_embed(ft_embedded_templates ${PROJECT_SOURCE_DIR}/templates ${templates})
  flasht_embed(ft_embedded_tuning ${PROJECT_SOURCE_DIR}/generated ${PROJECT_SOURCE_DIR}/generated/tuning.txt)
  target_sources(flasht_core PRIVATE
    generator/build.c generator/nvrtc.c generator/pack_write.c generator/render.c generator/templates.c
    generator/tuning.c runtime/disk_cache.c runtime/jit.c)
  target_include_directories(flasht_core SYSTEM PRIVATE ${LUA_INCLUDE_DIR})
  target_link_libraries(flasht_core PUBLIC ${LUA_LIBRARY})
  if(FLASHT_NVRTC_DIR)
    set_property(SOURCE generator/nvrtc.c PROPERTY COMPILE_DEFINITIONS FLASHT_NVRTC_DIR="${FLASHT_NVRTC_DIR}")
  endif()
  set(generator_commands cli/compile_pool.c cli/emit.c cli/pack.c cli/requests.c cli/tune/candidates.c
    cli/draw.c cli/feasible.c cli/lua_mod.c cli/output.c cli/progress.c cli/tune/keys.c
    cli/tune/command.c cli/tune/contest.c cli/tune/problems.c cli/tune/supervise.c cli/tune/table.c cli/tune/trials.c)
else()
  target_sources(flasht_core PRIVATE runtime/jit_absent.c)
  set(generator_commands cli/generator_absent.c)
endif()

add_library(flasht SHARED $<TARGET_OBJECTS:flasht_core>)
add_library(flasht::flasht ALIAS flasht)
target_link_libraries(flasht PRIVATE flasht_core)
# Kernels stay loaded for the life of the process, so the library that knows of them does too.
target_link_options(flasht PRIVATE LINKER:-z,nodelete)
target_include_directories(flasht INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/runtime> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)

# Random inputs and the float64 reference, for `flasht run` and the tests.
add_library(flasht_check STATIC
  check/cache_reference.c check/e4m3.c check/gpu.c check/gradient_reference.c check/half.c check/inputs.c check/reference.c
  check/mods.c check/scores.c check/unfused.c check/workload.c)
target_link_libraries(flasht_check PUBLIC flasht_core)

add_executable(flasht_program
  cli/child.c cli/mods.c cli/option_rules.c cli/option_table.c cli/values.c
  cli/doctor.c cli/inspect.c cli/main.c cli/options.c cli/profile.c cli/run.c cli/setup.c ${generator_commands})
set_target_properties(flasht_program PROPERTIES OUTPUT_NAME flasht)
target_link_libraries(flasht_program PRIVATE flasht_check)
if(FLASHT_JIT)
  target_include_directories(flasht_program SYSTEM PRIVATE ${LUA_INCLUDE_DIR})
endif()

include(cmake/Install.cmake)

if(FLASHT_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_executable(bench_latency bench/latency.c)
  target_link_libraries(bench_latency PRIVATE flasht_check)
endif()
