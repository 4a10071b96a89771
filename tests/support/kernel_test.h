// For tests that run kernels, on whichever driver the environment names.
#ifndef TESTS_KERNEL_TEST_H
#define TESTS_KERNEL_TEST_H

#include "check/gpu.h"
#include "check/half.h"
#include "check/inputs.h"
#include "check/reference.h"
#include "tests/support/testing.h"

// Exits as skipped without a GPU. The arguments PART PARTS let several processes share the work.
void start_kernel_tests(int count, char **arguments);
bool is_my_part(int index);
bool on_emulator(void);
bool on_blackwell(void);  // FLASHT_TEST_SCHEDULE asks for that family

int open_architecture(void);

// Exits as skipped on others.
enum { FIRST_WITH_BF16 = 80, HOPPER = 90, ANY_LATER = 999 };
void require_architecture(int lowest, int highest);

// bf16, batch 1, two heads of dimension 64, with the overrides in FLASHT_TEST_SCHEDULE.
flasht_problem usual_problem(int64_t q_length, int64_t kv_length);

// Those overrides and then `fields`. It lasts until the next call.
const char *usual_schedule_and(const char *fields);

flasht_problem with_offsets(flasht_problem problem, int batch, const int32_t *q_offsets, const int32_t *kv_offsets);

workload make_workload(flasht_problem problem, uint64_t seed);

enum { EVERY = -1 };

// In every batch entry and head. `row` and `column` may be EVERY.
void set_values(workload *work, ft_tensor_id id, int64_t row, int64_t column, double value);
void scale_values(workload *work, ft_tensor_id id, double factor);

// Raises one key's scaled score by about `amount`, for every query. It takes over column 0 of q and k.
void boost_key(workload *work, int64_t key, double amount);

// Runs, and fails the test unless the accuracy rule holds.
void run_and_check(workload *work, const char *label);

// Forgets what kernels have reported, and returns a bit for each kind.
unsigned take_mistakes(void);

// As a ragged batch of four. The emulator and memcheck see any access outside the tensors, and the emulator any hang.
enum { BAD_OFFSET_CASES = 8 };
void run_with_bad_offsets(flasht_problem problem, size_t index);

// Of the first batch entry and head.
double output_at(const workload *work, int64_t row, int64_t column);

// For tests that call the API themselves.
workload causal_workload(uint64_t seed);
int current_device(void);  // -1 if the thread has no context
void clear_output(workload *work);
void check_output(workload *work);

#endif
