// The one reader of a mod's text. Operators bind as in Python.
#include <ctype.h>
#include <errno.h>
#include <locale.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "generator/mod_graph.h"

#define DIGITS "0123456789"
#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_"

enum { MOST_NAMES = 2 * FT_MOD_NODES, DEEPEST = 2 * FT_MOD_NODES + 8 };

typedef struct {
  const char *start;
  int length;
} word;

typedef struct {
  const char *at;
  ft_mod_kind kind;
  ft_mod *mod;
  ft_graph graph;
  bool declared[FT_MOD_TABLES];
  int axes[FT_MOD_TABLES], depth, name_count;
  struct {
    word name;
    int node;
  } names[MOST_NAMES];
} parser;

#define REFUSE(text, ...) (ft_set_error((text)->graph.error, FT_INVALID, __VA_ARGS__), FT_NO_NODE)

static bool comes(parser *text, const char *token) {
  text->at += strspn(text->at, " \t\r\n");
  return strncmp(text->at, token, strlen(token)) == 0;
}

static bool take(parser *text, const char *token) {
  const bool found = comes(text, token);
  if (found) text->at += strlen(token);
  return found;
}

static word take_word(parser *text) {
  comes(text, "");
  const word found = {text->at, strspn(text->at, LETTERS) ? (int)strspn(text->at, LETTERS DIGITS) : 0};
  text->at += found.length;
  return found;
}

static bool same(word a, word b) { return a.length == b.length && memcmp(a.start, b.start, (size_t)a.length) == 0; }

static bool is(word name, const char *wanted) { return same(name, (word){wanted, (int)strlen(wanted)}); }

static int place_among(word name, const char *const *names, int count) {
  while (--count >= 0 && !is(name, names[count])) continue;
  return count;
}

// The 3 of t3, or -1.
static int number_after(char letter, word name, int count) {
  const bool fits = name.length >= 2 && name.length <= 3 && name.start[0] == letter &&
                    strspn(name.start + 1, DIGITS) == (size_t)name.length - 1;
  const long number = fits ? strtol(name.start + 1, NULL, 10) : -1;
  return number < count ? (int)number : -1;
}

static int expected(parser *text, const char *what) {
  if ((unsigned char)*text->at > '~') return REFUSE(text, "a character is not plain ASCII: type that part again");
  if (comes(text, "&") || comes(text, "|") || comes(text, "!") || comes(text, "?") || comes(text, "and ") ||
      comes(text, "or ") || comes(text, "if "))
    return REFUSE(text, "expected %s; for logic, use a single &, | or ~, and where(condition, a, b)", what);
  return REFUSE(text, "expected %s", what);
}

static int float_literal(parser *text, float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return ft_add_leaf(&text->graph, FT_LITERAL, FT_FLOAT, bits);
}

static int parse_number(parser *text) {
  const char *start = text->at, *after_digits = start + strspn(start, DIGITS);
  char *end = NULL;
  errno = 0;
  if (*after_digits == '.' || tolower((unsigned char)*after_digits) == 'e') {
    const float value = strtof(start, &end);
    text->at = end;
    return end == start ? expected(text, "a value") : float_literal(text, value);
  }
  const long long value = strtoll(start, &end, 10);
  if (errno) return REFUSE(text, "the integer does not fit 64 bits: write it as a float");
  text->at = end;
  return ft_add_leaf(&text->graph, FT_LITERAL, value > INT32_MAX ? FT_LONG : FT_INT, value);
}

static int parse_expression(parser *text, int level);

// Returns how many there are.
static int parse_list(parser *text, const char *closer, int items[FT_MOD_AXES]) {
  int count = 0;
  do {
    if (count == FT_MOD_AXES) return REFUSE(text, "there are over %d operands or indices", FT_MOD_AXES);
    if ((items[count++] = parse_expression(text, 0)) == FT_NO_NODE) return FT_NO_NODE;
  } while (take(text, ","));
  return take(text, closer) ? count : expected(text, *closer == ')' ? "')'" : "']'");
}

static int parse_call(parser *text, word name) {
  const int type = place_among(name, ft_type_names, FT_TYPE_COUNT);
  ft_operation operation = type >= 0 ? FT_CAST : FT_MINIMUM;
  while (type < 0 && operation < FT_OPERATION_COUNT && !is(name, ft_operations[operation].spelling)) operation++;
  if (operation == FT_OPERATION_COUNT)
    return REFUSE(text, "there is no function '%.*s': use those of docs/mods.md, or put its values into a table",
                  name.length, name.start);
  int operands[FT_MOD_AXES];
  const int count = parse_list(text, ")", operands), arity = ft_operations[operation].arity;
  if (count == FT_NO_NODE) return FT_NO_NODE;
  if (count != arity)
    return REFUSE(text, "%.*s takes %d operand%s", name.length, name.start, arity, arity > 1 ? "s" : "");
  return type >= 0 ? ft_add_cast(&text->graph, (ft_type)type, operands[0])
                   : ft_add_operation(&text->graph, operation, operands);
}

