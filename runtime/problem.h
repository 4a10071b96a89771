// Validation: everything that can be refused without a GPU.
#ifndef FLASHT_PROBLEM_H
#define FLASHT_PROBLEM_H

#include "generator/key.h"
#include "runtime/flasht.h"

typedef enum { FT_Q, FT_K, FT_V, FT_OUT, FT_TENSOR_COUNT } ft_tensor_id;

enum { FT_ELEMENT_BYTES = 2 };

extern const char *const ft_tensor_names[FT_TENSOR_COUNT];

typedef struct {
  int64_t batch, rows, heads, columns;
} ft_extent;

// Copies the caller's struct, whatever release it is from, fills in the defaults and checks the result.
// Pointers may still be NULL. `device` is negative if it is left to us.
bool ft_resolve_problem(const flasht_problem *given, flasht_problem *problem, ft_error *error);

// The rest take a resolved problem.
bool ft_require_pointers(const flasht_problem *problem, ft_error *error);
const flasht_tensor *ft_tensor_of(const flasht_problem *problem, ft_tensor_id id);
ft_extent ft_extent_of(const flasht_problem *problem, ft_tensor_id id);
bool ft_is_ragged(const flasht_problem *problem);

// Exact for a dense batch, and an upper bound for a ragged one.
int64_t ft_block_count(const flasht_problem *problem, int64_t block_m);

// The optional arrays, each of 4-byte numbers. `data` is NULL where one is not given.
enum { FT_ARRAY_COUNT = 7 };
typedef struct {
  struct {
    const char *name;
    const void *data;
  } at[FT_ARRAY_COUNT];
} ft_arrays;
ft_arrays ft_arrays_of(const flasht_problem *problem);

bool ft_is_empty(const flasht_problem *problem, ft_tensor_id id);
ft_key ft_key_of(const flasht_problem *problem, int arch);

#endif
