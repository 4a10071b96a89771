// Global and shared memory, with every access checked.
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "tests/emulator/machine.h"

// The header lies between allocations, so that an overrun never lands in a neighbour.
typedef struct allocation {
  struct allocation *next;
  size_t bytes;
  int device;
  _Alignas(256) uint8_t data[];
} allocation;

static allocation *allocations;

void *allocate_global(size_t bytes, int device) {
  void *memory = NULL;
  if (bytes > (size_t)1 << 33 || posix_memalign(&memory, 256, sizeof(allocation) + bytes) != 0) return NULL;
  allocation *added = memory;
  *added = (allocation){allocations, bytes, device};
  allocations = added;
  return memset(added->data, POISON, bytes);
}

bool free_global(void *memory) {
  allocation **link = &allocations;
  while (*link && (*link)->data != memory) link = &(*link)->next;
  allocation *found = *link;
  if (!found) return false;
  *link = found->next;
  free(found);
  return true;
}

static struct {
  uint64_t address;
  size_t bytes;
} registered;

void register_host_memory(void *memory, size_t bytes) {
  registered.address = (uintptr_t)memory, registered.bytes = bytes;
}

bool is_registered(uint64_t address) { return address - registered.address < registered.bytes; }

int device_holding(uint64_t address, size_t bytes) {
  for (const allocation *at = allocations; at; at = at->next) {
    const uint64_t offset = address - (uintptr_t)at->data;
    if (offset < at->bytes && bytes <= at->bytes - offset) return at->device;
  }
  // PyTorch allocates the tensors that Python passes, so their bounds are unknown.
  const char *host_tensors = allocations ? NULL : getenv("FLASHT_HOST_TENSORS");
  return address && host_tensors && strcmp(host_tensors, "1") == 0 ? 0 : -1;
}

void *emu_global(uint64_t address, uint32_t bytes) {
  if (current && current_launch->overlaps && !current->awaited_previous_kernel)
    fault("it touches global memory while the previous kernel may still be running");
  if (address % (bytes < 16 ? bytes : 16) != 0)
    fault("misaligned global access of %u bytes at %#" PRIx64, bytes, address);
  if (!is_registered(address) && device_holding(address, bytes) != current_launch->device)
    fault("out-of-bounds global access of %u bytes at %#" PRIx64, bytes, address);
  return (void *)(uintptr_t)address;
}

uint8_t *checked_shared(cta *owner, uint32_t address, uint32_t bytes, uint32_t alignment) {
  const int64_t offset = (int64_t)address - EMU_SHARED_BASE;
  if (offset < 0 || offset + bytes > current_launch->shared_bytes)
    fault("out-of-bounds shared access of %u bytes at offset %" PRId64 " of %u", bytes, offset,
          current_launch->shared_bytes);
  if (address % alignment != 0) fault("misaligned shared access of %u bytes at offset %" PRId64, bytes, offset);
  return owner->shared + offset;
}

shared_line *line_at(cta *owner, uint32_t address) { return &owner->lines[(address - EMU_SHARED_BASE) / LINE_BYTES]; }

const uint8_t *read_asynchronously(const char *reader, uint32_t address, uint64_t issued_at) {
  const uint8_t *memory = checked_shared(current->cta, address, 16, 16);
  const shared_line *line = line_at(current->cta, address);
  if (line->being_copied || line->written_at > issued_at)
    fault("shared offset %u was being written while %s read it", address - EMU_SHARED_BASE, reader);
  if (line->writer && line->writer->proxy_fences == line->writer_fences)
    fault("%s reads shared offset %u, which thread %u wrote with no proxy fence", reader, address - EMU_SHARED_BASE,
          line->writer->index);
  if (line->is_unfenced && current->fenced_at < line->written_at)
    fault("%s reads shared offset %u, which cp.async wrote, with no proxy fence", reader, address - EMU_SHARED_BASE);
  return memory;
}

static uint8_t *settled_shared(uint32_t address, uint32_t bytes) {
  uint8_t *memory = checked_shared(current->cta, address, bytes, bytes);
  if (line_at(current->cta, address)->being_copied)
    fault("it touches shared offset %u while a copy into it is under way", address - EMU_SHARED_BASE);
  return memory;
}

void emu_shared_load(uint32_t address, void *to, uint32_t bytes) { memcpy(to, settled_shared(address, bytes), bytes); }

void note_shared_store(uint32_t address) {
  *line_at(current->cta, address) =
      (shared_line){.written_at = ++event_clock, .writer = current, .writer_fences = current->proxy_fences};
}

void emu_shared_store(uint32_t address, const void *from, uint32_t bytes) {
  memcpy(settled_shared(address, bytes), from, bytes);
  note_shared_store(address);
}

void emu_fence_async_proxy(void) { current->proxy_fences++, current->fenced_at = event_clock; }

// Lane i holds, of each 8 x 8 matrix, columns 2 (i % 4) and the next of row i / 4.
static uint32_t matrix_word(const uint32_t row_addresses[32], uint32_t matrix) {
  const uint32_t lane = current->index % 32, row = row_addresses[8 * matrix + lane / 4];
  checked_shared(current->cta, row, 16, 16);
  return row + lane % 4 * 4;
}

// Transposed, lane i holds rows 2 (i % 4) and the next of column i / 4.
static uint32_t transposed_word(const uint32_t row_addresses[32], uint32_t matrix) {
  const uint32_t lane = current->index % 32;
  uint16_t pair[2];
  for (uint32_t i = 0; i < 2; i++) {
    const uint32_t row = row_addresses[8 * matrix + lane % 4 * 2 + i];
    memcpy(&pair[i], settled_shared(row, 16) + lane / 4 * 2, sizeof pair[i]);
  }
  return pair[0] | (uint32_t)pair[1] << 16;
}

void emu_load_matrices(uint32_t address, bool transposed, uint32_t words[4]) {
  const uint32_t *rows = emu_exchange("ldmatrix", address);
  for (uint32_t i = 0; i < 4; i++) {
    if (transposed) words[i] = transposed_word(rows, i);
    else emu_shared_load(matrix_word(rows, i), &words[i], 4);
  }
  emu_exchange("ldmatrix", 0);
}

void emu_store_matrices(uint32_t address, const uint32_t words[4]) {
  const uint32_t *rows = emu_exchange("stmatrix", address);
  for (uint32_t i = 0; i < 4; i++) emu_shared_store(matrix_word(rows, i), &words[i], 4);
}
