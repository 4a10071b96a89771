// A mod is a user's mask or score modifier, as a graph of typed operations. docs/mods.md gives its text.
#ifndef FLASHT_MOD_H
#define FLASHT_MOD_H

#include <stdint.h>

#include "generator/error.h"

enum {
  FT_MOD_NODES = 256,
  FT_MOD_TEXT_BYTES = 16384,
  FT_MOD_TABLES = 6,
  FT_MOD_AXES = 4,
  FT_MOD_INTEGERS = 24,
  FT_MOD_FLOATS = 12,
};

typedef enum { FT_MASK_MOD, FT_SCORE_MOD, FT_MOD_KINDS } ft_mod_kind;

// Mixed operands take the later type.
typedef enum { FT_BOOL, FT_INT, FT_LONG, FT_FLOAT, FT_TYPE_COUNT } ft_type;

typedef enum { FT_OF_BOOL, FT_OF_INT32, FT_OF_INT64, FT_OF_FP16, FT_OF_BF16, FT_OF_FP32, FT_ELEMENT_COUNT } ft_element;

typedef enum {
  FT_AT_SCORE,
  FT_AT_BATCH,
  FT_AT_HEAD,
  FT_AT_ROW,
  FT_AT_KEY,
  FT_AT_POSITION,
  FT_AT_Q_LENGTH,
  FT_AT_KV_LENGTH,
  FT_VARIABLE_COUNT,
} ft_variable;

// Each operation's name for the templates, its spelling in text, its operands, and the least and greatest type that
// they may have. Stored digests are of these spellings, so they never change.
#define FT_OPERATIONS(X)                                     \
  X(FT_LITERAL, "literal", "", 0, FT_BOOL, FT_FLOAT)         \
  X(FT_VARIABLE, "variable", "", 0, FT_BOOL, FT_FLOAT)       \
  X(FT_SCALAR, "scalar", "", 0, FT_BOOL, FT_FLOAT)           \
  X(FT_READ, "read", "", 0, FT_INT, FT_LONG)                 \
  X(FT_CAST, "cast", "", 1, FT_BOOL, FT_FLOAT)               \
  X(FT_ADD, "add", "+", 2, FT_INT, FT_FLOAT)                 \
  X(FT_SUBTRACT, "subtract", "-", 2, FT_INT, FT_FLOAT)       \
  X(FT_MULTIPLY, "multiply", "*", 2, FT_INT, FT_FLOAT)       \
  X(FT_DIVIDE, "divide", "/", 2, FT_FLOAT, FT_FLOAT)         \
  X(FT_QUOTIENT, "quotient", "//", 2, FT_INT, FT_LONG)       \
  X(FT_REMAINDER, "remainder", "%", 2, FT_INT, FT_LONG)      \
  X(FT_AND, "bit_and", "&", 2, FT_BOOL, FT_LONG)             \
  X(FT_OR, "bit_or", "|", 2, FT_BOOL, FT_LONG)               \
  X(FT_XOR, "bit_xor", "^", 2, FT_BOOL, FT_LONG)             \
  X(FT_SHIFT_LEFT, "shift_left", "<<", 2, FT_INT, FT_LONG)   \
  X(FT_SHIFT_RIGHT, "shift_right", ">>", 2, FT_INT, FT_LONG) \
  X(FT_LESS, "less", "<", 2, FT_INT, FT_FLOAT)               \
  X(FT_AT_MOST, "at_most", "<=", 2, FT_INT, FT_FLOAT)        \
  X(FT_EQUAL, "equal", "==", 2, FT_INT, FT_FLOAT)            \
  X(FT_NEGATE, "negate", "-", 1, FT_INT, FT_FLOAT)           \
  X(FT_INVERT, "invert", "~", 1, FT_BOOL, FT_LONG)           \
  X(FT_MINIMUM, "minimum", "min", 2, FT_INT, FT_FLOAT)       \
  X(FT_MAXIMUM, "maximum", "max", 2, FT_INT, FT_FLOAT)       \
  X(FT_POWER, "power", "pow", 2, FT_FLOAT, FT_FLOAT)         \
  X(FT_WHERE, "where", "where", 3, FT_BOOL, FT_FLOAT)        \
  X(FT_ABSOLUTE, "absolute", "abs", 1, FT_INT, FT_FLOAT)     \
  X(FT_FLOOR, "floor", "floor", 1, FT_FLOAT, FT_FLOAT)       \
  X(FT_CEIL, "ceil", "ceil", 1, FT_FLOAT, FT_FLOAT)          \
  X(FT_ROUND, "round", "round", 1, FT_FLOAT, FT_FLOAT)       \
  X(FT_EXP, "exp", "exp", 1, FT_FLOAT, FT_FLOAT)             \
  X(FT_EXP2, "exp2", "exp2", 1, FT_FLOAT, FT_FLOAT)          \
  X(FT_LOG, "log", "log", 1, FT_FLOAT, FT_FLOAT)             \
  X(FT_LOG2, "log2", "log2", 1, FT_FLOAT, FT_FLOAT)          \
  X(FT_LOG1P, "log1p", "log1p", 1, FT_FLOAT, FT_FLOAT)       \
  X(FT_SQRT, "sqrt", "sqrt", 1, FT_FLOAT, FT_FLOAT)          \
  X(FT_TANH, "tanh", "tanh", 1, FT_FLOAT, FT_FLOAT)          \
  X(FT_SIGMOID, "sigmoid", "sigmoid", 1, FT_FLOAT, FT_FLOAT) \
  X(FT_SIN, "sin", "sin", 1, FT_FLOAT, FT_FLOAT)             \
  X(FT_COS, "cos", "cos", 1, FT_FLOAT, FT_FLOAT)

