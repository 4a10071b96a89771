// A key says what a kernel computes. Lengths, batch size and head counts are never in it.
#ifndef FLASHT_KEY_H
#define FLASHT_KEY_H

#include "generator/mod.h"

// In a key, e4m3 is short for bf16 and FT_ALL_E4M3.
typedef enum { FT_FP16, FT_BF16, FT_E4M3, FT_DTYPE_COUNT } ft_dtype;

// Only a preference: every kernel is right at every length. Only a cache has mixed batches.
typedef enum { FT_SHAPE_LONG, FT_SHAPE_SHORT, FT_SHAPE_DECODE, FT_SHAPE_MIXED, FT_SHAPE_COUNT } ft_shape;

// Variants that count their own cycles, for `flasht profile`. A bare one has no softmax in its steady loop.
typedef enum { FT_UNTIMED, FT_TIMED, FT_TIMED_BARE } ft_instrument;

typedef enum { FT_FORWARD, FT_BACKWARD, FT_MERGE, FT_PASS_COUNT } ft_pass;

// Each feature and its word, in the order of a key's text. A new one goes last.
#define FT_FEATURES(X)                     \
  X(FT_WINDOW, "window")                   \
  X(FT_CHUNK, "chunk")                     \
  X(FT_SOFTCAP, "softcap")                 \
  X(FT_ALIBI, "alibi")                     \
  X(FT_SINKS, "sinks")                     \
  X(FT_RAGGED, "ragged")                   \
  X(FT_CACHE, "cache")                     \
  X(FT_PAGED, "paged")                     \
  X(FT_DROPOUT, "dropout")                 \
  X(FT_MASKED, "mask")                     \
  X(FT_BLOCK_MASKED, "block_mask")         \
  X(FT_BIASED, "bias")                     \
  X(FT_FLOAT_BIAS, "float_bias")           \
  X(FT_BIAS_GRADIENT, "bias_gradient")     \
  X(FT_DETERMINISTIC, "deterministic")     \
  X(FT_ALL_E4M3, "e4m3")                   \
  X(FT_KV_E4M3, "e4m3_kv")                 \
  X(FT_BLOCK_DESCALES, "block_descales")   \
  X(FT_QUANTIZE, "quantize")               \
  X(FT_INVARIANT, "invariant")             \
  X(FT_DRAFT_MASK, "draft_mask")           \
  X(FT_LATENT, "latent")                   \
  X(FT_TWO_PART_Q, "qv")                   \
  X(FT_TABLE_GRADIENTS, "table_gradients") \
  X(FT_SHARE, "share")                     \
  X(FT_RUNNING, "running")

#define FT_FEATURE_ID(id, word) id,
typedef enum { FT_FEATURES(FT_FEATURE_ID) FT_FEATURE_COUNT } ft_feature;

// All ints, so that keys can be hashed and compared as bytes.
typedef struct {
  int arch;  // 90 for sm_90
  int pass;
  int dtype;
  int head_dim, value_dim;
  int causal;
  int shape;
  int instrument;
  int features[FT_FEATURE_COUNT];
  ft_digest mods[FT_MOD_KINDS];
} ft_key;

typedef struct {
  char text[512];
} ft_key_text;

// name=value pairs, with defaults left out. Packs store this text, so its form never changes.
ft_key_text ft_format_key(const ft_key *key);

// Spells out what a feature implies, and leaves out what does not matter to the key's pass.
ft_key ft_essential_key(ft_key key);

// Refuses an essential key that no architecture has a kernel for.
bool ft_check_key(const ft_key *key, ft_error *error);

const char *ft_dtype_name(int dtype);

// These take the spellings that people type, in either case.
bool ft_parse_arch(const char *text, int *arch, ft_error *error);
bool ft_parse_dtype(const char *text, int *dtype, ft_error *error);
bool ft_parse_key(const char *text, ft_key *key, ft_error *error);
bool ft_parse_pass(const char *text, int *pass, ft_error *error);
bool ft_parse_shape(const char *text, int *shape, ft_error *error);

#endif
