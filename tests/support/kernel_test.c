#include "tests/support/kernel_test.h"

#include <inttypes.h>
#include <stdio.h>

#include "check/gradient_reference.h"
#include "generator/files.h"
#include "tests/support/edges.h"

static int part, parts = 1;

bool on_emulator(void) { return ft_environment("FLASHT_DRIVER") != NULL; }
bool is_my_part(int index) { return index % parts == part; }

void start_kernel_tests(int count, char **arguments) {
  if (count == 3) {
    part = (int)strtol(arguments[1], NULL, 10);
    parts = (int)strtol(arguments[2], NULL, 10);
  }
  ft_error error;
  flasht_problem problem = usual_problem(1, 1);
  problem.dtype = FLASHT_FP16;
  if (check_status(flasht_supported(&problem), &error) && open_gpu(FLASHT_AUTO, &error) &&
      place_buffers_at_edges(&error))
    return;
  printf("%s: %s\n", on_emulator() ? "failed" : "skipped", error.message);
  exit(on_emulator() ? EXIT_FAILURE : EXIT_SKIPPED);
}

int open_architecture(void) {
  ft_error error;
  const ft_device *device = open_gpu(FLASHT_AUTO, &error);
  if (!device) FAIL("%s", error.message);
  return device->arch;
}

void require_architecture(int lowest, int highest) {
  if (open_architecture() >= lowest && open_architecture() <= highest) return;
  printf("skipped: these tests are not for sm_%d\n", open_architecture());
  exit(EXIT_SKIPPED);
}

flasht_problem usual_problem(int64_t q_length, int64_t kv_length) {
  flasht_problem problem;
  flasht_problem_init(&problem);
  problem.dtype = FLASHT_BF16;
  problem.batch = 1;
  problem.heads = 2;
  problem.q_length = q_length;
  problem.kv_length = kv_length;
  problem.head_dim = 64;
  problem.schedule = ft_environment("FLASHT_TEST_SCHEDULE");
  return problem;
}

const char *usual_schedule_and(const char *fields) {
  static char schedule[256];
  const char *usual = ft_environment("FLASHT_TEST_SCHEDULE");
  snprintf(schedule, sizeof schedule, "%s %s", usual ? usual : "", fields);
  return schedule;
}

bool on_blackwell(void) { return strstr(usual_schedule_and(""), "family=blackwell") != NULL; }

flasht_problem with_offsets(flasht_problem problem, int batch, const int32_t *q_offsets, const int32_t *kv_offsets) {
  problem.batch = batch;
  problem.cu_seqlens_q = q_offsets;
  problem.cu_seqlens_k = kv_offsets;
  problem.total_q = q_offsets[batch];
  problem.total_k = kv_offsets[batch];
  return problem;
}

workload make_workload(flasht_problem problem, uint64_t seed) {
  workload work;
  ft_error error;
  ASSERT_OK(create_workload(&problem, seed, &work, &error));
  return work;
}

void set_values(workload *work, ft_tensor_id id, int64_t row, int64_t column, double value) {
  const ft_extent extent = ft_extent_of(&work->problem, id);
  const uint16_t bits = half_encode(work->problem.dtype, value);
  for (int64_t head = 0; head < extent.batch * extent.heads; head++)
    for (int64_t i = row == EVERY ? 0 : row; i < (row == EVERY ? extent.rows : row + 1); i++) {
      uint16_t *values = workload_row(work, id, head / extent.heads, head % extent.heads, i);
      for (int64_t j = 0; j < extent.columns; j++)
        if (column == EVERY || j == column) values[j] = bits;
    }
}

void scale_values(workload *work, ft_tensor_id id, double factor) {
  for (uint16_t *at = work->host[id]; at && at < work->host[id] + work->elements[id]; at++)
    *at = half_encode(work->problem.dtype, half_decode(work->problem.dtype, *at) * factor);
}

void boost_key(workload *work, int64_t key, double amount) {
  set_values(work, FT_Q, EVERY, 0, 1 / work->problem.scale);
  set_values(work, FT_K, EVERY, 0, 0);
  set_values(work, FT_K, key, 0, amount);
}

void run_and_check(workload *work, const char *label) {
  ft_error error;
  accuracy found;
  gradient_accuracy of_gradients;
  const bool backward = work->problem.pass == FLASHT_BACKWARD;
  if (backward) thin_gradients(work, 4e9);
  if (run_workload(work, &error) && check_status(flasht_check(NULL), &error) &&
      (backward ? check_gradients(work, &of_gradients, &error) : check_accuracy(work, 2e9, &found, &error)))
    return;
  const flasht_problem *p = &work->problem;
  const ft_key key = ft_key_of(p, open_architecture());
  FAIL("%s: %s\n  %s, causal %d, batch %" PRId64 ", heads %" PRId64 "/%" PRId64 ", length %" PRId64 " x %" PRId64
       ", splits %d, scale %g, schedule '%s'",
       label, error.message, ft_format_key(&key).text, p->causal, p->batch, p->heads, p->kv_heads, p->q_length,
       p->kv_length, p->splits, p->scale, p->schedule ? p->schedule : "");
}

unsigned take_mistakes(void) {
  unsigned kinds = 0;
  for (flasht_mistake mistake; flasht_check(&mistake) != FLASHT_OK;) kinds |= 1U << mistake.kind;
  return kinds;
}

void run_with_bad_offsets(flasht_problem problem, size_t index) {
  static const int32_t GOOD[] = {0, 100, 200, 250, 300};
  static const int32_t BAD[BAD_OFFSET_CASES / 2][5] = {{300, 200, 100, 50, 0},
                                                       {0, 300, 0, 300, 0},
                                                       {-70, 100, 1000, 200, 301},
                                                       {INT32_MIN, INT32_MAX, INT32_MIN, INT32_MAX, -1}};
  ft_error error;
  workload work = make_workload(with_offsets(problem, 4, GOOD, GOOD), index);
  memcpy(work.offsets[0], BAD[index / 2], sizeof GOOD);
  memcpy(work.offsets[1], BAD[(index + 1) / 2 % FT_COUNT(BAD)], sizeof GOOD);
  ASSERT_OK(run_workload(&work, &error));
  assert_true(take_mistakes() & 1 << FLASHT_BAD_OFFSETS);
  free_workload(&work);
}

double output_at(const workload *work, int64_t row, int64_t column) {
  return half_decode(work->problem.dtype, workload_row(work, FT_OUT, 0, 0, row)[column]);
}

workload causal_workload(uint64_t seed) {
  flasht_problem problem = usual_problem(300, 300);
  problem.causal = FLASHT_CAUSAL_BOTTOM_RIGHT;
  return make_workload(problem, seed);
}

int current_device(void) {
  int device = -1;
  return ft_cuda.cuCtxGetDevice(&device) == 0 ? device : -1;
}

void clear_output(workload *work) {
  assert_int_equal(gpu.cuMemsetD16(work->problem.out.data, HALF_NAN, work->elements[FT_OUT]), 0);
}

void check_output(workload *work) {
  ft_error error;
  accuracy found;
  ASSERT_OK(await_gpu(&error));
  assert_int_equal(gpu.cuMemcpyDtoH(work->host[FT_OUT], work->problem.out.data, 2 * work->elements[FT_OUT]), 0);
  ASSERT_OK(check_accuracy(work, 1e9, &found, &error));
}
