#include "tests/support/edges.h"

#include <string.h>

#include "check/gpu.h"
#include "generator/files.h"

enum { MAX_BUFFERS = 1024, ALIGNMENT = 16, PINNED = 1, ON_A_DEVICE = 1, READ_AND_WRITE = 3, OUT_OF_MEMORY = 2 };

// CUmemLocation, CUmemAllocationProp and CUmemAccessDesc.
typedef struct {
  int type, device;
} location;
typedef struct {
  int type, handle_types;
  location where;
  uint64_t unused[2];
} properties;
typedef struct {
  location where;
  int flags;
} access_rights;

#define MAPPING_FUNCTIONS(X)                                                                              \
  X(cuMemGetAllocationGranularity, size_t *granule, const properties *of, int option)                     \
  X(cuMemAddressReserve, uint64_t *address, size_t size, size_t alignment, uint64_t hint, uint64_t flags) \
  X(cuMemAddressFree, uint64_t address, size_t size)                                                      \
  X(cuMemCreate, uint64_t *handle, size_t size, const properties *with, uint64_t flags)                   \
  X(cuMemRelease, uint64_t handle)                                                                        \
  X(cuMemMap, uint64_t address, size_t size, size_t offset, uint64_t handle, uint64_t flags)              \
  X(cuMemUnmap, uint64_t address, size_t size)                                                            \
  X(cuMemSetAccess, uint64_t address, size_t size, const access_rights *rights, size_t count)

static struct {
  MAPPING_FUNCTIONS(FT_DECLARE_DRIVER_FUNCTION)
} mapping;

// As much is left unmapped on each side as is mapped.
static struct buffer {
  void *memory;
  uint64_t reserved;
  size_t mapped;
} buffers[MAX_BUFFERS];
static bool at_the_end;

static struct buffer *find_buffer(const void *memory) {
  for (struct buffer *at = buffers; at < buffers + MAX_BUFFERS; at++)
    if (at->memory == memory) return at;
  return NULL;
}

static int allocate(void **memory, size_t size) {
  struct buffer *added = find_buffer(NULL);
  properties kind = {.type = PINNED, .where = {ON_A_DEVICE}};
  size_t granule = 0;
  uint64_t handle = 0;
  if (!added || ft_cuda.cuCtxGetDevice(&kind.where.device) || mapping.cuMemGetAllocationGranularity(&granule, &kind, 0))
    return OUT_OF_MEMORY;
  const size_t mapped = added->mapped = (size + granule - 1) / granule * granule;
  if (mapping.cuMemAddressReserve(&added->reserved, 3 * mapped, 0, 0, 0) ||
      mapping.cuMemCreate(&handle, mapped, &kind, 0) ||
      mapping.cuMemMap(added->reserved + mapped, mapped, 0, handle, 0) || mapping.cuMemRelease(handle) ||
      mapping.cuMemSetAccess(added->reserved + mapped, mapped, &(access_rights){kind.where, READ_AND_WRITE}, 1))
    return OUT_OF_MEMORY;
  const size_t offset = at_the_end ? (mapped - size) / ALIGNMENT * ALIGNMENT : 0;
  *memory = added->memory =
      (void *)(uintptr_t)(added->reserved + mapped + offset);  // NOLINT(performance-no-int-to-ptr)
  return 0;
}

static int release(void *memory) {
  struct buffer *found = find_buffer(memory);
  found->memory = NULL;
  return gpu.cuCtxSynchronize() || mapping.cuMemUnmap(found->reserved + found->mapped, found->mapped) ||
         mapping.cuMemAddressFree(found->reserved, 3 * found->mapped);
}

bool place_buffers_at_edges(ft_error *error) {
  const char *edge = ft_environment("FLASHT_TEST_EDGE");
  if (!edge) return true;
#define BIND(name, ...) \
  if (!ft_bind_driver_function(#name, &mapping.name, error)) return false;
  MAPPING_FUNCTIONS(BIND)
  at_the_end = strcmp(edge, "end") == 0;
  gpu.cuMemAlloc = allocate;
  gpu.cuMemFree = release;
  return true;
}
