#include "check/mods.h"

#include <math.h>

#include "check/half.h"
#include "check/inputs.h"

// Integers and booleans are in `whole`, and floats in the rest.
typedef struct {
  int64_t whole;
  double real, slope;
  bool reads_score;
} number;

static number real(double value, double slope) { return (number){.real = value, .slope = slope}; }

// An operand that does not vary adds nothing, even where the factor is infinite.
static double times(double slope, double factor) { return slope == 0 ? 0 : slope * factor; }

static number on_floats(ft_operation operation, number first, number second) {
  const double a = first.real, b = second.real, da = first.slope, db = second.slope;
  switch (operation) {
    case FT_ADD: return real(a + b, da + db);
    case FT_SUBTRACT: return real(a - b, da - db);
    case FT_MULTIPLY: return real(a * b, times(da, b) + times(db, a));
    case FT_DIVIDE: return real(a / b, times(da, 1 / b) - times(db, a / b / b));
    case FT_LESS: return (number){.whole = a < b};
    case FT_AT_MOST: return (number){.whole = a <= b};
    case FT_EQUAL: return (number){.whole = a == b};
    case FT_NEGATE: return real(-a, -da);
    case FT_MINIMUM: return a == b ? real(a, (da + db) / 2) : a < b || isnan(a) ? first : second;
    case FT_MAXIMUM: return a == b ? real(a, (da + db) / 2) : a > b || isnan(a) ? first : second;
    case FT_POWER: return real(pow(a, b), times(da, b * pow(a, b - 1)) + times(db, a == 0 ? 0 : pow(a, b) * log(a)));
    case FT_ABSOLUTE: return real(fabs(a), da * ((a > 0) - (a < 0)));
    case FT_FLOOR: return real(floor(a), 0);
    case FT_CEIL: return real(ceil(a), 0);
    case FT_ROUND: return real(rint(a), 0);
    case FT_EXP: return real(exp(a), times(da, exp(a)));
    case FT_EXP2: return real(exp2(a), times(da, exp2(a) * M_LN2));
    case FT_LOG: return real(log(a), times(da, 1 / a));
    case FT_LOG2: return real(log2(a), times(da, M_LOG2E / a));
    case FT_LOG1P: return real(log1p(a), times(da, 1 / (1 + a)));
    case FT_SQRT: return real(sqrt(a), times(da, 0.5 / sqrt(a)));
    case FT_TANH: return real(tanh(a), da / (cosh(a) * cosh(a)));
    case FT_SIGMOID: return real(1 / (1 + exp(-a)), da / (2 + 2 * cosh(a)));
    case FT_SIN: return real(sin(a), da * cos(a));
    default: return real(cos(a), -da * sin(a));
  }
}

