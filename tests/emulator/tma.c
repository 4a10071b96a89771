// Tensor copies: boxes of 128-byte rows, swizzled, and clipped to the tensor.
// A load lands some time after its issue. A store does each thing only when a wait forces it to.
#include <stdlib.h>
#include <string.h>

#include "tests/emulator/machine.h"

enum { ELEMENT_BYTES = 2, PIECE_BYTES = 16 };

static uint32_t box_bytes(const pending_copy *copy) {
  return copy->map.box[1] * copy->map.box[2] * copy->map.box[3] * LINE_BYTES;
}

static bool within(int64_t coordinate, uint64_t size) { return coordinate >= 0 && (uint64_t)coordinate < size; }

// The 16 bytes at this offset in the box, or NULL outside the tensor.
static void *global_piece(const pending_copy *copy, uint32_t offset) {
  const tensor_map *map = &copy->map;
  const int64_t column = copy->coordinates[0] + (int64_t)(offset % LINE_BYTES / ELEMENT_BYTES);
  if (!within(column, map->sizes[0])) return NULL;
  uint64_t address = map->address + (uint64_t)column * ELEMENT_BYTES;
  uint32_t row = offset / LINE_BYTES;
  for (int axis = 1; axis < 4; axis++) {
    const int64_t coordinate = copy->coordinates[axis] + (int64_t)(row % map->box[axis]);
    if (!within(coordinate, map->sizes[axis])) return NULL;
    address += (uint64_t)coordinate * map->strides[axis - 1];
    row /= map->box[axis];
  }
  return emu_global(address, PIECE_BYTES);
}

static pending_copy describe_copy(uint32_t shared, const void *map, const int coordinates[4]) {
  pending_copy copy = {.shared = shared, .lazy = random_below(2), .issued_at = event_clock};
  memcpy(&copy.map, map, sizeof copy.map);
  memcpy(copy.coordinates, coordinates, sizeof copy.coordinates);
  if (copy.map.magic != TENSOR_MAP_MAGIC) fault("it copies through a tensor map that was never encoded");
  checked_shared(current->cta, shared, box_bytes(&copy), LINE_BYTES);
  // Now, so that a bad address is blamed on this thread.
  for (uint32_t offset = 0; offset < box_bytes(&copy); offset += LINE_BYTES) global_piece(&copy, offset);
  return copy;
}

static pending_copy describe_bulk_copy(uint32_t shared, uint64_t global, uint32_t bytes) {
  if (bytes % LINE_BYTES != 0) fault("the emulator copies only whole lines, and not %u bytes", bytes);
  const uint32_t columns = LINE_BYTES / ELEMENT_BYTES, lines = bytes / LINE_BYTES;
  const tensor_map map = {global, {LINE_BYTES}, {columns, lines, 1, 1}, {columns, lines, 1, 1}, TENSOR_MAP_MAGIC};
  pending_copy copy = describe_copy(shared, &map, (const int[4]){0});
  copy.unswizzled = true;
  return copy;
}

static uint32_t shared_piece(const pending_copy *copy, uint32_t offset) {
  return copy->unswizzled ? copy->shared + offset : swizzle_128(copy->shared + offset);
}

pending_copy *new_copy(void) {
  if (current->cta->copy_count == MAX_COPIES) fault("the emulator holds only %d copies under way", MAX_COPIES);
  return &current->cta->copies[current->cta->copy_count++];
}

static void start_load(pending_copy described, uint32_t barrier) {
  cta *owner = current->cta;
  pending_copy *copy = new_copy();
  *copy = described;
  copy->barrier = barrier;
  const uint32_t to = copy->shared;
  for (uint32_t offset = 0; offset < box_bytes(copy); offset += LINE_BYTES) {
    shared_line *line = line_at(owner, to + offset);
    if (line->being_copied) fault("two copies into shared offset %u are under way", to - EMU_SHARED_BASE);
    *line = (shared_line){.written_at = ++event_clock, .being_copied = true};
  }
  maybe_yield();
}

