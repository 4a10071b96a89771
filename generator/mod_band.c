#include "generator/mod_band.h"

#include <stdlib.h>

// rows x row + keys x key + constant, or its absolute value. Like the mod's own sums, the constant wraps round.
typedef struct {
  int rows, keys;
  int32_t constant;
  bool is_absolute;
} line;

static line plus(line a, int sign, line b) {
  const uint32_t constant = (uint32_t)a.constant + (uint32_t)sign * (uint32_t)b.constant;
  return (line){a.rows + sign * b.rows, a.keys + sign * b.keys, (int32_t)constant, false};
}

// Returns whether this integer is one.
static bool find_line(const ft_node *node, const line *earlier, const ft_corner *corner, line *found) {
  const line a = node->arity > 0 ? earlier[node->operands[0]] : (line){0};
  const line b = node->arity > 1 ? earlier[node->operands[1]] : (line){0};
  const int64_t which = node->value;
  switch (node->operation) {
    case FT_LITERAL: *found = (line){.constant = (int32_t)which}; break;
    case FT_SCALAR: *found = (line){.constant = corner->integers[which]}; break;
    case FT_VARIABLE:
      *found = (line){which == FT_AT_ROW || which == FT_AT_POSITION, which == FT_AT_KEY,
                      (int32_t)corner->variables[which], false};
      return which != FT_AT_BATCH && which != FT_AT_HEAD;
    case FT_ADD: *found = plus(a, 1, b); break;
    case FT_SUBTRACT: *found = plus(a, -1, b); break;
    case FT_NEGATE: *found = plus((line){0}, -1, a); break;
    case FT_ABSOLUTE: *found = (line){a.rows, a.keys, a.constant, true}; break;
    default: return false;
  }
  return !a.is_absolute && !b.is_absolute && abs(found->rows) <= 1 && abs(found->keys) <= 1;
}

static bool wraps(line value, const ft_corner *corner) {
  const int64_t down = value.rows * (corner->variables[FT_AT_Q_LENGTH] - 1);
  const int64_t across = value.keys * (corner->variables[FT_AT_KV_LENGTH] - 1);
  const int64_t least = value.constant + (down < 0 ? down : 0) + (across < 0 ? across : 0);
  return least < INT32_MIN + value.is_absolute || least + llabs(down) + llabs(across) > INT32_MAX;
}

ft_band ft_overlap_of(ft_band a, ft_band b) {
  if (b.has_low && (!a.has_low || b.low > a.low)) a.has_low = true, a.low = b.low;
  if (b.has_high && (!a.has_high || b.high < a.high)) a.has_high = true, a.high = b.high;
  return a;
}

// Keeps the places where sign x a + margin <= b. Returns whether those lie on one side of a diagonal.
static bool narrow(ft_band *band, int sign, line a, int margin, line b) {
  const int rows = sign * a.rows - b.rows, keys = sign * a.keys - b.keys;
  const int64_t slack = (int64_t)b.constant - sign * (int64_t)a.constant - margin;
  *band = ft_overlap_of(*band, (ft_band){keys < 0, keys > 0, -slack, slack});
  return abs(keys) == 1 && rows == -keys && !b.is_absolute;
}

// A mod has no node that its result does not need. So where `&` alone joins its comparisons, each must hold.
ft_mod_band ft_find_band(const ft_mod *mod, const ft_corner *corner) {
  line lines[FT_MOD_NODES];
  ft_mod_band found = {.is_band = true};
  for (int i = 0; i < mod->count && found.is_band; i++) {
    const ft_node *node = &mod->nodes[i];
    if (node->operation == FT_LESS || node->operation == FT_AT_MOST) {
      const line a = lines[node->operands[0]], b = lines[node->operands[1]];
      const int margin = node->operation == FT_LESS;
      found.is_band = narrow(&found.band, 1, a, margin, b) && (!a.is_absolute || narrow(&found.band, -1, a, margin, b));
      found.wraps |= wraps(a, corner) || wraps(b, corner);
    } else {
      found.is_band = node->type == FT_INT ? find_line(node, lines, corner, &lines[i])
                                           : node->type == FT_BOOL && node->operation == FT_AND;
    }
  }
  return found.is_band ? found : (ft_mod_band){0};
}