static int parse_read(parser *text, word name) {
  const int table = number_after('t', name, FT_MOD_TABLES);
  if (table < 0)
    return REFUSE(text, "'%.*s' is no table: they are t0 to t%d", name.length, name.start, FT_MOD_TABLES - 1);
  if (!text->declared[table]) return REFUSE(text, "t%d has no type: begin the text as in 'int32 t%d;'", table, table);
  int indices[FT_MOD_AXES];
  const int axes = parse_list(text, "]", indices);
  if (axes == FT_NO_NODE) return FT_NO_NODE;
  if (text->axes[table] && text->axes[table] != axes)
    return REFUSE(text, "t%d has %d indices here and %d before", table, axes, text->axes[table]);
  text->axes[table] = axes;
  return ft_add_read(&text->graph, table, text->mod->tables[table].element, indices, axes);
}

static int look_up(parser *text, word name) {
  for (int i = text->name_count - 1; i >= 0; i--)
    if (same(text->names[i].name, name)) return text->names[i].node;
  const int variable = place_among(name, ft_variable_names, FT_VARIABLE_COUNT);
  const int integer = number_after('i', name, FT_MOD_INTEGERS), real = number_after('f', name, FT_MOD_FLOATS);
  if (variable == FT_AT_SCORE && text->kind == FT_MASK_MOD)
    return REFUSE(text, "a mask cannot read the score: write a score_mod that gives -inf");
  if (variable >= 0)
    return ft_add_leaf(&text->graph, FT_VARIABLE, variable == FT_AT_SCORE ? FT_FLOAT : FT_INT, variable);
  if (integer >= 0) return ft_add_leaf(&text->graph, FT_SCALAR, FT_INT, integer);
  if (real >= 0) return ft_add_leaf(&text->graph, FT_SCALAR, FT_FLOAT, real);
  if (is(name, "true") || is(name, "false")) return ft_add_leaf(&text->graph, FT_LITERAL, FT_BOOL, is(name, "true"));
  if (is(name, "inf")) return float_literal(text, INFINITY);
  return REFUSE(text,
                "'%.*s' is not known: use score, b, h, q_idx, kv_idx, position, q_length, kv_length, i0 to i%d, or f0 "
                "to f%d",
                name.length, name.start, FT_MOD_INTEGERS - 1, FT_MOD_FLOATS - 1);
}

static int parse_value(parser *text) {
  if (take(text, "(")) {
    const int inner = parse_expression(text, 0);
    return inner == FT_NO_NODE || take(text, ")") ? inner : expected(text, "')'");
  }
  if (strspn(text->at, DIGITS ".")) return parse_number(text);
  const word name = take_word(text);
  if (!name.length) return expected(text, "a value");
  return take(text, "(") ? parse_call(text, name) : take(text, "[") ? parse_read(text, name) : look_up(text, name);
}

static int apply(parser *text, ft_operation operation, int first, int second) {
  return ft_add_operation(&text->graph, operation, (const int[FT_MOD_AXES]){first, second});
}

static int parse_factor(parser *text) {
  if (++text->depth > DEEPEST) return REFUSE(text, "it is nested too deeply");
  const bool negates = take(text, "-"), inverts = !negates && take(text, "~");
  int result = negates || inverts ? apply(text, negates ? FT_NEGATE : FT_INVERT, parse_factor(text), FT_NO_NODE)
                                  : parse_value(text);
  if (result != FT_NO_NODE && take(text, "**")) result = apply(text, FT_POWER, result, parse_factor(text));
  text->depth--;
  return result;
}

typedef struct {
  const char *token;  // each before those that begin it
  int level;
  ft_operation operation;
  bool swaps, inverts;
} binary_operator;

