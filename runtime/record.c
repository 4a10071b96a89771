#include "runtime/record.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "generated/params.h"

enum { MAX_FIELDS = 16 };

// "kind name=value ...". Reading a field strikes it out, so those left over are unknown.
typedef struct {
  char text[512];
  const char *kind;
  const char *fields[MAX_FIELDS];
  bool valid;
} line;

static void split_line(const char *text, size_t length, line *result) {
  *result = (line){.valid = length < sizeof result->text};
  if (result->valid) memcpy(result->text, text, length);
  char *rest = result->text;
  result->kind = strsep(&rest, " ");
  for (int i = 0; i < MAX_FIELDS; i++) result->fields[i] = strsep(&rest, " ");
  result->valid &= rest == NULL;
}

static const char *take_text(line *from, const char *name) {
  const size_t length = strlen(name);
  for (int i = 0; i < MAX_FIELDS; i++) {
    const char *field = from->fields[i];
    if (field && strncmp(field, name, length) == 0 && field[length] == '=') {
      from->fields[i] = NULL;
      return field + length + 1;
    }
  }
  return "";
}

// An absent field reads as 0.
static uint32_t take_number(line *from, const char *name, uint32_t least, uint32_t most) {
  char *end = NULL;
  const unsigned long number = strtoul(take_text(from, name), &end, 10);
  from->valid &= *end == '\0' && number >= least && number <= most;
  return (uint32_t)number;
}

static int take_choice(line *from, const char *name, const char *const *choices, int count) {
  const char *text = take_text(from, name);
  for (int i = 0; i < count; i++)
    if (strcmp(text, choices[i]) == 0) return i;
  from->valid = false;
  return 0;
}

static void read_launch(line *from, ft_launch *launch) {
  static const char *const GRIDS[] = {[FT_GRID_PERSISTENT] = "persistent",
                                      [FT_GRID_ONE_IF_QUEUED] = "one_if_queued",
                                      [FT_GRID_PER_BLOCK] = "per_block",
                                      [FT_GRID_PER_SM] = "per_sm",
                                      [FT_GRID_PER_LIST] = "per_list",
                                      [FT_GRID_PER_ROWS] = "per_rows",
                                      [FT_GRID_PER_SLOT] = "per_slot",
                                      [FT_GRID_PER_KEY_TILE] = "per_key_tile",
                                      [FT_GRID_PERSISTENT_ON_KEYS] = "persistent_on_keys",
                                      [FT_GRID_PER_DESCALE] = "per_descale",
                                      [FT_GRID_PER_KV_HEAD] = "per_kv_head",
                                      [FT_GRID_PER_TRACK] = "per_track"};
  static const char *const CONDITIONS[] = {
      [FT_WHEN_ATTENDING] = "",          [FT_WHEN_APPENDING] = "appending",
      [FT_WHEN_SPLITTING] = "splitting", [FT_WHEN_TRANSPOSING] = "transposing",
      [FT_WHEN_WRITING] = "writing",     [FT_WHEN_CHECKING] = "checking",
      [FT_WHEN_PLANNING] = "planning",   [FT_WHEN_CHECKING_LATE] = "checking_late"};
  const int length = snprintf(launch->entry, sizeof launch->entry, "%s", take_text(from, "entry"));
  from->valid &= length > 0 && (size_t)length < sizeof launch->entry;
  launch->grid = (ft_grid_rule)take_choice(from, "grid", GRIDS, FT_COUNT(GRIDS));
  launch->when = (ft_condition)take_choice(from, "when", CONDITIONS, FT_COUNT(CONDITIONS));
  const bool counts_rows =
      launch->grid <= FT_GRID_PER_BLOCK || launch->grid == FT_GRID_PER_ROWS || launch->grid == FT_GRID_PER_TRACK;
  launch->block_m = take_number(from, "block_m", counts_rows ? 16 : 0, 1024);
  launch->threads = take_number(from, "threads", 1, 1024);
  launch->shared_bytes = take_number(from, "shared", 0, 1 << 20);
  launch->columns = take_number(from, "columns", 0, 4096);
  launch->overlap = take_number(from, "overlap", 0, 1);
}

