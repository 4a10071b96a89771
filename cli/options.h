// What a command line asks for.
#ifndef FLASHT_OPTIONS_H
#define FLASHT_OPTIONS_H

#include <stdint.h>

#include "cli/option_table.h"
#include "cli/values.h"
#include "generator/key.h"
#include "generator/overrides.h"

enum { MAX_LISTS = 1024 };

typedef struct {
  command_id command;
  option_set named;
  int_list archs, dtypes, head_dims, value_dims, masks, shapes, passes;  // masks are 0 and 1, for causal
  bool top_left, alibi, sinks, ragged, mask, block_mask, bias, float_bias, cache, append, rotary;
  bool e4m3, e4m3_kv, block_descales, quantize, invariant, draft_mask, latent, qv, share;
  bool bias_gradient, table_gradients, deterministic, plan, cubin, params_header, no_plain, compile_only, help;
  ft_overrides overrides;
  const char *output, *file, *tuning, *work, *lists[MAX_LISTS];
  const char *mods[FT_MOD_KINDS], *mod_arguments[FT_MOD_KINDS];  // their texts, and what named them
  int list_count;
  int64_t jobs, batch, heads, kv_heads, q_length, kv_length, seed, window[2], chunk, page_size, splits, candidates;
  double scale, softcap, dropout, budget, timeout;
} options;

// `arguments` starts with the subcommand's name. Only `pack` and `tune` take several values in a list.
bool parse_options(command_id command, int count, char **arguments, options *result, ft_error *error);

// Asks the GPU what --arch native means. `pack` takes every GPU's architecture.
bool resolve_native(options *given, ft_error *error);

#endif
