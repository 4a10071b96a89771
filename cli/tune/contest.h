// One key's candidates, what is known of each, and the rule that picks the winner.
#ifndef FLASHT_CONTEST_H
#define FLASHT_CONTEST_H

#include <stdatomic.h>

#include "generator/error.h"

enum { MAX_CONTENDERS = 256, MAX_SAMPLES = 7, NOBODY = -1 };

// In order of precedence: a later one wins only if it is faster by more than the noise.
typedef enum { PLAIN, VECTOR, DERIVED, CURRENT, OTHER, ROLE_COUNT } contender_role;

extern const char *const ROLE_NAMES[ROLE_COUNT];

// The letters are what a work directory stores.
typedef enum { UNCHECKED = '?', RIGHT = '+', DROPPED = '-', WINNER = 'W' } contender_standing;

typedef struct {
  contender_role role;
  contender_standing standing;
  int samples;
  double seconds[MAX_SAMPLES];  // for one call
} contender;

// Shared between the process that runs kernels and the one that watches it.
typedef struct {
  int count;
  contender at[MAX_CONTENDERS];
  atomic_int running;    // whose kernel the GPU has, or NOBODY
  atomic_uint launches;  // stands still while a kernel hangs
  char summary[256];     // of the winner, for the table
  ft_error error;
} contest;

double median_seconds(const contender *timed);

// Among those that are right and have samples. ROLE_COUNT stands for any role.
int fastest(const contest *game, contender_role role);

// Those that have samples must have them from the same rounds.
int choose_winner(const contest *game);

int find_winner(const contest *game);

// Anything that cannot be read counts as not done yet.
void resume_contest(const char *path, contest *game);
bool save_contest(const char *path, const contest *game, ft_error *error);

#endif
