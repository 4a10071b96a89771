#include "runtime/band.h"

#include <string.h>

#include "runtime/mods.h"
#include "runtime/tensors.h"

int64_t ft_position_of(const flasht_problem *problem) {
  if (problem->origin.row != FLASHT_AUTO) return problem->origin.row - problem->origin.key;
  return problem->causal == FLASHT_CAUSAL_TOP_LEFT ? 0 : problem->kv_length - problem->q_length;
}

ft_mod_band ft_band_of_mod(const flasht_problem *problem) {
  const ft_mod *mod = ft_is_ragged(problem) || ft_has_cache(problem) ? NULL : ft_mod_of(problem, FT_MASK_MOD);
  if (!mod) return (ft_mod_band){0};
  ft_corner corner = {.variables = {[FT_AT_ROW] = problem->origin.row == FLASHT_AUTO ? 0 : problem->origin.row,
                                    [FT_AT_KEY] = problem->origin.key,
                                    [FT_AT_POSITION] = ft_position_of(problem) + problem->origin.key,
                                    [FT_AT_Q_LENGTH] = problem->q_length,
                                    [FT_AT_KV_LENGTH] = problem->kv_length}};
  memcpy(corner.integers, problem->mask_mod.integers, sizeof corner.integers);
  return ft_find_band(mod, &corner);
}

ft_band ft_band_of(const flasht_problem *problem) {
  const int64_t position = ft_position_of(problem), left = problem->window_left;
  const int64_t right = problem->causal ? 0 : problem->window_right;
  const ft_band of_options = {left >= 0, right >= 0, position - (left < 0 ? 0 : ft_at_most(left, INT32_MAX)),
                              position + (right < 0 ? 0 : ft_at_most(right, INT32_MAX))};
  const ft_band band = ft_overlap_of(of_options, ft_band_of_mod(problem).band);
  const bool is_empty = band.has_low && band.has_high && band.low > band.high;
  return is_empty ? (ft_band){true, true, -problem->q_length, -problem->q_length} : band;
}

bool ft_check_band(const flasht_problem *problem, ft_error *error) {
  return !ft_band_of_mod(problem).wraps ||
         FT_FAIL(error, FT_INVALID,
                 "mask_mod compares an index plus a number, and at these lengths that sum does not fit 32 bits: use a "
                 "smaller number, or compare it with q_idx - kv_idx");
}
