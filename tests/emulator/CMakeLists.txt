# The sanitizers cannot follow the fibers' stacks, and it is the product that they are there to watch.
add_compile_options(-O3 -Wno-unused-parameter -fno-sanitize=all)

add_library(emulated_driver SHARED
  cp_async.c driver.c memory.c mma.c numbers.c scheduler.c sync.c tensor_memory.c tensor_mma.c tma.c wgmma.c
  ${PROJECT_SOURCE_DIR}/check/half.c)
add_library(emulated_nvrtc SHARED nvrtc.c ${PROJECT_SOURCE_DIR}/generator/error.c ${PROJECT_SOURCE_DIR}/generator/files.c)
# Its calls to its own functions must not reach a real driver that the process has loaded.
target_link_options(emulated_driver PRIVATE LINKER:-Bsymbolic)
foreach(library emulated_driver emulated_nvrtc)
  target_include_directories(${library} PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_definitions(${library} PRIVATE _GNU_SOURCE)
  target_link_libraries(${library} PRIVATE Threads::Threads ${CMAKE_DL_LIBS} m)
endforeach()

# The disk cache's names cover the compiler's version, so that must change with the layer.
set(layer_text "")
foreach(header ptx_layer.hpp primitives.h)
  configure_file(${header} ${header} COPYONLY)
  file(READ ${header} text)
  string(APPEND layer_text "${text}")
endforeach()
string(MD5 layer_digest "${layer_text}")
string(SUBSTRING ${layer_digest} 0 6 layer_digest)
target_compile_definitions(emulated_nvrtc PRIVATE LAYER_DIGEST=0x${layer_digest})
