// Draws a mask as an SVG picture, with the tiles that its kernel skips.
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "check/mods.h"
#include "check/scores.h"
#include "cli/commands.h"
#include "cli/output.h"
#include "cli/setup.h"
#include "generator/render.h"

enum { MOST_SCORES = 1 << 24, PIXELS = 800 };

typedef enum { SKIPPED, TESTED, WHOLE, TILE_KINDS } tile_kind;

typedef struct {
  flasht_problem problem;  // whose tables are in host memory
  int64_t tile_rows, tile_keys, counts[TILE_KINDS];
  bool *kept;  // by the mod, for each score of the first head
  FILE *svg;
} picture;

static bool find_tiles(const options *given, picture *drawn, ft_error *error) {
  ft_key key = ft_essential_key(first_key(given));
  key.shape = ft_key_of(&drawn->problem, 0).shape;
  ft_rendering plan;
  if (!ft_render(FT_RENDER_PLAN, &key, given->overrides.text, &plan, error)) return false;
  ft_record record;
  const bool ok = ft_parse_record(plan.record, &record, error);
  ft_free_rendering(&plan);
  if (ok) drawn->tile_rows = record.tiling.rows, drawn->tile_keys = record.tiling.keys;
  return ok;
}

static bool evaluate(picture *drawn, ft_error *error) {
  flasht_problem *problem = &drawn->problem;
  const ft_mod *mod = ft_mod_of(problem, FT_MASK_MOD);
  void *tables[FT_MOD_TABLES] = {0};
  uint64_t state = 0;
  bool ok = (drawn->kept = calloc((size_t)(problem->q_length * problem->kv_length), sizeof(bool)));
  for (int i = 0; ok && mod && i < FT_MOD_TABLES; i++) {
    if (!mod->tables[i].axes) continue;
    ok = (problem->mask_mod.tables[i].data = tables[i] = malloc(table_bytes(mod, &problem->mask_mod, i)));
    if (ok) fill_table(mod, &problem->mask_mod, i, tables[i], &state);
  }
  for (int64_t row = 0; ok && row < problem->q_length; row++)
    for (int64_t key = 0; key < problem->kv_length; key++)
      drawn->kept[row * problem->kv_length + key] =
          !mod || apply_mod(mod, &problem->mask_mod, problem, (score_place){0, 0, row, key}, 0).value != 0;
  for (int i = 0; i < FT_MOD_TABLES; i++) free(tables[i]);
  return ok || FT_OUT_OF_MEMORY(error);
}

// As templates/work/byte_masks.cu does.
static tile_kind classify(const picture *drawn, int64_t first_row, int64_t first_key) {
  const flasht_problem *problem = &drawn->problem;
  const int64_t last_row = ft_at_most(first_row + drawn->tile_rows, problem->q_length) - 1;
  const key_range top = keys_seen(problem, first_row), bottom = keys_seen(problem, last_row);
  const int64_t end = ft_at_most(first_key + drawn->tile_keys, bottom.end);
  bool keeps_some = false, hides_some = bottom.first > first_key || top.end < first_key + drawn->tile_keys;
  for (int64_t row = first_row; end > top.first && row <= last_row; row++)
    for (int64_t key = first_key; key < end; key++)
      *(drawn->kept[row * problem->kv_length + key] ? &keeps_some : &hides_some) = true;
  return !keeps_some ? SKIPPED : hides_some ? TESTED : WHOLE;
}

static void draw_tiles(picture *drawn) {
  static const char *const COLOURS[TILE_KINDS] = {"white", "gold", "lightskyblue"};
  for (int64_t row = 0; row < drawn->problem.q_length; row += drawn->tile_rows)
    for (int64_t key = 0; key < drawn->problem.kv_length; key += drawn->tile_keys) {
      const tile_kind kind = classify(drawn, row, key);
      drawn->counts[kind]++;
      fprintf(drawn->svg,
              "<path d='M%" PRId64 " %" PRId64 "h%" PRId64 "v%" PRId64 "H%" PRId64 "z' fill='%s' stroke='silver'/>\n",
              key, row, drawn->tile_keys, drawn->tile_rows, key, COLOURS[kind]);
    }
}

static void draw_scores(const picture *drawn) {
  fputs("<path fill='navy' fill-opacity='0.5' d='", drawn->svg);
  for (int64_t row = 0; row < drawn->problem.q_length; row++) {
    const key_range seen = keys_seen(&drawn->problem, row);
    const bool *kept = drawn->kept + row * drawn->problem.kv_length;
    for (int64_t first = seen.first, end = first; first < seen.end; first = ++end) {
      while (end < seen.end && kept[end]) end++;
      if (end > first)
        fprintf(drawn->svg, "M%" PRId64 " %" PRId64 "H%" PRId64 "v1H%" PRId64 "z", first, row, end, first);
    }
  }
  fputs("'/>\n", drawn->svg);
}

static bool write_picture(picture *drawn, const destination *to, ft_error *error) {
  ft_bytes file = {0};
  if (!(drawn->svg = open_memstream(&file.data, &file.size))) return FT_OUT_OF_MEMORY(error);
  fprintf(drawn->svg, "<svg xmlns='http://www.w3.org/2000/svg' width='%d' viewBox='0 0 %" PRId64 " %" PRId64 "'>\n",
          PIXELS, drawn->problem.kv_length, drawn->problem.q_length);
  draw_tiles(drawn);
  draw_scores(drawn);
  fputs("</svg>\n", drawn->svg);
  const bool ok = (fclose(drawn->svg) == 0 || FT_OUT_OF_MEMORY(error)) && write_destination(to, file, error);
  free(file.data);
  if (ok)
    fprintf(stderr,
            "tiles of %" PRId64 " x %" PRId64 ": %" PRId64 " skipped (white), %" PRId64
            " tested score by score (gold), %" PRId64 " whole (blue)\n",
            drawn->tile_rows, drawn->tile_keys, drawn->counts[SKIPPED], drawn->counts[TESTED], drawn->counts[WHOLE]);
  return ok;
}

bool command_draw(const options *given, ft_error *error) {
  picture drawn = {0};
  destination to;
  if (!choose_destination(given, &to, error) || !problem_from_options(given, &drawn.problem, error)) return false;
  const int64_t scores = drawn.problem.q_length * drawn.problem.kv_length;
  if (scores == 0 || scores > MOST_SCORES)
    return FT_FAIL(error, FT_INVALID, "a picture has from 1 to 4k x 4k scores: change --seqlen or --kv-seqlen");
  const bool ok = find_tiles(given, &drawn, error) && evaluate(&drawn, error) && write_picture(&drawn, &to, error);
  free(drawn.kept);
  return ok;
}