static void read_tiling(line *from, ft_tiling *tiling) {
  tiling->rows = take_number(from, "rows", 16, 1024);
  tiling->keys = take_number(from, "keys", 16, 1024);
  tiling->packed = take_number(from, "packed", 0, 1);
  tiling->slices = take_number(from, "slices", 1, 16);
  tiling->resident = take_number(from, "resident", 1, 32);
}

static void read_workspace(line *from, ft_record *record) {
  enum { FIXED, PER_SEQUENCE, IF_QUEUED };
  static const char *const RULES[] = {[FIXED] = "fixed", [PER_SEQUENCE] = "per_sequence", [IF_QUEUED] = "if_queued"};
  const int rule = take_choice(from, "rule", RULES, FT_COUNT(RULES));
  if (rule == PER_SEQUENCE) record->workspace_per_sequence = take_number(from, "each", 1, INT32_MAX);
  record->workspace_if_queued = rule == IF_QUEUED;
  record->workspace_bytes = take_number(from, "bytes", 0, INT32_MAX);
}

static bool read_line(line *from, ft_record *record) {
  static const char *const MAPPED[FT_MAPPED_COUNT] = {
      [FT_Q] = "q", [FT_K] = "k", [FT_V] = "v", [FT_OUT] = "out", [FT_D_OUT] = "d_out"};
  if (strcmp(from->kind, "params") == 0) {
    record->params_bytes = take_number(from, "bytes", 1, FT_PARAMS_BYTES);
  } else if (strcmp(from->kind, "map") == 0) {
    ft_box *box = &record->boxes[take_choice(from, "tensor", MAPPED, FT_MAPPED_COUNT)];
    box->columns = take_number(from, "columns", 8, 64);
    box->rows = take_number(from, "rows", 1, 256);
    take_number(from, "swizzle", 128, 128);
  } else if (strcmp(from->kind, "tiling") == 0) {
    read_tiling(from, &record->tiling);
  } else if (strcmp(from->kind, "slots") == 0) {
    record->slot_bytes = take_number(from, "bytes", 1, INT32_MAX);
  } else if (strcmp(from->kind, "bits") == 0) {
    record->bits_bytes = take_number(from, "bytes", 1, 1 << 20);
  } else if (strcmp(from->kind, "sums") == 0) {
    record->query_sums_bytes = take_number(from, "row", 1, INT32_MAX);
    record->key_sums_bytes = take_number(from, "tile", 1, INT32_MAX);
    record->parts = take_number(from, "parts", 0, FT_MOST_PARTS);
  } else if (strcmp(from->kind, "transposed_v") == 0) {
    record->transposed_v_rows = take_number(from, "rows", 1, INT32_MAX);
  } else if (strcmp(from->kind, "plan") == 0) {
    record->plan_bytes = take_number(from, "bytes", 1, INT32_MAX);
    record->plan_per_sequence = take_number(from, "each", 1, INT32_MAX);
    record->most_tracks = take_number(from, "tracks", 1, INT16_MAX);
  } else if (strcmp(from->kind, "workspace") == 0) {
    read_workspace(from, record);
  } else if (strcmp(from->kind, "launch") == 0 && record->launch_count < FT_MAX_LAUNCHES) {
    read_launch(from, &record->launches[record->launch_count++]);
  } else {
    return false;
  }
  for (int i = 0; i < MAX_FIELDS; i++) from->valid &= from->fields[i] == NULL;
  return from->valid;
}

bool ft_parse_record(const char *text, ft_record *record, ft_error *error) {
  *record = (ft_record){.tiling = {.rows = 16, .keys = 16, .slices = 1, .resident = 1}};
  while (*(text += strspn(text, "\n"))) {
    const size_t length = strcspn(text, "\n");
    line next;
    split_line(text, length, &next);
    if (!read_line(&next, record))
      return FT_FAIL(error, FT_PACK, "FlashT %s cannot follow the launch record '%.*s': upgrade, or rebuild the pack",
                     FLASHT_VERSION, (int)length, text);
    text += length;
  }
  return record->launch_count > 0 || FT_FAIL(error, FT_PACK, "a launch record is empty: rebuild the pack");
}