void emu_tma_load(uint32_t to, uint32_t barrier, const void *map, const int coordinates[4]) {
  start_load(describe_copy(to, map, coordinates), barrier);
}

void emu_bulk_load(uint32_t to, uint32_t barrier, uint64_t from, uint32_t bytes) {
  start_load(describe_bulk_copy(to, from, bytes), barrier);
}

void land_copy(cta *owner, uint32_t which) {
  const pending_copy copy = owner->copies[which];
  owner->copies[which] = owner->copies[--owner->copy_count];
  for (uint32_t offset = 0; offset < box_bytes(&copy); offset += PIECE_BYTES) {
    uint8_t *to = owner->shared + shared_piece(&copy, offset) - EMU_SHARED_BASE;
    const void *from = global_piece(&copy, offset);
    if (from) memcpy(to, from, PIECE_BYTES);
    else memset(to, 0, PIECE_BYTES);
    *line_at(owner, copy.shared + offset) = (shared_line){.written_at = ++event_clock, .barrier = copy.barrier};
  }
  land_pieces(owner, copy.pieces);
  complete_bytes(owner, copy.barrier, copy.pieces ? 1 : box_bytes(&copy));
}

static void start_store(pending_copy copy) {
  pending_store *store = malloc(sizeof *store + box_bytes(&copy));
  if (!store) fault("the host is out of memory");
  *store = (pending_store){current->cta->stores, current, copy, false};
  current->cta->stores = store;
  current->has_stored = true;
}

void emu_tma_store(uint32_t from, const void *map, const int coordinates[4]) {
  for (int axis = 0; axis < 4; axis++)
    if (coordinates[axis] < 0) fault("a TMA store begins at %d on axis %d of its map", coordinates[axis], axis);
  start_store(describe_copy(from, map, coordinates));
}

void emu_bulk_store(uint64_t to, uint32_t from, uint32_t bytes, bool adds) {
  pending_copy copy = describe_bulk_copy(from, to, bytes);
  copy.adds = adds;
  start_store(copy);
}

static void add_floats(float *sums, const void *piece) {
  float amounts[PIECE_BYTES / sizeof(float)];
  memcpy(amounts, piece, sizeof amounts);
  for (size_t i = 0; i < sizeof amounts / sizeof *amounts; i++) sums[i] += amounts[i];
}

static void read_buffer(pending_store *store) {
  const pending_copy *copy = &store->copy;
  for (uint32_t offset = 0; offset < box_bytes(copy); offset += PIECE_BYTES)
    memcpy(store->data + offset, read_asynchronously("a TMA store", shared_piece(copy, offset), copy->issued_at),
           PIECE_BYTES);
  store->has_read = true;
}

// Callers go from the latest store to the earliest, so two to one place with no wait between land in the wrong order.
static void land_store(pending_store **link) {
  pending_store *store = *link;
  for (uint32_t offset = 0; offset < box_bytes(&store->copy); offset += PIECE_BYTES) {
    void *to = global_piece(&store->copy, offset);
    if (store->copy.adds) add_floats(to, store->data + offset);
    else if (to) memcpy(to, store->data + offset, PIECE_BYTES);
  }
  *link = store->next;
  free(store);
}

void emu_tma_await_stores(bool until_written) {
  if (!current->has_stored) return;
  for (pending_store **link = &current->cta->stores; *link;) {
    const bool mine = (*link)->issuer == current;
    if (mine && !(*link)->has_read) read_buffer(*link);
    if (mine && until_written) land_store(link);
    else link = &(*link)->next;
  }
}

void land_remaining_stores(cta *owner) {
  while (owner->stores) {
    if (!owner->stores->has_read)
      fault("the CTA ended while thread %u's TMA store may still read shared memory", owner->stores->issuer->index);
    land_store(&owner->stores);
  }
}

void drop_stores(cta *owner) {
  while (owner->stores) {
    pending_store *store = owner->stores;
    owner->stores = store->next;
    free(store);
  }
}
