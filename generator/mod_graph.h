// Builds a mod's graph, with its operands' types made to agree. Equal nodes are kept once.
#ifndef FLASHT_MOD_GRAPH_H
#define FLASHT_MOD_GRAPH_H

#include "generator/mod.h"

// A function that gives a node gives this if it fails, or if an operand is this.
enum { FT_NO_NODE = -1 };

typedef struct {
  ft_node nodes[4 * FT_MOD_NODES];  // some may turn out to be unused
  int count;
  ft_error *error;
} ft_graph;

int ft_add_leaf(ft_graph *graph, ft_operation operation, ft_type type, int64_t value);
int ft_add_read(ft_graph *graph, int table, ft_element element, const int *indices, int axes);
int ft_add_cast(ft_graph *graph, ft_type type, int operand);

// Takes as many operands as the operation has.
int ft_add_operation(ft_graph *graph, ft_operation operation, const int *operands);

#endif
