// Pins the emulator to the hardware. A run on the emulator records every probe's results in PROBES_RECORD, and a run
// on a GPU must then find the same.
#include "generator/files.h"
#include "tests/probes/runner.h"

static const struct {
  const char *entry;
  int threads;
  uint32_t tolerance;  // in units of the last place
} PROBES[] = {
    {"probe_threads", 256, 0},      {"probe_registers", 512, 0},
    {"probe_conversions", 128, 0},  {"probe_approximations", 128, 4},
    {"probe_matrices", 128, 0},     {"probe_copies", 128, 0},
    {"probe_wgmma_fp16", 128, 0},   {"probe_wgmma_bf16", 128, 0},
    {"probe_plain_copies", 128, 0}, {"probe_mma", 128, 0},
    {"probe_tanh", 128, 256},       {"probe_ordered_adds", 128, 0},
    {"probe_bulk_stores", 128, 0},  {"probe_wgmma_e4m3", 128, 0},
    {"probe_draws", 128, 0},
};

static probe_result results[FT_COUNT(PROBES)];
static ft_error error;

static void run_all(void) {
  for (size_t i = 0; i < FT_COUNT(PROBES); i++) {
    ASSERT_OK(run_probe(PROBES[i].entry, PROBES[i].threads, &results[i], &error));
    assert_int_not_equal(results[i].log[100], UINT32_MAX);
  }
}

TEST(operand_assignments_match_the_plain_computation) {
  static probe_result result;
  ASSERT_OK(run_probe("probe_assignments", 128, &result, &error));
  for (int word = 0; word < 10; word++)
    for (int thread = 0; thread < 128; thread++) assert_int_equal(result.log[word * LOG_COLUMNS + thread], 0);
}

TEST(record_on_the_emulator) {
  run_all();
  ASSERT_OK(ft_write_file(PROBES_RECORD, (ft_bytes){(char *)results, sizeof results}, &error));
}

static int count_differences(size_t probe, const probe_result *emulated) {
  int differences = memcmp(emulated->out, results[probe].out, sizeof emulated->out) != 0;
  if (differences) print_error("%s: the output tensors differ\n", PROBES[probe].entry);
  for (size_t i = 0; i < FT_COUNT(emulated->log); i++) {
    const uint32_t expected = emulated->log[i], found = results[probe].log[i];
    if ((found > expected ? found - expected : expected - found) > PROBES[probe].tolerance && ++differences <= 8)
      print_error("%s, word %zu of thread %zu: emulator %#x, GPU %#x\n", PROBES[probe].entry, i / LOG_COLUMNS,
                  i % LOG_COLUMNS, expected, found);
  }
  return differences;
}

TEST(the_gpu_agrees) {
  ft_bytes record;
  ASSERT_OK(ft_read_file(PROBES_RECORD, sizeof results, &record, &error));
  assert_int_equal(record.size, sizeof results);
  run_all();
  int differences = 0;
  for (size_t i = 0; i < FT_COUNT(PROBES); i++)
    differences += count_differences(i, (const probe_result *)record.data + i);
  free(record.data);
  assert_int_equal(differences, 0);
}

int main(int count, char **arguments) {
  start_kernel_tests(count, arguments);
  require_architecture(HOPPER, HOPPER);
  const struct CMUnitTest emulated[] = {cmocka_unit_test(record_on_the_emulator),
                                        cmocka_unit_test(operand_assignments_match_the_plain_computation)};
  const struct CMUnitTest hardware[] = {cmocka_unit_test(the_gpu_agrees),
                                        cmocka_unit_test(operand_assignments_match_the_plain_computation)};
  return on_emulator() ? cmocka_run_group_tests(emulated, NULL, NULL) : cmocka_run_group_tests(hardware, NULL, NULL);
}