static const binary_operator *next_operator(parser *text) {
  static const binary_operator OPERATORS[] = {
      {"<<", 4, FT_SHIFT_LEFT, 0, 0}, {">>", 4, FT_SHIFT_RIGHT, 0, 0}, {"<=", 0, FT_AT_MOST, 0, 0},
      {">=", 0, FT_AT_MOST, 1, 0},    {"<", 0, FT_LESS, 0, 0},         {">", 0, FT_LESS, 1, 0},
      {"==", 0, FT_EQUAL, 0, 0},      {"!=", 0, FT_EQUAL, 0, 1},       {"|", 1, FT_OR, 0, 0},
      {"^", 2, FT_XOR, 0, 0},         {"&", 3, FT_AND, 0, 0},          {"+", 5, FT_ADD, 0, 0},
      {"-", 5, FT_SUBTRACT, 0, 0},    {"*", 6, FT_MULTIPLY, 0, 0},     {"//", 6, FT_QUOTIENT, 0, 0},
      {"/", 6, FT_DIVIDE, 0, 0},      {"%", 6, FT_REMAINDER, 0, 0}};
  for (size_t i = 0; i < FT_COUNT(OPERATORS); i++)
    if (comes(text, OPERATORS[i].token)) return &OPERATORS[i];
  return NULL;
}

// Takes the operators that bind at least as tightly as `level`.
static int parse_expression(parser *text, int level) {
  int left = parse_factor(text);
  bool has_compared = false;
  for (const binary_operator *next; left != FT_NO_NODE && (next = next_operator(text)) && next->level >= level;) {
    if (has_compared)
      return REFUSE(text, "comparisons follow each other: put each in brackets, as in (a < b) & (c < d)");
    has_compared = next->level == 0;
    take(text, next->token);
    const int right = parse_expression(text, next->level + 1);
    left = apply(text, next->operation, next->swaps ? right : left, next->swaps ? left : right);
    if (next->inverts) left = apply(text, FT_INVERT, left, FT_NO_NODE);
  }
  return left;
}

// Declarations and definitions, and then the result.
static int parse_statements(parser *text) {
  for (;;) {
    const char *start = text->at;
    const word name = take_word(text);
    const int element = place_among(name, ft_element_names, FT_ELEMENT_COUNT);
    if (element >= 0 && !comes(text, "(")) {
      const int table = number_after('t', take_word(text), FT_MOD_TABLES);
      if (table < 0 || text->declared[table]) return expected(text, "a new table, from t0 to t5");
      text->declared[table] = true, text->mod->tables[table].element = (ft_element)element;
    } else if (name.length && !comes(text, "==") && take(text, "=")) {
      const int node = parse_expression(text, 0);
      if (node == FT_NO_NODE) return FT_NO_NODE;
      if (text->name_count == MOST_NAMES) return REFUSE(text, "it has over %d operations", FT_MOD_NODES);
      text->names[text->name_count].name = name, text->names[text->name_count++].node = node;
    } else {
      text->at = start;
      return parse_expression(text, 0);
    }
    if (!take(text, ";")) return expected(text, "';'");
  }
}

static int parse_whole(parser *text) {
  const int result = parse_statements(text);
  if (result == FT_NO_NODE) return FT_NO_NODE;
  take(text, ";"), comes(text, "");
  if (*text->at) return expected(text, "an operator or the end");
  if (text->kind == FT_SCORE_MOD) return ft_add_cast(&text->graph, FT_FLOAT, result);
  const int type = text->graph.nodes[result].type;
  return type == FT_BOOL ? result : REFUSE(text, "its result is of type %s, not bool: compare it", ft_type_names[type]);
}

static bool parse(const char *source, parser *text, ft_error *error) {
  const int result = parse_whole(text);
  if (result == FT_NO_NODE)
    return FT_FAIL(error, error->kind, "%s, at character %td", error->message, text->at - source + 1);
  return ft_finish_mod(text->graph.nodes, result, text->mod, error);
}

bool ft_parse_mod(const char *source, ft_mod_kind kind, ft_mod *mod, ft_error *error) {
  *mod = (ft_mod){0};
  if (strlen(source) >= FT_MOD_TEXT_BYTES)
    return FT_FAIL(error, FT_UNSUPPORTED, "%s has over %d characters: move some of the work into a table",
                   ft_mod_names[kind], FT_MOD_TEXT_BYTES - 1);
  parser *text = calloc(1, sizeof *text);
  const locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);  // the application's may have a decimal comma
  bool ok = (text && plain) || FT_OUT_OF_MEMORY(error);
  if (ok) {
    text->at = source, text->kind = kind, text->mod = mod, text->graph.error = error;
    const locale_t own = uselocale(plain);
    ok = parse(source, text, error) || FT_FAIL(error, error->kind, "%s: %s", ft_mod_names[kind], error->message);
    uselocale(own);
  }
  if (plain) freelocale(plain);
  free(text);
  return ok;
}
