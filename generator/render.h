// Runs the Lua templates.
#ifndef FLASHT_RENDER_H
#define FLASHT_RENDER_H

#include "generator/key.h"

// The functions that templates/init.lua returns.
#define FT_RENDER_KERNEL "kernel"
#define FT_RENDER_PLAN "plan"
#define FT_RENDER_CANDIDATES "candidates"
#define FT_RENDER_PARAMS "params_header"

typedef struct {
  char *text;
  char *schedule;  // every field, as name=value
  char *record;    // the launch record
  char *target;    // what NVRTC compiles for
} ft_rendering;

// The planner's refusals are FT_UNSUPPORTED; faults in the templates are FT_COMPILE.
bool ft_render(const char *function, const ft_key *key, const char *overrides, ft_rendering *result, ft_error *error);

// Whether the planner finds a schedule, with its reason if not.
bool ft_check_plan(const ft_key *key, const char *overrides, ft_error *error);

void ft_free_rendering(ft_rendering *rendering);

#endif
