#include "check/e4m3.h"

#include <stdlib.h>

#include "check/gpu.h"
#include "check/half.h"

bool is_e4m3(const workload *work, ft_tensor_id id) {
  return (int)id < FT_HEAD_TENSOR_COUNT && ft_element_bytes(&work->problem, id) == 1;
}

static void widen(const workload *work, const uint8_t *from, uint16_t *to, size_t count) {
  uint16_t wide[1 << 8];
  for (size_t bits = 0; bits < FT_COUNT(wide); bits++)
    wide[bits] = half_encode(work->problem.dtype, half_decode(FLASHT_E4M3, (uint16_t)bits));
  for (size_t i = 0; i < count; i++) to[i] = wide[from[i]];
}

bool upload_e4m3(const workload *work, ft_tensor_id id, ft_error *error) {
  enum { HALVES = 1 << 16 };
  const size_t count = work->elements[id];
  uint8_t *narrow = malloc(HALVES + count), *bytes = narrow + HALVES;
  if (!narrow) return FT_OUT_OF_MEMORY(error);
  for (int bits = 0; bits < HALVES; bits++)
    narrow[bits] = (uint8_t)half_encode(FLASHT_E4M3, half_decode(work->problem.dtype, (uint16_t)bits));
  for (size_t i = 0; i < count; i++) bytes[i] = narrow[work->host[id][i]];
  widen(work, bytes, work->host[id], count);
  const bool ok =
      ft_check_cuda(gpu.cuMemcpyHtoD(ft_tensor_of(&work->problem, id)->data, bytes, count), "copy to the GPU", error);
  free(narrow);
  return ok;
}

bool download_e4m3(const workload *work, ft_tensor_id id, uint16_t *to, ft_error *error) {
  const size_t count = work->elements[id];
  uint8_t *bytes = malloc(count);
  if (!bytes) return FT_OUT_OF_MEMORY(error);
  const bool ok =
      ft_check_cuda(gpu.cuMemcpyDtoH(bytes, ft_tensor_of(&work->problem, id)->data, count), "copy from the GPU", error);
  if (ok) widen(work, bytes, to, count);
  free(bytes);
  return ok;
}

static int64_t descale_index(const flasht_problem *problem, ft_tensor_id id, int64_t sequence, int64_t head,
                             int64_t row) {
  const flasht_tensor *descales = ft_descales_of(problem, id);
  return sequence * descales->batch_stride + head * descales->head_stride +
         row / FLASHT_DESCALE_ROWS * descales->row_stride;
}

int64_t descale_span(const flasht_problem *problem, ft_tensor_id id) {
  const int64_t heads = ft_extent_of(problem, id).heads, rows = id == FT_Q ? problem->q_length : problem->kv_length;
  return problem->batch > 0 && heads > 0 ? descale_index(problem, id, problem->batch - 1, heads - 1, rows - 1) + 1 : 0;
}

double descale_at(const workload *work, ft_tensor_id id, int64_t sequence, int64_t head, int64_t row) {
  return work->descales[id] ? work->descales[id][descale_index(&work->problem, id, sequence, head, row)] : 1;
}
