#include "cli/tune/contest.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "generator/files.h"

const char *const ROLE_NAMES[ROLE_COUNT] = {"plain", "vector", "derived", "current", "other"};

// Samples taken together agree more closely than runs do.
static const double LEAST_NOISE = 0.005;

static int ascending(const void *first, const void *second) {
  const double a = *(const double *)first, b = *(const double *)second;
  return (a > b) - (a < b);
}

static double quartile(const double *values, int count, int which) {
  double sorted[MAX_SAMPLES];
  memcpy(sorted, values, sizeof sorted);
  qsort(sorted, (size_t)count, sizeof *sorted, ascending);
  const int quarters = (count - 1) * which;
  return (sorted[quarters / 4] + sorted[(quarters + 3) / 4]) / 2;
}

double median_seconds(const contender *timed) { return quartile(timed->seconds, timed->samples, 2); }

// Round by round, so that a drift of the clock cancels. The bound is about two standard errors of the median gain.
static bool beats(const contender *challenger, const contender *holder) {
  const int rounds = challenger->samples;
  double gains[MAX_SAMPLES] = {0};
  for (int i = 0; i < rounds; i++) gains[i] = holder->seconds[i] / challenger->seconds[i] - 1;
  const double noise = 0.75 * (quartile(gains, rounds, 3) - quartile(gains, rounds, 1));
  return quartile(gains, rounds, 2) > fmax(noise, LEAST_NOISE);
}

int fastest(const contest *game, contender_role role) {
  int best = NOBODY;
  for (int i = 0; i < game->count; i++) {
    const contender *next = &game->at[i];
    if (next->standing == DROPPED || next->samples == 0 || (role != ROLE_COUNT && next->role != role)) continue;
    if (best == NOBODY || median_seconds(next) < median_seconds(&game->at[best])) best = i;
  }
  return best;
}

int choose_winner(const contest *game) {
  int holder = NOBODY;
  for (contender_role role = 0; role < ROLE_COUNT; role++) {
    const int challenger = fastest(game, role);
    if (challenger != NOBODY && (holder == NOBODY || beats(&game->at[challenger], &game->at[holder])))
      holder = challenger;
  }
  return holder;
}

int find_winner(const contest *game) {
  for (int i = 0; i < game->count; i++)
    if (game->at[i].standing == WINNER) return i;
  return NOBODY;
}

// Times are not kept: only those taken in alternation can be compared.
void resume_contest(const char *path, contest *game) {
  static const char LETTERS[] = {UNCHECKED, RIGHT, DROPPED, WINNER, '\0'};
  ft_error ignored;
  ft_bytes file = {0};
  const bool whole = ft_read_file(path, sizeof *game, &file, &ignored) &&
                     strspn(file.data, LETTERS) == (size_t)game->count && file.data[game->count] == ' ';
  for (int i = 0; i < game->count; i++) game->at[i].standing = whole ? (contender_standing)file.data[i] : UNCHECKED;
  const char *summary = whole ? file.data + game->count + 1 : "";
  snprintf(game->summary, sizeof game->summary, "%.*s", (int)strcspn(summary, "\r\n"), summary);
  free(file.data);
}

bool save_contest(const char *path, const contest *game, ft_error *error) {
  char text[MAX_CONTENDERS + sizeof game->summary + 2];
  for (int i = 0; i < game->count; i++) text[i] = (char)game->at[i].standing;
  sprintf(text + game->count, " %s\n", game->summary);
  return ft_write_file(path, (ft_bytes){text, strlen(text)}, error);
}
