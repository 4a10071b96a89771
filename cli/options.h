// The command line. One table serves every subcommand, for parsing and for help.
#ifndef FLASHT_OPTIONS_H
#define FLASHT_OPTIONS_H

#include <stdint.h>

#include "generator/key.h"
#include "generator/overrides.h"

typedef enum { EMIT = 1, PACK = 2, INSPECT = 4, RUN = 8, DOCTOR = 16, TUNE = 32 } command_id;

// Distinct values, in the order given.
typedef struct {
  int values[64];
  int count;
} int_list;

typedef struct {
  int_list archs, dtypes, head_dims, value_dims, masks, shapes, passes;  // masks are 0 and 1, for causal
  bool top_left, alibi, sinks, ragged, mask, block_mask, bias, float_bias, cache, append, rotary;
  bool e4m3, e4m3_kv, block_descales, quantize;
  bool bias_gradient, deterministic, plan, cubin, params_header, no_plain, compile_only, help;
  ft_overrides overrides;
  const char *output, *file, *list, *tuning, *work;
  bool describes_a_kernel;  // beyond its architecture
  int64_t jobs, batch, heads, kv_heads, q_length, kv_length, seed, window[2], chunk, page_size, splits, candidates;
  double scale, softcap, dropout, budget, timeout;
} options;

// `arguments` starts with the subcommand's name. Only `pack` and `tune` take several values in a list.
bool parse_options(command_id command, int count, char **arguments, options *result, ft_error *error);

void print_options(command_id command);

// The key that the first value of each list makes.
ft_key first_key(const options *given);

#endif
