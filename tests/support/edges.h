// Makes a GPU fault on any access just outside a buffer, as the emulator does anyway.
#ifndef TESTS_EDGES_H
#define TESTS_EDGES_H

#include "generator/error.h"

// With FLASHT_TEST_EDGE=start or end, each later gpu.cuMemAlloc lies between unmapped addresses, against that edge.
bool place_buffers_at_edges(ft_error *error);

#endif
