// One step of an engine: two requests decode a token each, while a third reads its prompt of three.
// With q = 0 every key weighs the same, so a row is the mean of the values that it sees.
#include <flasht.h>

#include "gpu.h"

enum { LAYERS = 2, HEAD_DIM = 64, PAGE_SIZE = 16, PAGES = 66, MOST_PAGES = 64, MOST_REQUESTS = 8, MOST_TOKENS = 64 };
enum { REQUESTS = 3, TOKENS = 5 };

static const int32_t OFFSETS[REQUESTS + 1] = {0, 1, 2, 5};
static const int32_t LENGTHS[REQUESTS] = {1024, 4, 3};  // with this step's tokens, which are in the cache already

// Request 0 has the first 64 pages, whose values are all 512. The other two count up in a page each.
static void fill_cache(flasht_problem *problem, void *k_pages[LAYERS], void *v_pages[LAYERS]) {
  static uint16_t values[PAGES * PAGE_SIZE][HEAD_DIM];
  int32_t table[REQUESTS][MOST_PAGES] = {{0}, {64}, {65}};
  for (int page = 0; page < MOST_PAGES; page++) table[0][page] = page;
  for (int slot = 0; slot < PAGES * PAGE_SIZE; slot++) {
    const int page = slot / PAGE_SIZE, row = slot % PAGE_SIZE;
    values[slot][0] = to_bf16(page < 64 ? 512.F : page == 64 ? (float)row + 1 : (float)row + 0.5F);
  }
  for (int layer = 0; layer < LAYERS; layer++)
    k_pages[layer] = on_gpu(values, sizeof values), v_pages[layer] = on_gpu(values, sizeof values);
  problem->page_table = on_gpu(table, sizeof table);
  problem->cu_seqlens_q = on_gpu(OFFSETS, sizeof OFFSETS);
  problem->cache_seqlens = on_gpu(LENGTHS, sizeof LENGTHS);
}

static void print_rows(int layer, const void *on_device) {
  uint16_t out[TOKENS][HEAD_DIM];
  require(cuda.download(out, on_device, sizeof out) == 0, "cannot copy from the GPU");
  printf("layer %d:", layer);
  for (int token = 0; token < TOKENS; token++) printf(" %g", from_bf16(out[token][0]));
  printf("\n");
}

static void check(flasht_status status) { require(status == FLASHT_OK, flasht_last_error()); }

int main(void) {
  static const uint16_t ZEROS[TOKENS][HEAD_DIM];
  void *k_pages[LAYERS], *v_pages[LAYERS], *stream = NULL;
  flasht_problem problem;
  flasht_problem_init(&problem);
  problem.dtype = FLASHT_BF16, problem.causal = FLASHT_CAUSAL_BOTTOM_RIGHT;
  problem.heads = 1, problem.head_dim = HEAD_DIM;
  check(flasht_supported(&problem));
  open_gpu();
  fill_cache(&problem, k_pages, v_pages);
  problem.q.data = on_gpu(ZEROS, sizeof ZEROS), problem.out.data = on_gpu(NULL, sizeof ZEROS);

  // Once, with the largest sizes that will come.
  problem.page_size = PAGE_SIZE, problem.cache_entries = PAGES, problem.kv_length = (int64_t)MOST_PAGES * PAGE_SIZE;
  problem.batch = MOST_REQUESTS, problem.total_q = problem.q_length = MOST_TOKENS;
  flasht_kernel_info most = {.size = sizeof most};
  check(flasht_prepare_up_to(&problem, &most));
  void *workspace = on_gpu(NULL, most.workspace_bytes);
  problem.plan = on_gpu(NULL, most.plan_bytes), problem.plan_bytes = most.plan_bytes;

  // At each step. q_length is the most tokens that one request has.
  problem.batch = REQUESTS, problem.total_q = TOKENS, problem.q_length = 3;
  check(flasht_plan(&problem, stream));
  for (int layer = 0; layer < LAYERS; layer++) {
    problem.k.data = k_pages[layer], problem.v.data = v_pages[layer];
    check(flasht_forward(&problem, workspace, most.workspace_bytes, stream));
    print_rows(layer, problem.out.data);
  }
  check(flasht_check(NULL));
  return 0;
}
