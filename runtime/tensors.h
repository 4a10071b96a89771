// A problem's tensors and arrays: their shapes, and the rules for their memory.
#ifndef FLASHT_TENSORS_H
#define FLASHT_TENSORS_H

#include "generator/error.h"
#include "runtime/flasht.h"

// First those of the problem's dtype, whose columns are a head's. The others' columns are keys.
typedef enum {
  FT_Q,
  FT_K,
  FT_V,
  FT_OUT,
  FT_D_OUT,
  FT_D_Q,
  FT_D_K,
  FT_D_V,
  FT_NEW_K,
  FT_NEW_V,
  FT_QV,
  FT_RUNNING_OUT,
  FT_MASK,
  FT_BLOCK_MASK,
  FT_BIAS,
  FT_D_BIAS,
  FT_TENSOR_COUNT,
} ft_tensor_id;

enum { FT_HEAD_TENSOR_COUNT = FT_MASK, FT_ELEMENT_BYTES = 2 };

typedef struct {
  int64_t batch, rows, heads, columns;
} ft_extent;

static inline int64_t ft_divide_up(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
static inline int64_t ft_at_most(int64_t value, int64_t limit) { return value < limit ? value : limit; }

bool ft_is_ragged(const flasht_problem *problem);
bool ft_has_cache(const flasht_problem *problem);
bool ft_has_masks(const flasht_problem *problem);
bool ft_has_block_descales(const flasht_problem *problem);

// In a latent cache, values lie in the keys' tensors. Any other tensor lies in its own.
ft_tensor_id ft_holder_of(const flasht_problem *problem, ft_tensor_id id);

const char *ft_tensor_name(ft_tensor_id id);
bool ft_is_result(ft_tensor_id id);

// The rest take a problem whose sizes are resolved.
const flasht_tensor *ft_tensor_of(const flasht_problem *problem, ft_tensor_id id);
int64_t ft_element_bytes(const flasht_problem *problem, ft_tensor_id id);
bool ft_has_ragged_rows(const flasht_problem *problem, ft_tensor_id id);

// Takes FT_Q, FT_K or FT_V.
const flasht_tensor *ft_descales_of(const flasht_problem *problem, ft_tensor_id id);

// Takes FT_Q or FT_K. A ragged batch's q_length or kv_length limits a sequence only where it is the size of a mask, a
// bias or block descales.
int64_t ft_longest_allowed(const flasht_problem *problem, ft_tensor_id id);

// The descales of one head, which a quantizer makes. For a ragged batch it is an upper bound.
int64_t ft_descales_per_head(const flasht_problem *problem, ft_tensor_id id);

// A tensor that the problem does not use has no rows.
ft_extent ft_extent_of(const flasht_problem *problem, ft_tensor_id id);
bool ft_is_empty(const flasht_problem *problem, ft_tensor_id id);

// Fills in the default strides, and checks strides and pointers, which may still be NULL.
bool ft_resolve_tensors(flasht_problem *problem, ft_error *error);
bool ft_require_pointers(const flasht_problem *problem, ft_error *error);

// The optional dense arrays. `data` is NULL where one is not given.
enum { FT_ARRAY_COUNT = 23 };
typedef struct {
  struct {
    const char *name;
    const void *data;
    unsigned alignment;
  } at[FT_ARRAY_COUNT];
} ft_arrays;
ft_arrays ft_arrays_of(const flasht_problem *problem);

#endif
