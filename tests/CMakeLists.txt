find_library(CMOCKA_LIBRARY cmocka)
flasht_require(libcmocka-dev CMOCKA_LIBRARY)
find_program(LUA_PROGRAM NAMES lua5.4 lua54 lua)
flasht_require(lua5.4 LUA_PROGRAM)
find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)
if(NOT FLASHT_JIT)
  message(FATAL_ERROR "The tests need FLASHT_JIT=ON; one of them makes a pack-only build of its own")
endif()

add_subdirectory(emulator)

set(gpu_environment FLASHT_CACHE_DIR=${PROJECT_BINARY_DIR}/kernel-cache FLASHT_DRIVER=)
set(emulated_environment FLASHT_CACHE_DIR=${PROJECT_BINARY_DIR}/kernel-cache
  FLASHT_DRIVER=$<TARGET_FILE:emulated_driver> FLASHT_NVRTC=$<TARGET_FILE:emulated_nvrtc>)

# Labels: c, lua or python, and then emulated or gpu for tests that run kernels.
function(flasht_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "" "COMMAND;LABELS;ENVIRONMENT")
  add_test(NAME ${name} COMMAND ${test_COMMAND} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES
    LABELS "${test_LABELS}" ENVIRONMENT "${test_ENVIRONMENT}" SKIP_RETURN_CODE 77 TIMEOUT 600)
endfunction()

add_library(test_support STATIC support/edges.c support/kernel_test.c support/random_problem.c)
target_link_libraries(test_support PUBLIC flasht_check ${CMOCKA_LIBRARY})

function(flasht_test_program directory name)
  add_executable(${directory}_${name} ${directory}/${name}.c)
  target_link_libraries(${directory}_${name} PRIVATE test_support ${ARGN})
endfunction()

foreach(name bands contest half layouts mods pack problem texts work)
  flasht_test_program(unit ${name})
  flasht_test(unit.${name} COMMAND unit_${name} LABELS c)
endforeach()
target_sources(unit_contest PRIVATE ${PROJECT_SOURCE_DIR}/cli/tune/contest.c)

# One suite for both backends, in parts so that its kernels compile side by side.
function(flasht_kernel_test name parts)
  flasht_test_program(kernels ${name})
  math(EXPR last "${parts} - 1")
  foreach(backend emulated gpu)
    foreach(part RANGE ${last})
      flasht_test(${backend}.${name}.${part} COMMAND kernels_${name} ${part} ${parts}
        LABELS c ${backend} ENVIRONMENT ${${backend}_environment})
    endforeach()
  endforeach()
endfunction()
flasht_kernel_test(cases 1)
flasht_kernel_test(features 1)
flasht_kernel_test(ragged 1)
flasht_kernel_test(masks 1)
flasht_kernel_test(mods 1)
flasht_kernel_test(shares 1)
flasht_kernel_test(cache 1)
flasht_kernel_test(plans 1)
flasht_kernel_test(serving 1)
flasht_kernel_test(latent 1)
flasht_kernel_test(mistakes 1)
flasht_kernel_test(backward 1)
flasht_kernel_test(backward_properties 4)
flasht_kernel_test(softmax 8)
flasht_kernel_test(properties 8)
flasht_kernel_test(e4m3 4)
flasht_kernel_test(tensorized 2)
flasht_kernel_test(defaults 1)
flasht_kernel_test(api 1)
flasht_kernel_test(threads 1)
flasht_kernel_test(workspace 1)
flasht_kernel_test(checker 1)
foreach(backend emulated gpu)
  foreach(name cases features ragged masks cache plans serving mistakes backward workspace)
    flasht_test(${backend}.${name}.ampere COMMAND kernels_${name}
      LABELS c ${backend} ENVIRONMENT ${${backend}_environment} FLASHT_TEST_SCHEDULE=family=ampere)
  endforeach()
endforeach()
# The accuracy suite once more, on the family that must be asked for.
foreach(backend emulated gpu)
  foreach(name cases features ragged masks mods shares cache plans serving mistakes backward backward_properties softmax
      properties e4m3 workspace)
    flasht_test(${backend}.${name}.blackwell COMMAND kernels_${name} LABELS c ${backend} blackwell
      ENVIRONMENT ${${backend}_environment} FLASHT_TEST_SCHEDULE=family=blackwell FLASHT_EMULATOR_ARCH=100)
  endforeach()
