#include "check/inputs.h"

#include <math.h>

#include "check/e4m3.h"
#include "check/half.h"

enum { NORMAL_SAMPLES = 1 << 14 };

// Drawing from a table keeps large inputs quick to make.
typedef struct {
  workload *work;
  uint64_t state;
  uint16_t samples[NORMAL_SAMPLES];
} filler;

// SplitMix64.
uint64_t next_random(uint64_t *state) {
  uint64_t mixed = *state += 0x9e3779b97f4a7c15;
  mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9;
  mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111eb;
  return mixed ^ mixed >> 31;
}

static double next_uniform(uint64_t *state) { return ((double)(next_random(state) >> 11) + 0.5) * 0x1p-53; }

static uint16_t next_normal(filler *from) { return from->samples[next_random(&from->state) % NORMAL_SAMPLES]; }

static void fill_row(filler *from, uint16_t *row, int64_t columns) {
  for (int64_t column = 0; column < columns; column++) row[column] = next_normal(from);
}

static void fill_tensor(filler *from, ft_tensor_id id) {
  const ft_extent extent = ft_extent_of(&from->work->problem, id);
  for (int64_t i = 0; i < extent.batch * extent.rows * extent.heads; i++) {
    const int64_t token = i / extent.heads;
    fill_row(from, workload_row(from->work, id, token / extent.rows, i % extent.heads, token % extent.rows),
             extent.columns);
  }
}

// Pages are dealt out of order, and shared if there are too few.
static void fill_page_table(workload *work) {
  const flasht_problem *problem = &work->problem;
  const int64_t pages = ft_divide_up(problem->kv_length, problem->page_size), large_prime = 1000000007;
  for (int64_t i = 0; i < problem->batch * pages; i++)
    work->page_table[i / pages * problem->page_table_stride + i % pages] =
        (int32_t)((i + 1) * large_prime % problem->cache_entries);
}

static void fill_cache(filler *from, ft_tensor_id id) {
  const workload *work = from->work;
  const ft_extent extent = ft_extent_of(&work->problem, id);
  for (int64_t number = 0; number < work->problem.batch; number++) {
    const sequence_view sequence = view_sequence(work, number);
    for (int64_t i = 0; i < (sequence.cached - sequence.kv_start) * extent.heads; i++)
      fill_row(from, work->host[id] + key_offset(work, id, &sequence, i % extent.heads, i / extent.heads),
               extent.columns);
  }
}

// Patches that are wholly kept, wholly hidden or speckled, as tiles can be.
static uint8_t mask_byte(filler *from, uint64_t matrix, int64_t row, int64_t key) {
  uint64_t patch = matrix + (uint64_t)(row / 150 * 1000003 + key / 170);
  const uint64_t kind = next_random(&patch) % 4;
  const bool kept = kind < 2 || (kind == 2 && next_random(&from->state) % 2);
  return (uint8_t)(kept ? 1 + key % 255 : 0);
}

static void fill_scores(filler *from, ft_tensor_id id) {
  const workload *work = from->work;
  const flasht_tensor *tensor = ft_tensor_of(&work->problem, id);
  const ft_extent extent = ft_extent_of(&work->problem, id);
  const int64_t heads = tensor->head_stride ? extent.heads : 1, rows = tensor->row_stride ? extent.rows : 1;
  for (int64_t i = 0; i < (tensor->batch_stride ? extent.batch : 1) * heads; i++) {
    const uint64_t matrix = next_random(&from->state);
    for (int64_t row = 0; row < rows; row++) {
      uint8_t *cells = workload_cell(work, id, i / heads, i % heads, row, 0);
      for (int64_t key = 0; key < extent.columns; key++) {
        if (id == FT_MASK && !work->problem.draft_mask) cells[key] = mask_byte(from, matrix, row, key);
        else if (id != FT_BIAS) cells[key] = next_random(&from->state) % 3 > 0;
        else
          write_number(work, work->problem.bias_dtype, cells, key,
                       2 * half_decode(work->problem.dtype, next_normal(from)));
      }
    }
  }
}

// Slopes fall geometrically, as in the ALiBi paper.
static void fill_per_head_values(workload *work, uint64_t state) {
  const flasht_problem *problem = &work->problem;
  const int64_t slopes = problem->batch ? (problem->batch - 1) * problem->alibi_batch_stride + problem->heads : 0;
  for (int64_t i = 0; work->alibi_slopes && i < slopes; i++)
    work->alibi_slopes[i] = exp2f(-8.F * (float)(i + 1) / (float)slopes);
  for (int64_t i = 0; work->sinks && i < problem->heads; i++) work->sinks[i] = (float)(8 * next_uniform(&state) - 2);
  for (ft_tensor_id id = FT_Q; id <= FT_V; id++)
    for (int64_t i = 0; work->descales[id] && i < descale_span(problem, id); i++)
      work->descales[id][i] = (float)(0.5 + next_uniform(&state));
}

static void fill_rotary_tables(workload *work) {
  const flasht_problem *problem = &work->problem;
  const int64_t pairs = problem->rotary_dim / 2;
  for (int64_t position = 0; position < problem->rotary_length; position++)
    for (int64_t pair = 0; pair < pairs; pair++) {
      const double angle = (double)position * pow(10000, -(double)pair / (double)pairs);
      write_number(work, problem->rotary_dtype, work->rotary[0], position * pairs + pair, cos(angle));
      write_number(work, problem->rotary_dtype, work->rotary[1], position * pairs + pair, sin(angle));
    }
}

void fill_inputs(workload *work, uint64_t seed) {
  filler from = {.work = work, .state = seed};
  for (int i = 0; i < NORMAL_SAMPLES; i++) {
    const double radius = sqrt(-2 * log(next_uniform(&from.state)));
    from.samples[i] = half_encode(work->problem.dtype, radius * cos(2 * M_PI * next_uniform(&from.state)));
  }
  if (work->page_table) fill_page_table(work);
  if (work->rotary[0]) fill_rotary_tables(work);
  fill_per_head_values(work, seed);
  for (size_t i = 0; work->d_lse && i < work->rows; i++)
    work->d_lse[i] = half_decode(work->problem.dtype, next_normal(&from));
  for (ft_tensor_id id = 0; id < FT_TENSOR_COUNT; id++) {
    if (!work->host[id] || ft_is_result(id)) continue;
    if ((int)id >= FT_HEAD_TENSOR_COUNT) fill_scores(&from, id);
    else if ((id == FT_K || id == FT_V) && ft_has_cache(&work->problem)) fill_cache(&from, id);
    else fill_tensor(&from, id);
  }
}
