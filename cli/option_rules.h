// Which options go together. None is ever accepted and then dropped in silence.
#ifndef FLASHT_OPTION_RULES_H
#define FLASHT_OPTION_RULES_H

#include "cli/options.h"

// Refuses an option that the others would keep from having its effect.
bool check_combination(const options *given, ft_error *error);

// --plan and --compile-only may be added to a whole command. This names, on standard error, what they put off.
void mention_unused(const options *given);

#endif
