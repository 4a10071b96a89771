// Describes tensors to the copy engine. Every map lies inside its tensor, because the hardware touches a map's first
// byte for any box that lies wholly off it.
#ifndef FLASHT_TENSOR_MAPS_H
#define FLASHT_TENSOR_MAPS_H

#include "runtime/params.h"

// What a map describes. Columns count bytes.
typedef struct {
  ft_tensor_view view;
  ft_extent extent;
  ft_box box;
} ft_mapping;

bool ft_encode_map(ft_mapping mapping, ft_tensor_map *map, ft_error *error);

// Encodes the map of a ragged tensor or a cache, whose boxes must stop where a sequence does. The tensor's batch and
// row strides are `batch_steps` and `row_steps` times `step` bytes.
typedef struct {
  int64_t step, batch_steps, row_steps;
} ft_steps;
typedef bool ft_clipped_encoder(ft_mapping mapping, ft_steps steps, ft_tensor_id id, ft_params *params,
                                ft_tensor_map *map, ft_error *error);
ft_clipped_encoder ft_encode_clipped;

// Takes filled parameters.
bool ft_encode_maps(const flasht_problem *problem, const ft_record *record, ft_clipped_encoder *encode_clipped,
                    ft_params *params, ft_error *error);

#endif
