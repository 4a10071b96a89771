// Warp collectives, named barriers, the register pool and mbarriers.
#include <string.h>

#include "tests/emulator/machine.h"

const uint32_t *emu_exchange(const char *instruction, uint32_t value) {
  warp *lanes = current->warp;
  if (lanes->arrived > 0 && lanes->instruction != instruction && strcmp(lanes->instruction, instruction) != 0)
    fault("it is at %s while other lanes of its warp are at %s", instruction, lanes->instruction);
  lanes->instruction = instruction;
  // Two buffers, since a lane may reach the next exchange before the others have read this one.
  uint32_t *values = lanes->values[lanes->round % 2];
  values[current->index % 32] = value;
  if (++lanes->arrived < 32) {
    block_on(&lanes->waiting, "the other lanes of warp", current->index / 32);
  } else {
    lanes->arrived = 0;
    lanes->round++;
    wake_all(&lanes->waiting);
  }
  return values;
}

void emu_barrier(uint32_t id, uint32_t threads, bool wait) {
  if (threads == 0) threads = current_launch->threads;
  if (id >= 16 || threads % 32 != 0) fault("named barrier %u for %u threads is illegal", id, threads);
  emu_exchange("bar", 0);
  __typeof__(current->cta->barriers[0]) *barrier = &current->cta->barriers[id];
  if (barrier->arrived > 0 && barrier->expected != threads)
    fault("named barrier %u expects both %u and %u threads", id, barrier->expected, threads);
  barrier->expected = threads;
  const bool tells = current->cta->tensor.was_allocated;
  if (tells) learn(&barrier->arriving, &current->warp->tensor.heard);
  if (++barrier->arrived == threads) {
    barrier->arrived = 0;
    if (tells) barrier->completed = barrier->arriving;
    wake_all(&barrier->waiting);
  } else if (wait) {
    block_on(&barrier->waiting, "named barrier", id);
  }
  if (wait && current->cta->tensor.was_allocated) learn(&current->warp->tensor.heard, &barrier->completed);
}

bool emu_cta_any(bool vote) {
  current->cta->votes += vote;
  emu_barrier(0, 0, true);
  const bool any = current->cta->votes > 0;
  emu_barrier(0, 0, true);
  current->cta->votes -= vote;
  emu_barrier(0, 0, true);
  return any;
}

void emu_set_registers(uint32_t count) {
  cta *owner = current->cta;
  if (count < 24 || count > 256 || count % 8 != 0) fault("setmaxnreg to %u is illegal", count);
  if (current->index % 32 == 0) {
    while (owner->spare_registers + current->warp->registers < count)
      block_on(&owner->waiting_for_registers, "registers to grow to", count);
    owner->spare_registers += current->warp->registers - count;
    current->warp->registers = count;
    wake_all(&owner->waiting_for_registers);
  }
  emu_exchange("setmaxnreg", 0);
}

// A thread that waits for another CTA stays runnable, so only patience tells a deadlock.
static bool keep_polling(uint32_t tries) {
  if (current->cta->copy_count > 0 && random_below(64) == 0) land_copy(current->cta, 0);  // lazy ones would never
  if (current->cta->tensor.mmas_done != current->cta->tensor.mmas_issued) run_next_mma(current->cta);
  maybe_yield();
  return tries < 20000000;
}

void emu_await_count(uint64_t address, uint32_t least, uint64_t guard, uint32_t expected) {
  const uint32_t *count = emu_global(address, sizeof *count), *guarded = emu_global(guard, sizeof *guarded);
  for (uint32_t tries = 0; *count < least && *guarded == expected; tries++)
    if (!keep_polling(tries)) fault("deadlock: a count in global memory stays at %u, short of %u", *count, least);
}

// Kernels poll with it, so others get to run first.
uint64_t emu_fetch_add_wide(uint64_t address, uint64_t amount) {
  keep_polling(0);
  uint64_t *counter = emu_global(address, sizeof *counter);
  return (*counter += amount) - amount;
}

static mbarrier *find_mbarrier(cta *owner, uint32_t address) {
  for (uint32_t i = 0; i < owner->mbarrier_count; i++)
    if (owner->mbarriers[i].address == address) return &owner->mbarriers[i];
  return NULL;
}

static mbarrier *require_mbarrier(cta *owner, uint32_t address) {
  mbarrier *found = find_mbarrier(owner, address);
  if (!found) fault("the mbarrier at shared offset %u was never initialized", address - EMU_SHARED_BASE);
  return found;
}

void emu_mbarrier_init(uint32_t address, uint32_t arrivals) {
  cta *owner = current->cta;
  checked_shared(owner, address, 8, 8);
  if (find_mbarrier(owner, address)) fault("two mbarriers share offset %u", address - EMU_SHARED_BASE);
  if (owner->mbarrier_count == MAX_MBARRIERS) fault("the emulator holds only %d mbarriers", MAX_MBARRIERS);
  owner->mbarriers[owner->mbarrier_count++] = (mbarrier){.address = address, .arrivals = arrivals, .pending = arrivals};
}

void emu_mbarrier_invalidate(uint32_t address) {
  mbarrier *barrier = require_mbarrier(current->cta, address);
  *barrier = current->cta->mbarriers[--current->cta->mbarrier_count];
}

static void flip_if_complete(mbarrier *barrier) {
  if (barrier->pending > 0 || barrier->bytes_owed != 0) return;
  barrier->phase ^= 1;
  barrier->completed = barrier->arriving;
  barrier->pending = barrier->arrivals;
  wake_all(&barrier->waiting);
}

void arrive_at(uint32_t address, uint32_t expected_bytes, const knowledge *told) {
  mbarrier *barrier = require_mbarrier(current->cta, address);
  if (barrier->pending == 0) fault("too many arrivals at the mbarrier at shared offset %u", address - EMU_SHARED_BASE);
  barrier->bytes_owed += expected_bytes;
  barrier->pending--;
  learn(&barrier->arriving, told);
  flip_if_complete(barrier);
}

void emu_mbarrier_arrive(uint32_t address, uint32_t expected_bytes) {
  arrive_at(address, expected_bytes, &current->warp->tensor.heard);
  maybe_yield();
}

void complete_bytes(cta *owner, uint32_t barrier, int64_t bytes) {
  mbarrier *found = require_mbarrier(owner, barrier);
  found->bytes_owed -= bytes;
  flip_if_complete(found);
}

// As on the hardware, a waiter that sleeps through two phases misses both.
void emu_mbarrier_wait(uint32_t address, uint32_t parity) {
  mbarrier *barrier = require_mbarrier(current->cta, address);
  while (barrier->phase == parity)
    block_on(&barrier->waiting, "the mbarrier at shared offset", address - EMU_SHARED_BASE);
  barrier->passed_at[current->index / 32] = event_clock;
  if (current->cta->tensor.was_allocated) learn(&current->warp->tensor.heard, &barrier->completed);
}

void require_awaited(uint32_t address) {
  const shared_line *line = line_at(current->cta, address);
  if (line->barrier && require_mbarrier(current->cta, line->barrier)->passed_at[current->index / 32] < line->written_at)
    fault("it never waited for the copy into shared offset %u", address - EMU_SHARED_BASE);
}
