// The diagonals between which a problem's rows see keys, by its options and its mask_mod together.
#ifndef FLASHT_BAND_H
#define FLASHT_BAND_H

#include "generator/mod_band.h"
#include "runtime/flasht.h"

// The first row's place among the keys.
int64_t ft_position_of(const flasht_problem *problem);

// It is no band unless the kernel leaves the mod out, as ft_essential_key decides.
ft_mod_band ft_band_of_mod(const flasht_problem *problem);

// An end that is open has the position as its value.
ft_band ft_band_of(const flasht_problem *problem);

bool ft_check_band(const flasht_problem *problem, ft_error *error);

#endif