static int64_t floor_quotient(int64_t a, int64_t b) {
  if (b == 0 || b == -1) return (int64_t)((uint64_t)a * (uint64_t)b);
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

static int64_t on_integers(ft_operation operation, int64_t a, int64_t b, uint64_t bits) {
  const uint64_t x = (uint64_t)a, y = (uint64_t)b;
  switch (operation) {
    case FT_ADD: return (int64_t)(x + y);
    case FT_SUBTRACT: return (int64_t)(x - y);
    case FT_MULTIPLY: return (int64_t)(x * y);
    case FT_QUOTIENT: return floor_quotient(a, b);
    case FT_REMAINDER: return b == 0 ? 0 : (int64_t)(x - (uint64_t)floor_quotient(a, b) * y);
    case FT_AND: return a & b;
    case FT_OR: return a | b;
    case FT_XOR: return a ^ b;
    case FT_SHIFT_LEFT: return y < bits ? (int64_t)(x << y) : 0;
    case FT_SHIFT_RIGHT: return a >> (y < bits ? y : bits - 1);
    case FT_LESS: return a < b;
    case FT_AT_MOST: return a <= b;
    case FT_EQUAL: return a == b;
    case FT_NEGATE: return (int64_t)-x;
    case FT_INVERT: return ~a;
    case FT_MINIMUM: return a < b ? a : b;
    case FT_MAXIMUM: return a > b ? a : b;
    default: return a < 0 ? (int64_t)-x : a;
  }
}

static number cast(number a, int from, int to) {
  if (from != FT_FLOAT) return (number){.whole = to == FT_BOOL ? a.whole != 0 : a.whole, .real = (double)a.whole};
  const double limit = to == FT_INT ? 0x1p31 : 0x1p63;
  return (number){.whole = to == FT_BOOL ? a.real != 0 : (int64_t)fmin(fmax(a.real, -limit), limit * (1 - 0x1p-24))};
}

static number read_table(const ft_node *node, ft_element element, const flasht_table *table, const number *known) {
  int64_t at = 0;
  for (int axis = 0; axis < node->arity; axis++) {
    const int64_t size = table->sizes[axis], given = known[node->operands[axis]].whole;
    const int64_t index = given < 0 ? given + size : given;
    at = at * size + (index < 0 ? 0 : index < size ? index : size - 1);
  }
  switch (element) {
    case FT_OF_BOOL: return (number){.whole = ((const uint8_t *)table->data)[at] != 0};
    case FT_OF_INT32: return (number){.whole = ((const int32_t *)table->data)[at]};
    case FT_OF_INT64: return (number){.whole = ((const int64_t *)table->data)[at]};
    case FT_OF_FP32: return real(((const float *)table->data)[at], 0);
    default:
      return real(half_decode(element == FT_OF_FP16 ? FLASHT_FP16 : FLASHT_BF16, ((const uint16_t *)table->data)[at]),
                  0);
  }
}

static number operate(const ft_mod *mod, const ft_node *node, const number *known) {
  const number a = known[node->operands[0]], b = known[node->operands[node->arity > 1]];
  const int type = mod->nodes[node->operands[0]].type;
  if (node->operation == FT_WHERE) return a.whole ? b : known[node->operands[2]];
  if (node->operation == FT_CAST) return cast(a, type, node->type);
  if (type == FT_FLOAT) return on_floats((ft_operation)node->operation, a, b);
  return (number){.whole = on_integers((ft_operation)node->operation, a.whole, b.whole, type == FT_LONG ? 64 : 32)};
}

dual evaluate_mod(const ft_mod *mod, const flasht_mod *values, const int64_t place[FT_VARIABLE_COUNT], double score) {
  number known[FT_MOD_NODES], found = {0};
  for (int i = 0; i < mod->count; i++) {
    const ft_node *node = &mod->nodes[i];
    const int64_t which = node->value;
    switch (node->operation) {
      case FT_LITERAL: found = (number){.whole = which, .real = ft_float_of(node)}; break;
      case FT_VARIABLE: found = (number){place[which], score, which == FT_AT_SCORE, false}; break;
      case FT_SCALAR:
        found = node->type == FT_INT ? (number){.whole = values->integers[which]} : real(values->floats[which], 0);
        break;
      case FT_READ: found = read_table(node, mod->tables[which].element, &values->tables[which], known); break;
      default: found = operate(mod, node, known);
    }
    found.reads_score = node->operation == FT_VARIABLE && which == FT_AT_SCORE;
    for (int j = 0; j < node->arity; j++) found.reads_score |= known[node->operands[j]].reads_score;
    if (node->type != FT_LONG) found.whole = node->type == FT_BOOL ? found.whole & 1 : (int32_t)found.whole;
    if (!found.reads_score) found.real = (float)found.real;  // or a comparison or a bucket could fall the other way
    known[i] = found;
  }
  return (dual){mod->nodes[mod->count - 1].type == FT_FLOAT ? found.real : (double)found.whole, found.slope};
}

void make_up_mod(flasht_problem *problem, ft_mod_kind kind, const void *data) {
  enum { INTEGER = 128, SIDE = 32, LONGEST = 1 << 24 };
  flasht_mod *values = (flasht_mod *)ft_given_mod(problem, kind);
  const ft_mod *mod = ft_mod_of(problem, kind);
  const int64_t length = problem->q_length > problem->kv_length ? problem->q_length : problem->kv_length;
  for (int i = 0; i < FT_MOD_INTEGERS; i++) values->integers[i] = INTEGER;
  for (int i = 0; i < FT_MOD_FLOATS; i++) values->floats[i] = 1;
  for (int i = 0; mod && i < FT_MOD_TABLES; i++) {
    const int axes = mod->tables[i].axes;
    const int32_t last = axes > 2 || length < 1 ? SIDE : (int32_t)(length < LONGEST ? length : LONGEST);
    if (axes) values->tables[i].data = data;
    for (int axis = 0; axis < axes; axis++) values->tables[i].sizes[axis] = axis + 1 < axes ? SIDE : last;
  }
}

size_t table_bytes(const ft_mod *mod, const flasht_mod *values, int table) {
  size_t bytes = (size_t)ft_bytes_of(mod->tables[table].element);
  for (int axis = 0; axis < mod->tables[table].axes; axis++) bytes *= (size_t)values->tables[table].sizes[axis];
  return bytes;
}

void fill_table(const ft_mod *mod, const flasht_mod *values, int table, void *memory, uint64_t *state) {
  const ft_element element = mod->tables[table].element;
  const size_t count = table_bytes(mod, values, table) / (size_t)ft_bytes_of(element);
  const size_t row = (size_t)values->tables[table].sizes[mod->tables[table].axes - 1];
  for (size_t i = 0; i < count; i++) {
    const double drawn = (double)(next_random(state) >> 11) * 0x1p-52 - 1;
    if (element == FT_OF_BOOL) ((uint8_t *)memory)[i] = drawn > 0;
    else if (element == FT_OF_INT32) ((int32_t *)memory)[i] = (int32_t)(8 * (i % row) / row);
    else if (element == FT_OF_INT64) ((int64_t *)memory)[i] = (int64_t)(8 * (i % row) / row);
    else if (element == FT_OF_FP32) ((float *)memory)[i] = (float)drawn;
    else ((uint16_t *)memory)[i] = half_encode(element == FT_OF_FP16 ? FLASHT_FP16 : FLASHT_BF16, drawn);
  }
}
