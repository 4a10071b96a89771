// Describes tensors to the copy engine.
#include "runtime/driver.h"
#include "runtime/params.h"

static int64_t common_divisor(int64_t a, int64_t b) {
  while (b != 0) {
    const int64_t rest = a % b;
    a = b;
    b = rest;
  }
  return a;
}

// Every map counts its columns in pairs of bytes.
static bool encode_extent(ft_tensor_view view, ft_extent in_bytes, ft_box box, ft_tensor_map *map, ft_error *error) {
  const uint64_t sizes[] = {(uint64_t)in_bytes.columns / 2, (uint64_t)in_bytes.rows, (uint64_t)in_bytes.heads,
                            (uint64_t)in_bytes.batch};
  const uint64_t strides[] = {(uint64_t)view.row_stride, (uint64_t)view.head_stride, (uint64_t)view.batch_stride};
  const uint32_t sides[] = {box.columns, box.rows, 1, 1}, steps[] = {1, 1, 1, 1};
  const int status =
      ft_cuda.cuTensorMapEncodeTiled(map, FT_CU_MAP_UINT16, FT_COUNT(sizes), view.address, sizes, strides, sides, steps,
                                     0, FT_CU_MAP_SWIZZLE_128, FT_CU_MAP_PROMOTE_128, 0);
  return ft_check_cuda(status, "describe a tensor to the copy engine", error);
}

// `rows` and `entries` are the sizes of the view's row and batch axes.
static bool encode(const flasht_problem *problem, ft_tensor_id id, ft_tensor_view view, int64_t rows, int64_t entries,
                   ft_box box, ft_tensor_map *map, ft_error *error) {
  if (view.address >> 63)
    return FT_FAIL(error, FT_UNSUPPORTED, "%s is larger than its own address: split it, or set family=ampere",
                   ft_tensor_name(id));
  ft_extent extent = ft_extent_of(problem, id);
  extent.rows = rows;
  extent.batch = entries;
  extent.columns *= problem->quantize && id <= FT_V ? 1 : ft_element_bytes(problem, id);
  return encode_extent(view, extent, box, map, error);
}

static bool encode_transposed_v(const flasht_problem *problem, ft_box box, ft_params *params, ft_error *error) {
  const ft_extent extent = ft_transposed_v_extent(problem);
  const int64_t head = extent.rows * extent.columns;
  const ft_tensor_view copy = {params->transposed_v, head * extent.heads, extent.columns, head};
  params->untransposed_v_map = params->v_map;
  return encode_extent(copy, extent, box, &params->v_map, error);
}

// The most rows that never straddle a page. Padding on the left can put a tile anywhere in one.
static int64_t piece_rows(const flasht_problem *problem, int64_t tile_rows) {
  if (!problem->page_table) return tile_rows;
  return problem->cache_leftpad ? 1 : common_divisor(problem->page_size, tile_rows);
}

// Unused slots may hold NaN, and must load as zero. So the map's entry e is the piece of rows that ends e steps into
// the cache, where a step divides both the row and the batch stride: a piece can then be made to end at any key.
static bool encode_cache(const flasht_problem *problem, ft_tensor_id id, ft_box box, ft_params *params,
                         ft_error *error) {
  ft_tensor_view view = id == FT_K ? params->k : params->v;
  const ft_extent extent = ft_extent_of(problem, id);
  const int64_t step = view.batch_stride || view.row_stride ? common_divisor(view.batch_stride, view.row_stride) : 16;
  const int64_t entry_steps = view.batch_stride / step, row_steps = view.row_stride / step;
  const double entries = (double)(extent.batch - 1) * (double)entry_steps + (double)extent.rows * (double)row_steps + 1;
  if (entries > INT32_MAX)
    return FT_FAIL(error, FT_UNSUPPORTED,
                   "the cache %s spans over 2^31 times the common divisor of its row and batch strides: "
                   "make one a multiple of the other, or set family=ampere",
                   ft_tensor_name(id));
  *(id == FT_K ? &params->k_entry_steps : &params->v_entry_steps) = (int32_t)entry_steps;
  *(id == FT_K ? &params->k_row_steps : &params->v_row_steps) = (int32_t)row_steps;
  box.rows = (uint32_t)piece_rows(problem, box.rows);
  params->piece_rows = (int32_t)box.rows;
  view.address -= box.rows * (uint64_t)view.row_stride;
  view.batch_stride = step;
  return encode(problem, id, view, box.rows, (int64_t)entries, box, id == FT_K ? &params->k_map : &params->v_map,
                error);
}

bool ft_encode_maps(const flasht_problem *problem, const ft_record *record, ft_params *params, ft_error *error) {
  ft_tensor_map *const maps[FT_MAPPED_COUNT] = {&params->q_map, &params->k_map, &params->v_map, &params->out_map,
                                                &params->d_out_map};
  const ft_tensor_view views[FT_MAPPED_COUNT] = {params->q, params->k, params->v, params->out, params->d_out};
  for (ft_tensor_id id = 0; (int)id < FT_MAPPED_COUNT; id++) {
    const ft_box box = record->boxes[id];
    // A map cannot be empty, and kernels never load from an empty tensor.
    if (box.rows == 0 || ft_is_empty(problem, id)) continue;
    const ft_extent extent = ft_extent_of(problem, id);
    const int64_t entries = ft_has_ragged_rows(problem, id) ? extent.rows + 1 : extent.batch;
    if (!((id == FT_K || id == FT_V) && ft_has_cache(problem)
              ? encode_cache(problem, id, box, params, error)
              : encode(problem, id, views[id], extent.rows, entries, box, maps[id], error)))
      return false;
  }
  return !params->transposed_v || encode_transposed_v(problem, record->boxes[FT_V], params, error);
}
