// cp.async. Its destination turns to poison at once, and gets the data only when its own thread waits, or
// some time after it was handed to an mbarrier.
#include <string.h>

#include "tests/emulator/machine.h"

enum { PIECE_BYTES = 16 };

void emu_copy_async(uint32_t to, uint64_t from, bool exists) {
  const size_t piece =
      (size_t)(checked_shared(current->cta, to, PIECE_BYTES, PIECE_BYTES) - current->cta->shared) / PIECE_BYTES;
  pending_piece *copy = &current->cta->pieces[piece];
  if (copy->under_way) fault("two copies into shared offset %u are under way", to - EMU_SHARED_BASE);
  *copy = (pending_piece){current->pieces, exists ? emu_global(from, PIECE_BYTES) : NULL, true};
  current->pieces = copy;
  memset(current->cta->shared + piece * PIECE_BYTES, POISON, PIECE_BYTES);
}

void land_pieces(cta *owner, pending_piece *first) {
  for (pending_piece *copy = first; copy; copy = copy->next) {
    const uint32_t offset = (uint32_t)(copy - owner->pieces) * PIECE_BYTES;
    if (copy->from) memcpy(owner->shared + offset, copy->from, PIECE_BYTES);
    else memset(owner->shared + offset, 0, PIECE_BYTES);
    copy->under_way = false;
    *line_at(owner, EMU_SHARED_BASE + offset) = (shared_line){.written_at = ++event_clock, .is_unfenced = true};
  }
}

void emu_await_copies(void) {
  land_pieces(current->cta, current->pieces);
  for (const pending_piece *copy = current->pieces; copy; copy = copy->next)
    note_shared_store(EMU_SHARED_BASE + (uint32_t)(copy - current->cta->pieces) * PIECE_BYTES);
  current->pieces = NULL;
}

void emu_mbarrier_await_copies(uint32_t barrier) {
  if (!current->pieces) return;
  *new_copy() = (pending_copy){.pieces = current->pieces, .barrier = barrier, .lazy = random_below(2)};
  complete_bytes(current->cta, barrier, -1);
  current->pieces = NULL;
}
