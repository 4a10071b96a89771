// Every option's name, its commands and its help. One table serves every subcommand.
#ifndef FLASHT_OPTION_TABLE_H
#define FLASHT_OPTION_TABLE_H

#include <stdint.h>

typedef enum { EMIT = 1, PACK = 2, INSPECT = 4, RUN = 8, DOCTOR = 16, TUNE = 32, DRAW = 64 } command_id;

typedef enum {
  ARCH,
  HEAD_DIM,
  VALUE_DIM,
  DTYPE,
  E4M3,
  BLOCK_DESCALES,
  QUANTIZE,
  CAUSAL,
  NO_CAUSAL,
  WINDOW,
  CHUNK,
  SOFTCAP,
  ALIBI,
  SINKS,
  RAGGED,
  DROPOUT,
  MASK,
  BLOCK_MASK,
  BIAS,
  MASK_MOD,
  SCORE_MOD,
  CACHE,
  PAGE_SIZE,
  INVARIANT,
  DRAFT_MASK,
  LATENT,
  QV,
  APPEND,
  ROTARY,
  SPLITS,
  PASS,
  BIAS_GRADIENT,
  TABLE_GRADIENTS,
  DETERMINISTIC,
  SHAPE,
  BLOCK_SIZE,
  SET,
  TUNING,
  PLAN,
  CUBIN,
  PARAMS_HEADER,
  LIST,
  OUTPUT,
  JOBS,
  NO_PLAIN,
  BUDGET,
  TIMEOUT,
  CANDIDATES,
  WORK,
  COMPILE_ONLY,
  BATCH,
  HEADS,
  KV_HEADS,
  SEQLEN,
  KV_SEQLEN,
  SCALE,
  SEED,
  HELP,
  OPTION_COUNT,
} option_id;

// A bit for each option_id.
typedef uint64_t option_set;
_Static_assert(OPTION_COUNT <= 64, "an option_set has 64 bits");

#define ONLY(id) ((option_set)1 << (id))
#define FROM_TO(first, last) (ONLY((last) + 1) - ONLY(first))

typedef struct {
  const char *name, *value;  // a value in brackets is optional
  int commands;
  char letter;
  const char *help;
} option_entry;

extern const option_entry OPTIONS[OPTION_COUNT];

void print_options(command_id command);

#endif
