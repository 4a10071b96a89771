// Two calls that share a workspace by mistake. Neither may hang, and what is not right must show.
#include <math.h>

#include "tests/support/kernel_test.h"

static ft_error error;

enum style { DENSE, RAGGED, MASKED, SPLIT, BACKWARD, STYLES };

static workload workload_of(enum style style, int32_t length, uint64_t seed) {
  const int32_t offsets[] = {0, length / 3, length};
  flasht_problem problem = usual_problem(style == SPLIT ? 2 : length, length);
  problem.heads = on_emulator() ? 2 : 12;
  problem.causal = FLASHT_CAUSAL_BOTTOM_RIGHT;
  problem.splits = style == SPLIT ? 3 : 0;
  problem.pass = style == BACKWARD ? FLASHT_BACKWARD : FLASHT_FORWARD;
  problem.deterministic = style == BACKWARD;
  if (style == MASKED) problem.mask = (flasht_tensor){ANY_VALUES, 0, FLASHT_AUTO, 0};
  workload work = make_workload(style == RAGGED ? with_offsets(problem, 2, offsets, offsets) : problem, seed);
  ASSERT_OK(run_workload(&work, &error));
  return work;
}

static void queue(const workload *work, const workload *lender, void *stream) {
  const flasht_problem *problem = &work->problem;
  const flasht_status status = (problem->pass == FLASHT_BACKWARD ? flasht_backward : flasht_forward)(
      problem, lender->workspace, lender->workspace_bytes, stream);
  ASSERT_OK(check_status(status, &error));
}

static ft_tensor_id result_of(const workload *work) { return work->problem.pass == FLASHT_BACKWARD ? FT_D_Q : FT_OUT; }

typedef struct {
  size_t changed, nans;
} difference;

// From the results that the host holds.
static difference compare_results(const workload *work) {
  const ft_tensor_id id = result_of(work);
  uint16_t *values = test_malloc(2 * work->elements[id]);
  ASSERT_OK(await_gpu(&error));
  assert_int_equal(gpu.cuMemcpyDtoH(values, ft_tensor_of(&work->problem, id)->data, 2 * work->elements[id]), 0);
  difference found = {0};
  for (size_t i = 0; i < work->elements[id]; i++) {
    found.changed += values[i] != work->host[id][i];
    found.nans += values[i] != work->host[id][i] && isnan(read_number(work, 0, values, (int64_t)i));
  }
  test_free(values);
  return found;
}

static int (*real_launch)(const ft_launch_config *, void *, void **, void **);
static const workload *victim, *intruder;

static int launch_and_intrude(const ft_launch_config *config, void *kernel, void **arguments, void **extra) {
  ft_cuda.cuLaunchKernelEx = real_launch;
  const int status = real_launch(config, kernel, arguments, extra);
  queue(intruder, victim, NULL);
  return status;
}

TEST(a_call_that_runs_in_the_midst_of_another_spoils_it) {
  for (enum style style = RAGGED; style < STYLES; style++) {
    workload first = workload_of(style, 400, 0), second = workload_of(style, 150, 1);
    victim = &first, intruder = &second;
    real_launch = ft_cuda.cuLaunchKernelEx;
    ft_cuda.cuLaunchKernelEx = launch_and_intrude;
    queue(&first, &first, NULL);
    assert_true(compare_results(&first).nans > first.elements[result_of(&first)] / 2);
    assert_int_equal(compare_results(&second).changed, 0);
    assert_int_equal(take_mistakes(), 1 << FLASHT_SHARED_WORKSPACE);
    run_and_check(&first, "alone again");
    free_workload(&first), free_workload(&second);
  }
}

TEST(calls_on_two_streams_end) {
  enum { NON_BLOCKING = 1, ROUNDS = 20 };
  if (on_emulator()) skip();  // it runs one launch at a time
  int (*create_stream)(void **, unsigned) = NULL;
  void *streams[2];
  ASSERT_OK(ft_bind_driver_function("cuStreamCreate", &create_stream, &error));
  assert_true(create_stream(&streams[0], NON_BLOCKING) == 0 && create_stream(&streams[1], NON_BLOCKING) == 0);
  for (enum style style = 0; style < STYLES; style++) {
    workload works[] = {workload_of(style, 3000, 0), workload_of(style, 3000, 1)};
    for (int round = 0; round < ROUNDS; round++) {
      for (int i = 0; i < 2; i++) {
        void *result = ft_tensor_of(&works[i].problem, result_of(&works[i]))->data;
        assert_int_equal(gpu.cuMemsetD16(result, 0, works[i].elements[result_of(&works[i])]), 0);
      }
      ASSERT_OK(await_gpu(&error));
      for (int i = 0; i < 2 + round % 5; i++) queue(&works[i % 2], &works[0], streams[i % 2]);
      const size_t changed = compare_results(&works[0]).changed + compare_results(&works[1]).changed;
      const unsigned mistakes = take_mistakes();
      assert_true(changed == 0 || (style != DENSE && mistakes == 1 << FLASHT_SHARED_WORKSPACE));
    }
    free_workload(&works[0]), free_workload(&works[1]);
  }
}

int main(int count, char **arguments) {
  start_kernel_tests(count, arguments);
  require_architecture(FIRST_WITH_BF16, ANY_LATER);
  const struct CMUnitTest tests[] = {cmocka_unit_test(a_call_that_runs_in_the_midst_of_another_spoils_it),
                                     cmocka_unit_test(calls_on_two_streams_end)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
