// The emulator must report what the hardware would hide, and say where.
#include "runtime/tensor_maps.h"
#include "tests/probes/runner.h"

static probe_result result;
static ft_error error;

#define ASSERT_FAULT(entry, part) ASSERT_REFUSED(run_probe(entry, 128, &result, &error), FT_DRIVER, part)

TEST(a_deadlock_names_threads_and_barriers) {
  ASSERT_FAULT("fault_deadlock", "threads 0 to 31 wait for named barrier 5");
  ASSERT_CONTAINS(error.message, "threads 32 to 127 wait for the mbarrier at shared offset 8");
}

TEST(bad_accesses_name_the_thread) {
  ASSERT_FAULT("fault_global_bounds", "CTA 0, thread 37: out-of-bounds global access");
  ASSERT_FAULT("fault_shared_bounds", "CTA 0, thread 99: out-of-bounds shared access");
  ASSERT_FAULT("fault_store_before_map", "CTA 0, thread 0: a TMA store begins at -8");
}

TEST(a_map_must_lie_inside_its_buffer) {
  enum { ROWS = 4, ROW_BYTES = 128, BYTES = ROWS * ROW_BYTES };
  void *memory = NULL;
  ft_tensor_map map;
  assert_int_equal(gpu.cuMemAlloc(&memory, BYTES), 0);
  ft_mapping mapping = {{(uintptr_t)memory, 0, ROW_BYTES, 0}, {1, ROWS, 1, ROW_BYTES}, {64, 8}};
  ASSERT_OK(ft_encode_map(mapping, &map, &error));
  mapping.view.address -= 16;
  ASSERT_REFUSED(ft_encode_map(mapping, &map, &error), FT_DRIVER, "does not lie inside");
  mapping.view.address += 32;
  ASSERT_REFUSED(ft_encode_map(mapping, &map, &error), FT_DRIVER, "does not lie inside");
  gpu.cuMemFree(memory);
}

TEST(races_are_reported) {
  ASSERT_FAULT("fault_divergence", "while other lanes of its warp are at");
  ASSERT_FAULT("fault_copy_not_awaited", "under way");
  ASSERT_FAULT("fault_no_proxy_fence", "no proxy fence");
}

TEST(reading_too_early_gives_nan) {
  ASSERT_OK(run_probe("fault_early_reads", 128, &result, &error));
  assert_int_equal(result.log[0], 0x7fffffff);
  assert_int_equal(result.log[LOG_COLUMNS], 0x7fffffff);
  assert_int_equal(result.log[LOG_COLUMNS + LOG_COLUMNS], 0);
}

int main(int count, char **arguments) {
  start_kernel_tests(count, arguments);
  if (!on_emulator()) return EXIT_SKIPPED;  // they would hang a real GPU
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(a_deadlock_names_threads_and_barriers), cmocka_unit_test(bad_accesses_name_the_thread),
      cmocka_unit_test(a_map_must_lie_inside_its_buffer),      cmocka_unit_test(races_are_reported),
      cmocka_unit_test(reading_too_early_gives_nan),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
