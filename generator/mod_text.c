// A mod's canonical order and text. Packs and kernel lists store its digest, so this form never changes.
#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "generator/hash.h"
#include "generator/mod.h"

typedef struct {
  const ft_node *nodes;
  ft_mod *mod;
  int sources[FT_MOD_NODES], uses[FT_MOD_NODES];
  FILE *text;
} finisher;

// Returns the node's place in the mod, or -1 if there is no room.
static int keep(finisher *work, int source) {
  ft_mod *mod = work->mod;
  for (int i = 0; i < mod->count; i++)
    if (work->sources[i] == source) return i;
  ft_node node = work->nodes[source];
  for (int i = 0; i < node.arity; i++) {
    if ((node.operands[i] = (int16_t)keep(work, node.operands[i])) < 0) return -1;
    work->uses[node.operands[i]]++;
  }
  if (mod->count == FT_MOD_NODES) return -1;
  if (node.operation == FT_VARIABLE) mod->reads[node.value] = true;
  if (node.operation == FT_READ) mod->tables[node.value].axes = node.arity;
  work->sources[mod->count] = source;
  mod->nodes[mod->count] = node;
  return mod->count++;
}

static void print_literal(const ft_node *node, FILE *text) {
  char digits[32];
  snprintf(digits, sizeof digits, "%.9g", ft_float_of(node));
  if (node->type == FT_BOOL) fputs(node->value ? "true" : "false", text);
  else if (node->type != FT_FLOAT) fprintf(text, "%" PRId64, node->value);
  else fprintf(text, "%s%s", digits, strpbrk(digits, ".ei") ? "" : ".0");
}

static bool has_name(const finisher *work, int index) {
  return work->uses[index] > 1 && work->mod->nodes[index].arity > 0;
}

static void print_node(const finisher *work, int index);

static void print_operands(const finisher *work, const ft_node *node, const char *between) {
  for (int i = 0; i < node->arity; i++) {
    fputs(i ? between : "", work->text);
    if (has_name(work, node->operands[i])) fprintf(work->text, "x%d", node->operands[i]);
    else print_node(work, node->operands[i]);
  }
}

static void print_node(const finisher *work, int index) {
  const ft_node *node = &work->mod->nodes[index];
  const char *spelling =
      node->operation == FT_CAST ? ft_type_names[node->type] : ft_operations[node->operation].spelling;
  char between[8] = ", ";
  switch (node->operation) {
    case FT_LITERAL: print_literal(node, work->text); return;
    case FT_VARIABLE: fputs(ft_variable_names[node->value], work->text); return;
    case FT_SCALAR: fprintf(work->text, "%c%d", node->type == FT_FLOAT ? 'f' : 'i', (int)node->value); return;
    case FT_READ: fprintf(work->text, "t%d[", (int)node->value); break;
    default:
      if (isalpha((unsigned char)*spelling)) fprintf(work->text, "%s(", spelling);
      else if (node->arity == 1) fprintf(work->text, "(%s", spelling);
      else fputc('(', work->text), snprintf(between, sizeof between, " %s ", spelling);
  }
  print_operands(work, node, between);
  fputc(node->operation == FT_READ ? ']' : ')', work->text);
}

bool ft_finish_mod(const ft_node *nodes, int result, ft_mod *mod, ft_error *error) {
  finisher work = {.nodes = nodes, .mod = mod};
  size_t size = 0;
  if (keep(&work, result) < 0)
    return FT_FAIL(error, FT_UNSUPPORTED, "it has over %d operations: move some of the work into a table",
                   FT_MOD_NODES);
  if (!(work.text = open_memstream(&mod->text, &size))) return FT_OUT_OF_MEMORY(error);
  for (int i = 0; i < FT_MOD_TABLES; i++)
    if (mod->tables[i].axes) fprintf(work.text, "%s t%d; ", ft_element_names[mod->tables[i].element], i);
  for (int i = 0; i < mod->count; i++)
    if (has_name(&work, i)) fprintf(work.text, "x%d = ", i), print_node(&work, i), fputs("; ", work.text);
  print_node(&work, mod->count - 1);
  if (fclose(work.text) != 0) return FT_OUT_OF_MEMORY(error);
  for (size_t half = 0; half < 2; half++) {
    const uint64_t hash = ft_hash_text(mod->text, half);
    mod->digest.words[2 * half] = (uint32_t)(hash >> 32), mod->digest.words[2 * half + 1] = (uint32_t)hash;
  }
  return true;
}