#define FT_OPERATION_ID(id, name, spelling, arity, least, most) id,
typedef enum { FT_OPERATIONS(FT_OPERATION_ID) FT_OPERATION_COUNT } ft_operation;

typedef struct {
  const char *name, *spelling;
  int arity;
  ft_type least, most;
} ft_operation_facts;

extern const ft_operation_facts ft_operations[FT_OPERATION_COUNT];
extern const char *const ft_mod_names[FT_MOD_KINDS], *const ft_type_names[FT_TYPE_COUNT];
extern const char *const ft_element_names[FT_ELEMENT_COUNT], *const ft_variable_names[FT_VARIABLE_COUNT];

// It has no padding, so that nodes can be compared as bytes.
typedef struct {
  int64_t value;  // a literal (a float's bits), or the number of a variable, a scalar or a table
  int16_t operation, type, operands[FT_MOD_AXES];
  int32_t arity;
} ft_node;

// All 0 stands for no mod.
typedef struct {
  uint32_t words[4];
} ft_digest;

typedef struct {
  ft_digest digest;  // of the text
  char *text;        // canonical: the same for every spelling of one graph
  struct {
    ft_element element;
    int axes;  // 0 if the mod does not read this table
  } tables[FT_MOD_TABLES];
  bool reads[FT_VARIABLE_COUNT];
  int count;
  ft_node nodes[FT_MOD_NODES];  // each after its operands, and the result last
} ft_mod;

// The caller frees `mod->text`.
bool ft_parse_mod(const char *text, ft_mod_kind kind, ft_mod *mod, ft_error *error);

// Keeps what `result` needs of `nodes`, in canonical order, and gives the mod its text. Its elements must be set.
bool ft_finish_mod(const ft_node *nodes, int result, ft_mod *mod, ft_error *error);

// Parses each text once. The mod lasts as long as the process, and can then be found by its digest.
const ft_mod *ft_intern_mod(const char *text, ft_mod_kind kind, ft_error *error);
const ft_mod *ft_find_mod(ft_digest digest, ft_mod_kind kind);

typedef struct {
  char text[33];
} ft_digest_text;

bool ft_is_set(ft_digest digest);
ft_digest_text ft_format_digest(ft_digest digest);
bool ft_parse_digest(const char *text, ft_digest *digest, ft_error *error);

// A result of the form x * number. The number is a literal or a scalar, before any conversion, or NULL for other forms.
typedef struct {
  const ft_node *x, *number;
} ft_product;
ft_product ft_last_product(const ft_mod *mod);

float ft_float_of(const ft_node *literal);
int ft_bytes_of(ft_element element);
bool ft_is_float_table(const ft_mod *mod, int table);

#endif
