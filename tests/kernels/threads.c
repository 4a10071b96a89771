// The runtime under many threads at once. `./dev sanitize` also runs this under ThreadSanitizer.
#include <pthread.h>
#include <stdio.h>

#include "generator/build.h"
#include "tests/support/kernel_test.h"

enum { THREADS = 6, ROUNDS = 20 };

// Threads only count their surprises: cmocka's assertions belong to the main one.
typedef struct {
  int number, surprises;
  workload work;
} thread_job;

static pthread_barrier_t start;
static ft_bytes pack;

static void run_together(void *(*body)(void *), thread_job jobs[THREADS]) {
  pthread_t threads[THREADS];
  pthread_barrier_init(&start, NULL, THREADS);
  for (int i = 0; i < THREADS; i++) {
    jobs[i].number = i;
    assert_int_equal(pthread_create(&threads[i], NULL, body, &jobs[i]), 0);
  }
  for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
  pthread_barrier_destroy(&start);
  for (int i = 0; i < THREADS; i++) assert_int_equal(jobs[i].surprises, 0);
}

static void *prepare_and_fail(void *argument) {
  static const char *const SCHEDULES[] = {NULL, "max=lazy", "MAX = lazy"};
  thread_job *job = argument;
  flasht_problem good = usual_problem(300, 300), bad = good;
  good.causal = FLASHT_CAUSAL_BOTTOM_RIGHT;
  bad.batch = -1 - job->number;
  char own_message[32];
  snprintf(own_message, sizeof own_message, "batch is %d:", -1 - job->number);
  pthread_barrier_wait(&start);
  for (int i = 0; i < ROUNDS; i++) {
    flasht_kernel_info info = {.size = sizeof info};
    good.schedule = SCHEDULES[(size_t)(job->number + i) % FT_COUNT(SCHEDULES)];
    job->surprises += flasht_supported(&bad) != FLASHT_ERROR_INVALID;
    job->surprises += flasht_supported(&good) != FLASHT_OK;
    job->surprises +=
        flasht_prepare(&good, &info) != FLASHT_OK || !strstr(info.schedule, good.schedule ? "max=lazy" : "max=frozen");
    job->surprises += !strstr(flasht_last_error(), own_message);
  }
  return NULL;
}

// They race to read the templates, the tuning and the cache, and to load the same kernels.
TEST(first_calls_race_and_errors_stay_with_their_thread) {
  thread_job jobs[THREADS] = {0};
  run_together(prepare_and_fail, jobs);
}

static void *add_packs_and_look_up(void *argument) {
  thread_job *job = argument;
  flasht_problem problem = usual_problem(100, 100);
  problem.head_dim = 24;
  pthread_barrier_wait(&start);
  for (int i = 0; i < ROUNDS; i++) {
    char spelling[64];  // each is new to the table of loaded kernels
    snprintf(spelling, sizeof spelling, "%*sblock_n=32%*s", job->number, "", i / 8, "");
    problem.schedule = spelling;
    flasht_kernel_info info = {.size = sizeof info};
    job->surprises += flasht_add_pack_bytes(pack.data, pack.size) != FLASHT_OK;
    job->surprises += flasht_supported(&problem) != FLASHT_OK;
    job->surprises += flasht_prepare(&problem, &info) != FLASHT_OK || strcmp(info.origin, "pack (in memory)") != 0;
  }
  return NULL;
}

TEST(packs_are_added_while_others_search_them) {
  ft_error error;
  const ft_key key = {.arch = HOPPER, .dtype = FT_BF16, .head_dim = 24, .value_dim = 24, .shape = FT_SHAPE_SHORT};
  ASSERT_OK(ft_build_single_pack(&key, "block_n=32", &pack, &error));
  thread_job jobs[THREADS] = {0};
  run_together(add_packs_and_look_up, jobs);
  free(pack.data);
}

static void *forward_with_no_context(void *argument) {
  thread_job *job = argument;
  pthread_barrier_wait(&start);
  job->surprises += flasht_forward(&job->work.problem, job->work.workspace, job->work.workspace_bytes, NULL) != 0;
  job->surprises += current_device() != -1;
  return NULL;
}

// They also race to load a kernel that is not in memory yet.
TEST(threads_with_no_context_get_right_results) {
  thread_job jobs[THREADS] = {0};
  for (int i = 0; i < THREADS; i++) {
    jobs[i].work = causal_workload((uint64_t)i);
    run_and_check(&jobs[i].work, "main thread");
    clear_output(&jobs[i].work);
    jobs[i].work.problem.schedule = " max=lazy";
  }
  run_together(forward_with_no_context, jobs);
  for (int i = 0; i < THREADS; i++) {
    check_output(&jobs[i].work);
    free_workload(&jobs[i].work);
  }
}

int main(int count, char **arguments) {
  start_kernel_tests(count, arguments);
  require_architecture(HOPPER, HOPPER);
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(first_calls_race_and_errors_stay_with_their_thread),
      cmocka_unit_test(packs_are_added_while_others_search_them),
      cmocka_unit_test(threads_with_no_context_get_right_results),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
