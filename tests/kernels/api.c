// The C API's behaviour around a launch: devices, workspace, packs and refusals.
#include "generator/build.h"
#include "tests/support/kernel_test.h"

#define ASSERT_STATUS(call, status, part)       \
  do {                                          \
    assert_int_equal(call, status);             \
    ASSERT_CONTAINS(flasht_last_error(), part); \
  } while (0)

TEST(tensors_on_a_gpu_that_is_not_current) {
  if (ft_cuda.device_count < 2) skip();
  ft_error error;
  ASSERT_OK(open_gpu(1, &error));
  workload there = causal_workload(0);
  run_and_check(&there, "GPU 1");
  clear_output(&there);
  ASSERT_OK(open_gpu(0, &error));
  ASSERT_OK(launch_workload(&there, &error));
  assert_int_equal(current_device(), 0);

  workload here = causal_workload(0);
  flasht_problem mixed = there.problem;
  mixed.v = here.problem.v;
  ASSERT_STATUS(flasht_forward(&mixed, there.workspace, there.workspace_bytes, NULL), FLASHT_ERROR_INVALID,
                "v is on GPU 0, and the call runs on GPU 1");
  free_workload(&here);
  ASSERT_OK(open_gpu(1, &error));
  check_output(&there);
  free_workload(&there);
  ASSERT_OK(open_gpu(0, &error));
}

TEST(bad_memory_is_refused_and_the_next_call_works) {
  flasht_problem problem = usual_problem(100, 100);
  problem.causal = FLASHT_CAUSAL_BOTTOM_RIGHT;
  problem.heads = on_emulator() ? 4 : 400;  // only blocks that queue for an SM need a workspace
  workload work = make_workload(problem, 0);
  run_and_check(&work, "before");
  char *workspace = work.workspace;
  const size_t bytes = work.workspace_bytes;
  assert_in_range(bytes, 1, 4096);
  ASSERT_STATUS(flasht_forward(&work.problem, NULL, bytes, NULL), FLASHT_ERROR_INVALID, "workspace has 0 bytes");
  ASSERT_STATUS(flasht_forward(&work.problem, workspace, bytes - 1, NULL), FLASHT_ERROR_INVALID, "flasht_prepare");
  ASSERT_STATUS(flasht_forward(&work.problem, workspace + 4, bytes, NULL), FLASHT_ERROR_INVALID, "not aligned");

  flasht_problem bad = work.problem;
  bad.k.data = work.host[FT_K];
  ASSERT_STATUS(flasht_forward(&bad, workspace, bytes, NULL), FLASHT_ERROR_INVALID, "is not device memory");
  bad.k.data = (uint16_t *)work.problem.k.data + 1;
  ASSERT_STATUS(flasht_forward(&bad, workspace, bytes, NULL), FLASHT_ERROR_INVALID, "not aligned to 16 bytes");
  bad = work.problem;
  bad.device = 99;
  ASSERT_STATUS(flasht_forward(&bad, workspace, bytes, NULL), FLASHT_ERROR_INVALID, "there is no GPU 99");
  run_and_check(&work, "after");
  free_workload(&work);
}

TEST(asking_and_preparing_need_no_pointers) {
  flasht_problem problem = usual_problem(1, 1);
  problem.schedule = "Block_Size=64x32, max = running";
  assert_int_equal(flasht_supported(&problem), FLASHT_OK);
  flasht_kernel_info info = {.size = sizeof info};
  assert_int_equal(flasht_prepare(&problem, &info), FLASHT_OK);
  ASSERT_CONTAINS(info.key, "dtype=bf16 head_dim=64 shape=decode");
  ASSERT_CONTAINS(info.schedule, "block_m=64 block_n=32");
  ASSERT_CONTAINS(info.schedule, "max=running");
  assert_int_equal(flasht_prepare(&problem, NULL), FLASHT_OK);
  info.size = 0;
  ASSERT_STATUS(flasht_prepare(&problem, &info), FLASHT_ERROR_INVALID, "info.size");

  problem.schedule = "block_size=256x256";
  ASSERT_STATUS(flasht_supported(&problem), FLASHT_ERROR_UNSUPPORTED, "registers");
  ASSERT_STATUS(flasht_prepare(&problem, NULL), FLASHT_ERROR_UNSUPPORTED, "registers");
  problem.schedule = "lazy";
  ASSERT_STATUS(flasht_supported(&problem), FLASHT_ERROR_INVALID, "name=value");
}

TEST(a_pack_in_memory_comes_before_the_cache) {
  flasht_problem problem = usual_problem(100, 100), resolved;
  problem.head_dim = 24;
  ft_error error;
  ft_bytes file;
  ASSERT_OK(ft_resolve_problem(&problem, &resolved, &error));
  const ft_key key = ft_key_of(&resolved, open_gpu(FLASHT_AUTO, &error)->arch);
  ASSERT_OK(ft_build_single_pack(&key, "block_n=32", &file, &error));
  ASSERT_STATUS(flasht_add_pack_bytes(file.data, file.size - 1), FLASHT_ERROR_PACK, "truncated");
  assert_int_equal(flasht_add_pack_bytes(file.data, file.size), FLASHT_OK);
  free(file.data);

  flasht_kernel_info info = {.size = sizeof info};
  assert_int_equal(flasht_prepare(&problem, &info), FLASHT_OK);
  assert_string_equal(info.origin, "pack (in memory)");
  workload work = make_workload(problem, 0);
  run_and_check(&work, "from a pack");
  free_workload(&work);
}

int main(int count, char **arguments) {
  start_kernel_tests(count, arguments);
  require_architecture(HOPPER, HOPPER);
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(tensors_on_a_gpu_that_is_not_current),
      cmocka_unit_test(bad_memory_is_refused_and_the_next_call_works),
      cmocka_unit_test(asking_and_preparing_need_no_pointers),
      cmocka_unit_test(a_pack_in_memory_comes_before_the_cache),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
