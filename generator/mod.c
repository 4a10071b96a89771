#include "generator/mod.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "generator/hash.h"

#define FACTS(id, name, spelling, arity, least, most) {name, spelling, arity, least, most},
const ft_operation_facts ft_operations[] = {FT_OPERATIONS(FACTS)};

const char *const ft_mod_names[] = {"mask_mod", "score_mod"};
const char *const ft_type_names[] = {"bool", "int", "long", "float"};
const char *const ft_element_names[] = {"bool", "int32", "int64", "float16", "bfloat16", "float32"};
const char *const ft_variable_names[] = {"score", "b", "h", "q_idx", "kv_idx", "position", "q_length", "kv_length"};

typedef struct interned {
  struct interned *next;
  ft_mod_kind kind;
  ft_mod mod;
  char spelling[];
} interned;

// Entries are only ever added, so readers need no lock. Two threads may each add the same one.
static _Atomic(interned *) buckets[64];

const ft_mod *ft_intern_mod(const char *text, ft_mod_kind kind, ft_error *error) {
  _Atomic(interned *) *bucket = &buckets[ft_hash_text(text, 0) % FT_COUNT(buckets)];
  for (const interned *at = *bucket; at; at = at->next)
    if (at->kind == kind && strcmp(at->spelling, text) == 0) return &at->mod;
  const size_t bytes = strlen(text) + 1;
  interned *fresh = malloc(sizeof *fresh + bytes);
  if (!(fresh ? ft_parse_mod(text, kind, &fresh->mod, error) : FT_OUT_OF_MEMORY(error))) {
    free(fresh);
    return NULL;
  }
  memcpy(fresh->spelling, text, bytes);
  fresh->kind = kind;
  fresh->next = *bucket;
  while (!atomic_compare_exchange_weak(bucket, &fresh->next, fresh)) continue;
  return &fresh->mod;
}

const ft_mod *ft_find_mod(ft_digest digest, ft_mod_kind kind) {
  for (size_t i = 0; ft_is_set(digest) && i < FT_COUNT(buckets); i++)
    for (const interned *at = buckets[i]; at; at = at->next)
      if (at->kind == kind && memcmp(&at->mod.digest, &digest, sizeof digest) == 0) return &at->mod;
  return NULL;
}

bool ft_is_set(ft_digest digest) { return digest.words[0] | digest.words[1] | digest.words[2] | digest.words[3]; }

ft_digest_text ft_format_digest(ft_digest digest) {
  ft_digest_text result;
  for (size_t i = 0; i < FT_COUNT(digest.words); i++) snprintf(result.text + 8 * i, 9, "%08x", digest.words[i]);
  return result;
}

bool ft_parse_digest(const char *text, ft_digest *digest, ft_error *error) {
  if (strlen(text) != 32 || strspn(text, "0123456789abcdefABCDEF") != 32)
    return FT_FAIL(error, FT_INVALID, "'%s' is not a mod's digest, which has 32 hexadecimal digits", text);
  for (size_t i = 0; i < FT_COUNT(digest->words); i++) {
    char word[9] = "";
    digest->words[i] = (uint32_t)strtoul(memcpy(word, text + 8 * i, 8), NULL, 16);
  }
  return true;
}

ft_product ft_last_product(const ft_mod *mod) {
  const ft_node *result = &mod->nodes[mod->count - 1];
  for (int side = 0; result->operation == FT_MULTIPLY && side < 2; side++) {
    const ft_node *number = &mod->nodes[result->operands[side]];
    if (number->operation == FT_CAST) number = &mod->nodes[number->operands[0]];
    if (number->operation == FT_LITERAL || number->operation == FT_SCALAR)
      return (ft_product){&mod->nodes[result->operands[1 - side]], number};
  }
  return (ft_product){0};
}

float ft_float_of(const ft_node *literal) {
  const uint32_t bits = (uint32_t)literal->value;
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

int ft_bytes_of(ft_element element) {
  static const int BYTES[FT_ELEMENT_COUNT] = {1, 4, 8, 2, 2, 4};
  return BYTES[element];
}

bool ft_is_float_table(const ft_mod *mod, int table) {
  return mod->tables[table].axes > 0 && mod->tables[table].element >= FT_OF_FP16;
}
