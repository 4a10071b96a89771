#include "generator/mod_graph.h"

#include <string.h>

enum { HIGHEST_PRODUCT_POWER = 8 };

static int add(ft_graph *graph, ft_operation operation, ft_type type, int64_t value, const int *operands, int arity) {
  ft_node node = {.value = value, .operation = (int16_t)operation, .type = (int16_t)type, .arity = arity};
  for (int i = 0; i < arity; i++)
    if ((node.operands[i] = (int16_t)operands[i]) == FT_NO_NODE) return FT_NO_NODE;
  for (int i = 0; i < graph->count; i++)
    if (memcmp(&graph->nodes[i], &node, sizeof node) == 0) return i;
  if (graph->count == (int)FT_COUNT(graph->nodes)) {
    ft_set_error(graph->error, FT_UNSUPPORTED, "it has over %d operations", FT_MOD_NODES);
    return FT_NO_NODE;
  }
  graph->nodes[graph->count] = node;
  return graph->count++;
}

int ft_add_leaf(ft_graph *graph, ft_operation operation, ft_type type, int64_t value) {
  return add(graph, operation, type, value, NULL, 0);
}

int ft_add_cast(ft_graph *graph, ft_type type, int operand) {
  if (operand == FT_NO_NODE || graph->nodes[operand].type == (int)type) return operand;
  return add(graph, FT_CAST, type, 0, &operand, 1);
}

int ft_add_read(ft_graph *graph, int table, ft_element element, const int *indices, int axes) {
  for (int i = 0; i < axes; i++) {
    const int type = indices[i] == FT_NO_NODE ? FT_INT : graph->nodes[indices[i]].type;
    if (type == FT_INT || type == FT_LONG) continue;
    ft_set_error(graph->error, FT_INVALID, "an index is a %s: convert it to an integer", ft_type_names[type]);
    return FT_NO_NODE;
  }
  static const ft_type TYPES[FT_ELEMENT_COUNT] = {FT_BOOL, FT_INT, FT_LONG, FT_FLOAT, FT_FLOAT, FT_FLOAT};
  return add(graph, FT_READ, TYPES[element], table, indices, axes);
}

static int apply(ft_graph *graph, ft_operation operation, int first, int second) {
  return ft_add_operation(graph, operation, (const int[FT_MOD_AXES]){first, second});
}

static bool is_small_power(const ft_node *exponent) {
  return exponent->operation == FT_LITERAL && exponent->type == FT_INT && exponent->value >= 1 &&
         exponent->value <= HIGHEST_PRODUCT_POWER;
}

// Operations that stand for others on some types, as in PyTorch. Returns false if this is none of them.
static bool rewrite(ft_graph *graph, ft_operation operation, ft_type type, const int *operands, int *result) {
  const int a = operands[0], b = ft_operations[operation].arity > 1 ? operands[1] : FT_NO_NODE;
  if (type == FT_BOOL && (operation == FT_ADD || operation == FT_MAXIMUM)) {
    *result = apply(graph, FT_OR, a, b);
  } else if (type == FT_BOOL && (operation == FT_MULTIPLY || operation == FT_MINIMUM)) {
    *result = apply(graph, FT_AND, a, b);
  } else if (type == FT_FLOAT && operation == FT_QUOTIENT) {
    *result = apply(graph, FT_FLOOR, apply(graph, FT_DIVIDE, a, b), FT_NO_NODE);
  } else if (type == FT_FLOAT && operation == FT_REMAINDER) {
    *result = apply(graph, FT_SUBTRACT, a, apply(graph, FT_MULTIPLY, b, apply(graph, FT_QUOTIENT, a, b)));
  } else if (type != FT_FLOAT && (operation == FT_FLOOR || operation == FT_CEIL || operation == FT_ROUND)) {
    *result = a;
  } else if (operation == FT_POWER && is_small_power(&graph->nodes[b])) {
    *result = a;
    for (int64_t i = 1; i < graph->nodes[b].value; i++) *result = apply(graph, FT_MULTIPLY, *result, a);
  } else {
    return false;
  }
  return true;
}

int ft_add_operation(ft_graph *graph, ft_operation operation, const int *operands) {
  const ft_operation_facts *facts = &ft_operations[operation];
  const int first_value = operation == FT_WHERE;
  ft_type type = FT_BOOL;
  for (int i = 0; i < facts->arity; i++) {
    if (operands[i] == FT_NO_NODE) return FT_NO_NODE;
    if (i >= first_value && graph->nodes[operands[i]].type > (int)type) type = (ft_type)graph->nodes[operands[i]].type;
  }
  int result = FT_NO_NODE, converted[FT_MOD_AXES] = {0};
  if (rewrite(graph, operation, type, operands, &result)) return result;
  if (type > facts->most) {
    ft_set_error(graph->error, FT_INVALID, "'%s' takes no float: put each comparison in brackets, or convert the float",
                 facts->spelling);
    return FT_NO_NODE;
  }
  if (type < facts->least) type = facts->least;
  for (int i = 0; i < facts->arity; i++)
    converted[i] = ft_add_cast(graph, i < first_value ? FT_BOOL : type, operands[i]);
  const bool compares = operation == FT_LESS || operation == FT_AT_MOST || operation == FT_EQUAL;
  return add(graph, operation, compares ? FT_BOOL : type, 0, converted, facts->arity);
}
