#include "runtime/version_1.h"

#include "runtime/device.h"
#include "runtime/driver.h"
#include "runtime/tensor_maps.h"

enum { VERSION_1_PARAMS_BYTES = 2176 };

bool ft_is_version_1(const ft_record *record) { return record->params_bytes <= VERSION_1_PARAMS_BYTES; }

bool ft_is_faulty_in_version_1(const ft_key *key) {
  return key->features[FT_RAGGED] || key->features[FT_CACHE] || key->features[FT_ALL_E4M3] ||
         (key->features[FT_BIASED] && key->shape == FT_SHAPE_DECODE) ||
         (key->pass != FT_MERGE && key->dtype == FT_FP16);
}

// Entry e is the rows that end e steps into the tensor: a box of a cache's, or as many as a ragged tensor has.
static bool encode_from_before(ft_mapping mapping, ft_steps steps, ft_tensor_id id, ft_params *params,
                               ft_tensor_map *map, ft_error *error) {
  const bool is_cache = (id == FT_K || id == FT_V) && params->piece_rows > 0;
  mapping.extent.batch = (mapping.extent.batch - 1) * steps.batch_steps + mapping.extent.rows * steps.row_steps + 1;
  if (is_cache) mapping.extent.rows = mapping.box.rows;
  mapping.view.address -= (uint64_t)(mapping.extent.rows * mapping.view.row_stride);
  mapping.view.batch_stride = steps.step;
  if (mapping.view.address >> 63)
    return FT_FAIL(error, FT_PACK, "%s is too large for a kernel from FlashT 0.1.0: rebuild the pack",
                   ft_tensor_name(id));
  return ft_encode_map(mapping, map, error);
}

// Where a tile or a block is loaded as several boxes, one can lie wholly off the map, and its first byte is touched.
static bool check_first_byte(const char *name, ft_tensor_view view, int64_t rows_before, ft_error *error) {
  const int64_t bytes = rows_before * view.row_stride;
  return ft_is_device_memory(view.address - (uint64_t)bytes) ||
         FT_FAIL(
             error, FT_PACK,
             "this pack's kernel is from FlashT 0.1.0, and would fault on the address %lld bytes before %s: rebuild "
             "the pack, or allow compiling",
             (long long)bytes, name);
}

static bool check_maps(const flasht_problem *problem, const ft_record *record, const ft_params *params,
                       ft_error *error) {
  const uint32_t q_rows = record->boxes[FT_Q].rows, piece_rows = (uint32_t)params->piece_rows;
  if (ft_is_ragged(problem) && q_rows > 0 && q_rows < record->tiling.rows && !ft_is_empty(problem, FT_Q) &&
      !check_first_byte("q", params->q, problem->total_q, error))
    return false;
  return piece_rows == 0 || piece_rows == record->tiling.keys ||
         (check_first_byte("k", params->k, piece_rows, error) && check_first_byte("v", params->v, piece_rows, error));
}

bool ft_address_for_version_1(const flasht_problem *problem, const ft_record *record, ft_params *params,
                              ft_error *error) {
  if (!ft_encode_maps(problem, record, encode_from_before, params, error) ||
      !check_maps(problem, record, params, error))
    return false;
  const struct {
    ft_tensor_view *view;
    ft_tensor_id id;
  } views[] = {{&params->q, FT_Q},     {&params->unrotated_q, FT_Q}, {&params->unquantized_q, FT_Q},
               {&params->d_q, FT_D_Q}, {&params->k, FT_K},           {&params->unquantized_k, FT_K},
               {&params->d_k, FT_D_K}, {&params->v, FT_V},           {&params->unquantized_v, FT_V},
               {&params->d_v, FT_D_V}, {&params->out, FT_OUT},       {&params->d_out, FT_D_OUT}};
  for (size_t i = 0; i < FT_COUNT(views); i++) {
    if (!ft_has_ragged_rows(problem, views[i].id)) continue;
    ft_tensor_view *view = views[i].view;
    view->address -= (uint64_t)(ft_extent_of(problem, views[i].id).rows * view->row_stride);
    view->batch_stride = view->row_stride;
  }
  return true;
}

bool ft_clear_residual_for_version_1(const flasht_problem *problem, void *stream, ft_error *error) {
  const ft_extent out = ft_extent_of(problem, FT_OUT);
  const size_t bytes = (size_t)(out.batch * out.rows * out.heads * out.columns);
  return problem->pass != FLASHT_FORWARD || !problem->out_residual ||
         ft_check_cuda(ft_cuda.cuMemsetD8Async(problem->out_residual, 0, bytes, stream), "clear out_residual", error);
}
