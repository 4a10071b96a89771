#include "runtime/tensor_maps.h"

#include "runtime/driver.h"

static int64_t common_divisor(int64_t a, int64_t b) {
  while (b != 0) {
    const int64_t rest = a % b;
    a = b;
    b = rest;
  }
  return a;
}

// Every map counts its columns in pairs of bytes.
bool ft_encode_map(ft_mapping mapping, ft_tensor_map *map, ft_error *error) {
  const ft_tensor_view view = mapping.view;
  const ft_extent extent = mapping.extent;
  const uint64_t sizes[] = {(uint64_t)extent.columns / 2, (uint64_t)extent.rows, (uint64_t)extent.heads,
                            (uint64_t)extent.batch};
  const uint64_t strides[] = {(uint64_t)view.row_stride, (uint64_t)view.head_stride, (uint64_t)view.batch_stride};
  const uint32_t sides[] = {mapping.box.columns, mapping.box.rows, 1, 1}, steps[] = {1, 1, 1, 1};
  const int status =
      ft_cuda.cuTensorMapEncodeTiled(map, FT_CU_MAP_UINT16, FT_COUNT(sizes), view.address, sizes, strides, sides, steps,
                                     0, FT_CU_MAP_SWIZZLE_128, FT_CU_MAP_PROMOTE_128, 0);
  return ft_check_cuda(status, "describe a tensor to the copy engine", error);
}

static bool encode_strips(ft_mapping mapping, ft_strip_maps *strips, ft_error *error) {
  mapping.box.rows = 8;
  if (!ft_encode_map(mapping, &strips->eight_rows, error)) return false;
  mapping.box.rows = 1;
  return ft_encode_map(mapping, &strips->one_row, error);
}

// Entry e is the box of rows that begins e steps into the tensor. templates/pipeline/hopper/clipping.cu says how that
// clips.
bool ft_encode_clipped(ft_mapping mapping, ft_steps steps, ft_tensor_id id, ft_params *params, ft_tensor_map *map,
                       ft_error *error) {
  ft_strip_maps *const strips[FT_MAPPED_COUNT] = {&params->q_strips, &params->k_strips, &params->v_strips,
                                                  &params->out_strips, &params->out_strips};
  if (!encode_strips(mapping, strips[id], error)) return false;
  const int64_t last =
      (mapping.extent.batch - 1) * steps.batch_steps + (mapping.extent.rows - mapping.box.rows) * steps.row_steps;
  mapping.view.batch_stride = steps.step;
  // A tensor that is smaller than a box goes by strips alone, and this map serves only for boxes of zeros.
  mapping.extent.rows = last < 0 ? 1 : mapping.box.rows;
  mapping.extent.batch = last < 0 ? 1 : last + 1;
  return ft_encode_map(mapping, map, error);
}

// The most rows that never straddle a page. Padding on the left can put a tile anywhere in one.
static int64_t piece_rows(const flasht_problem *problem, int64_t tile_rows) {
  if (!problem->page_table) return tile_rows;
  return problem->cache_leftpad ? 1 : common_divisor(problem->page_size, tile_rows);
}

// A step divides both strides, so that every row of every entry begins at some step.
static bool divide_cache(const flasht_problem *problem, ft_tensor_id id, ft_mapping *mapping, ft_steps *steps,
                         ft_params *params, ft_error *error) {
  const ft_tensor_view view = mapping->view;
  const int64_t step = view.batch_stride || view.row_stride ? common_divisor(view.batch_stride, view.row_stride) : 16;
  *steps = (ft_steps){step, view.batch_stride / step, view.row_stride / step};
  mapping->box.rows = (uint32_t)piece_rows(problem, mapping->box.rows);
  const double rows = (double)(mapping->extent.rows > mapping->box.rows ? mapping->extent.rows : mapping->box.rows);
  if ((double)(mapping->extent.batch - 1) * (double)steps->batch_steps + rows * (double)steps->row_steps >= INT32_MAX)
    return FT_FAIL(error, FT_UNSUPPORTED,
                   "the cache %s spans over 2^31 times the common divisor of its row and batch strides: "
                   "make one a multiple of the other, or set family=ampere",
                   ft_tensor_name(id));
  *(id == FT_K ? &params->k_entry_steps : &params->v_entry_steps) = (int32_t)steps->batch_steps;
  *(id == FT_K ? &params->k_row_steps : &params->v_row_steps) = (int32_t)steps->row_steps;
  params->piece_rows = (int32_t)mapping->box.rows;
  return true;
}

static bool encode_transposed_v(const flasht_problem *problem, ft_box box, ft_params *params, ft_error *error) {
  const ft_extent extent = ft_transposed_v_extent(problem);
  const int64_t head = extent.rows * extent.columns;
  const ft_tensor_view copy = {params->transposed_v, head * extent.heads, extent.columns, head};
  params->untransposed_v_map = params->v_map;
  return ft_encode_map((ft_mapping){copy, extent, box}, &params->v_map, error);
}

bool ft_encode_maps(const flasht_problem *problem, const ft_record *record, ft_clipped_encoder *encode_clipped,
                    ft_params *params, ft_error *error) {
  ft_tensor_map *const maps[FT_MAPPED_COUNT] = {&params->q_map, &params->k_map, &params->v_map, &params->out_map,
                                                &params->d_out_map};
  const ft_tensor_view views[FT_MAPPED_COUNT] = {params->q, params->k, params->v, params->out, params->d_out};
  for (ft_tensor_id id = 0; (int)id < FT_MAPPED_COUNT; id++) {
    // A map cannot be empty, and kernels never load from an empty tensor.
    if (record->boxes[id].rows == 0 || ft_is_empty(problem, id)) continue;
    ft_mapping mapping = {views[id], ft_extent_of(problem, id), record->boxes[id]};
    mapping.extent.columns *= problem->quantize && id <= FT_V ? 1 : ft_element_bytes(problem, id);
    const bool is_cache = (id == FT_K || id == FT_V) && ft_has_cache(problem);
    ft_steps steps = {mapping.view.row_stride, 0, 1};
    if (is_cache && !divide_cache(problem, id, &mapping, &steps, params, error)) return false;
    if (!(is_cache || ft_has_ragged_rows(problem, id) ? encode_clipped(mapping, steps, id, params, maps[id], error)
                                                      : ft_encode_map(mapping, maps[id], error)))
      return false;
  }
  return !params->transposed_v || encode_transposed_v(problem, record->boxes[FT_V], params, error);
}
