#ifndef FLASHT_COMMANDS_H
#define FLASHT_COMMANDS_H

#include "cli/options.h"

bool command_emit(const options *given, ft_error *error);
bool command_pack(const options *given, ft_error *error);
bool command_tune(const options *given, ft_error *error);
bool command_draw(const options *given, ft_error *error);
bool command_inspect(const options *given, ft_error *error);
bool command_run(const options *given, ft_error *error);
bool command_profile(const options *given, ft_error *error);
bool command_doctor(const options *given, ft_error *error);

#endif