endforeach()
foreach(sms 7 132)
  flasht_test(emulated.plans.on_${sms} COMMAND kernels_plans
    LABELS c emulated ENVIRONMENT ${emulated_environment} FLASHT_EMULATOR_SMS=${sms})
endforeach()
flasht_test(emulated.cases.on_7 COMMAND kernels_cases  # a single SM halves no block
  LABELS c emulated ENVIRONMENT ${emulated_environment} FLASHT_EMULATOR_SMS=7)
foreach(edge start end)
  foreach(name cases ragged masks cache plans serving latent mistakes backward e4m3)
    flasht_test(gpu.${name}.${edge} COMMAND kernels_${name}
      LABELS c gpu ENVIRONMENT ${gpu_environment} FLASHT_TEST_EDGE=${edge})
  endforeach()
endforeach()
foreach(arch 75 80 86 87 89 100 103 110 120 121 130)
  flasht_test(emulated.defaults.sm_${arch} COMMAND kernels_defaults
    LABELS c emulated ENVIRONMENT ${emulated_environment} FLASHT_EMULATOR_ARCH=${arch} FLASHT_EMULATOR_SEED=${arch})
endforeach()

add_subdirectory(fuzz)

file(GLOB lua_tests CONFIGURE_DEPENDS lua/*_test.lua)
flasht_test(lua COMMAND ${LUA_PROGRAM} ${CMAKE_CURRENT_SOURCE_DIR}/lua/run.lua ${lua_tests} LABELS lua)

set(probes_source ${CMAKE_CURRENT_BINARY_DIR}/probes.cu)
add_custom_command(OUTPUT ${probes_source}
  COMMAND ${LUA_PROGRAM} ${CMAKE_CURRENT_SOURCE_DIR}/probes/render.lua ${probes_source}
  DEPENDS probes/render.lua probes/probes.cu ${templates})
add_custom_target(probes_source DEPENDS ${probes_source})
add_library(probe_runner STATIC probes/runner.c)
add_dependencies(probe_runner probes_source)
target_link_libraries(probe_runner PUBLIC test_support)
target_compile_definitions(probe_runner PUBLIC
  PROBES_SOURCE="${probes_source}" PROBES_RECORD="${CMAKE_CURRENT_BINARY_DIR}/probes.emulated")
flasht_test_program(probes faults probe_runner)
flasht_test_program(probes primitives probe_runner)
flasht_test(emulated.faults COMMAND probes_faults LABELS c emulated ENVIRONMENT ${emulated_environment})
foreach(backend emulated gpu)
  flasht_test(${backend}.primitives COMMAND probes_primitives LABELS c ${backend} ENVIRONMENT ${${backend}_environment})
endforeach()
set_tests_properties(emulated.primitives PROPERTIES FIXTURES_SETUP probes_record)
set_tests_properties(gpu.primitives PROPERTIES FIXTURES_REQUIRED probes_record)

set(python_environment FLASHT_TEST_BUILD=${PROJECT_BINARY_DIR} FLASHT_LIBRARY=$<TARGET_FILE:flasht>
  PYTHONPATH=${PROJECT_SOURCE_DIR}/python)
set(pytest ${Python3_EXECUTABLE} -m pytest -q -p no:cacheprovider)
foreach(name program options files lookup kernel_list tune tuning_table mods_program generated docs install machine_code
    blackwell blackwell_code)
  flasht_test(python.${name} COMMAND ${pytest} tests/python/test_${name}.py LABELS python ENVIRONMENT ${python_environment})
endforeach()
set_tests_properties(python.machine_code PROPERTIES COST 100)  # the longest starts first
set(package_tests attention tensors cache serving mistakes e4m3 training autograd compile interfaces stand_in transforms
  mods shares examples extending transformers transformers_inputs transformers_memory model_sweep)
foreach(name ${package_tests} distributed triton_ptx)
  flasht_test(emulated.python.${name} COMMAND ${pytest} tests/python/test_${name}.py
    LABELS python emulated ENVIRONMENT ${python_environment} ${emulated_environment} FLASHT_HOST_TENSORS=1)
endforeach()
foreach(name ${package_tests} gpu released_kernels)
  flasht_test(gpu.python.${name} COMMAND ${pytest} tests/python/test_${name}.py
    LABELS python gpu ENVIRONMENT ${python_environment} ${gpu_environment} FLASHT_TEST_GPU=1)
endforeach()
