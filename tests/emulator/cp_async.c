// cp.async. Its destination turns to poison at once, and gets the data only when its own thread waits.
#include <string.h>

#include "tests/emulator/machine.h"

enum { PIECE_BYTES = 16 };

void emu_copy_async(uint32_t to, uint64_t from, bool exists) {
  const size_t piece =
      (size_t)(checked_shared(current->cta, to, PIECE_BYTES, PIECE_BYTES) - current->cta->shared) / PIECE_BYTES;
  pending_piece *copy = &current->cta->pieces[piece];
  if (copy->under_way) fault("two copies into shared offset %u are under way", to - EMU_SHARED_BASE);
  *copy = (pending_piece){current->pieces, exists ? emu_global(from, PIECE_BYTES) : NULL, true, false};
  current->pieces = copy;
  memset(current->cta->shared + piece * PIECE_BYTES, POISON, PIECE_BYTES);
}

void emu_await_copies(bool latest_too) {
  pending_piece **earlier = &current->pieces;
  for (; !latest_too && *earlier && !(*earlier)->is_committed; earlier = &(*earlier)->next)
    (*earlier)->is_committed = true;
  for (pending_piece *copy = *earlier; copy; copy = copy->next) {
    uint8_t *to = current->cta->shared + (copy - current->cta->pieces) * PIECE_BYTES;
    if (copy->from) memcpy(to, copy->from, PIECE_BYTES);
    else memset(to, 0, PIECE_BYTES);
    copy->under_way = false;
  }
  *earlier = NULL;
}
