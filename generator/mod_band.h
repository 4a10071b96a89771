// Finds the masks that keep just a band of diagonals. The kernels for causal masks and windows run those.
#ifndef FLASHT_MOD_BAND_H
#define FLASHT_MOD_BAND_H

#include "generator/mod.h"

// A row sees the keys from row + low to row + high.
typedef struct {
  bool has_low, has_high;
  int64_t low, high;
} ft_band;

// What a mod reads at the first row and the first key of a dense batch.
typedef struct {
  int64_t variables[FT_VARIABLE_COUNT];
  int32_t integers[FT_MOD_INTEGERS];
} ft_corner;

typedef struct {
  bool is_band;  // this, and which sides it has, depend on no number
  bool wraps;    // some place takes a sum past 32 bits, so the mod's own answer is no band there
  ft_band band;
} ft_mod_band;

ft_mod_band ft_find_band(const ft_mod *mod, const ft_corner *corner);

ft_band ft_overlap_of(ft_band a, ft_band b);

#endif
