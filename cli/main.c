#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/commands.h"
#include "cli/option_rules.h"
#include "runtime/flasht.h"

#if FLASHT_JIT
#include "generator/tuning.h"
#endif

enum { EXIT_FAILED = 1, EXIT_USAGE = 2 };

static const struct {
  const char *name, *operands, *summary;
  command_id id;
  bool (*run)(const options *, ft_error *);
} COMMANDS[] = {
    {"emit", "", "Print one kernel's CUDA source, or its plan.", EMIT, command_emit},
    {"pack", " -o FILE", "Compile every combination of the listed values into a pack.", PACK, command_pack},
    {"tune", " -o TABLE", "Find the fastest schedule of each kernel on this GPU.", TUNE, command_tune},
    {"inspect", " FILE", "Verify a pack, and list its kernels.", INSPECT, command_inspect},
    {"run", "", "Run attention on random data, check it, and time it.", RUN, command_run},
    {"profile", "", "Measure the main loop's cycles and its vector interval.", RUN, command_profile},
    {"draw", " -o FILE", "Draw a mask, with the tiles that its kernel skips, as SVG.", DRAW, command_draw},
    {"doctor", "", "Report on the GPU, driver, NVRTC, packs and cache.", DOCTOR, command_doctor},
};

static void print_usage(FILE *stream) {
  fputs("usage: flasht COMMAND [OPTION...]\n\n", stream);
  for (size_t i = 0; i < FT_COUNT(COMMANDS); i++) fprintf(stream, "  %-9s%s\n", COMMANDS[i].name, COMMANDS[i].summary);
  fputs("\n`flasht COMMAND --help` lists a command's options; `flasht --version` prints the version.\n", stream);
}

static int complain(const char *message, int status) {
  fflush(stdout);
  fprintf(stderr, "flasht: %s\n", message);
  return status;
}

// A bad table must not pass only because the kernel was in a pack. `doctor` has its own report on it.
static bool follow_tuning(const options *given, ft_error *error) {
  if (!given->tuning) return true;
#if FLASHT_JIT
  setenv("FLASHT_TUNING", given->tuning, 1);  // the library has not read it yet
  return given->command == DOCTOR || ft_get_tuning(error);
#else
  return FT_FAIL(error, FT_INVALID, "--tuning would have no effect: this build is pack-only, and compiles nothing");
#endif
}

static int finish(void) {
  return fflush(stdout) == 0 && !ferror(stdout) ? 0 : complain("cannot write to standard output", EXIT_FAILED);
}

static int print_help(size_t which) {
  printf("usage: flasht %s [OPTION...]%s\n%s\n\n", COMMANDS[which].name, COMMANDS[which].operands,
         COMMANDS[which].summary);
  print_options(COMMANDS[which].id);
  return finish();
}

static int run_command(size_t which, int count, char **arguments) {
  options given;
  ft_error error;
  if (!parse_options(COMMANDS[which].id, count, arguments, &given, &error)) return complain(error.message, EXIT_USAGE);
  if (given.help) return print_help(which);
  mention_unused(&given);
  signal(SIGXFSZ, SIG_IGN);  // a write past the limit on file sizes then fails with a message
  const bool ok =
      follow_tuning(&given, &error) && resolve_native(&given, &error) && COMMANDS[which].run(&given, &error);
  return ok ? finish() : complain(error.message, EXIT_FAILED);
}

int main(int count, char **arguments) {
  const char *first = count > 1 ? arguments[1] : "";
  const bool help = strcmp(first, "--help") == 0 || strcmp(first, "-h") == 0 || strcmp(first, "help") == 0;
  const bool version = strcmp(first, "--version") == 0;
  if ((help && count > 3) || (version && count > 2)) return complain("there are too many arguments", EXIT_USAGE);
  if (version || (help && count == 2)) {
    if (version) printf("flasht %s\n", flasht_version());
    else print_usage(stdout);
    return finish();
  }
  const char *word = help ? arguments[2] : first;
  for (size_t i = 0; i < FT_COUNT(COMMANDS); i++)
    if (strcmp(word, COMMANDS[i].name) == 0) return help ? print_help(i) : run_command(i, count - 1, arguments + 1);
  if (*word) fprintf(stderr, "flasht: there is no command '%s'\n", word);
  print_usage(stderr);
  return EXIT_USAGE;
}
