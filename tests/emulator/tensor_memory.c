// Tensor memory: its allocation, its loads and stores, and the order that every access to a cell must have.
#include <string.h>

#include "tests/emulator/machine.h"

void reset_tensor_memory(cta *owner) {
  tensor_memory *memory = &owner->tensor;
  memory->first_column = memory->columns = memory->mmas_issued = memory->mmas_done = 0;
  memory->is_relinquished = memory->was_allocated = false;
}

void check_tensor_memory_is_free(const cta *owner) {
  if (owner->tensor.mmas_issued != owner->tensor.mmas_done) fault("the CTA ended with an MMA or a commit under way");
  if (owner->tensor.columns) fault("the CTA ended with tensor memory still allocated");
}

void learn(knowledge *to, const knowledge *from) {
  for (int i = 0; i < AGENTS; i++) to->done[i] = to->done[i] > from->done[i] ? to->done[i] : from->done[i];
}

cell_access next_access(access_kind kind) {
  const uint32_t agent = ACCESS_KINDS * (current->index / 32) + kind;
  return (cell_access){agent, ++current->warp->tensor.issued[kind]};
}

void emu_tensor_fence(bool after_sync) {
  tensor_order *order = &current->warp->tensor;
  if (after_sync) learn(&order->seen, &order->heard);
  else learn(&order->heard, &order->seen);
}

static void require_order(cell_access earlier, const char *later, uint32_t lane, uint32_t column) {
  static const char *const NAMES[ACCESS_KINDS] = {"a load", "a store", "an MMA"};
  if (current->warp->tensor.seen.done[earlier.agent] < earlier.number)
    fault("nothing orders %s of tensor memory's lane %u, column %u after %s by warp %u", later, lane, column,
          NAMES[earlier.agent % ACCESS_KINDS], earlier.agent / ACCESS_KINDS);
}

// One thread's MMAs keep their order if they have the same sums, shape and kind. A later one may also overwrite the A
// of an earlier one.
void note_access(cell_access by, bool writes, uint64_t product, uint32_t lane, uint32_t column) {
  static const char *const NAMES[][2] = {{"a load", ""}, {"", "a store"}, {"an MMA's read", "an MMA's write"}};
  tensor_memory *memory = &current->cta->tensor;
  const access_kind kind = by.agent % ACCESS_KINDS;
  const char *name = NAMES[kind][writes];
  if (lane >= TENSOR_LANES || column - memory->first_column >= memory->columns)
    fault("%s of tensor memory's lane %u, column %u lies outside the allocation", name, lane, column);
  cell_history *past = &memory->history[lane / BAND_LANES][column];
  if (!(kind == MMA && writes && past->written.agent == by.agent && past->product == product))
    require_order(past->written, name, lane, column);
  if (!writes) {
    *(kind == MMA ? &past->multiplied : &past->loaded[current->index / 128]) = by;
    return;
  }
  for (const cell_access *load = past->loaded; load < past->loaded + WARPGROUPS; load++)
    require_order(*load, name, lane, column);
  if (past->multiplied.agent != by.agent) require_order(past->multiplied, name, lane, column);
  *past = (cell_history){.written = by, .product = product};
}

// Returns whether this lane acts for the warp. The others go on once it has.
static bool leads(const char *instruction, uint32_t operand) {
  const bool is_last = current->warp->arrived == 31;
  if (emu_exchange(instruction, operand)[0] != operand)
    fault("the lanes of its warp give %s different operands", instruction);
  return is_last;
}

// Part of the memory lies at its end, so that code which takes the address for 0 fails.
void emu_tensor_allocate(uint32_t slot, uint32_t columns) {
  tensor_memory *memory = &current->cta->tensor;
  if (!leads("tcgen05.alloc", columns)) return;
  if (columns < 32 || columns > TENSOR_COLUMNS || columns & (columns - 1)) fault("it allocates %u columns", columns);
  if (memory->is_relinquished) fault("it allocates tensor memory after giving up the right to");
  if (memory->columns) fault("the emulator holds only one allocation of tensor memory");
  memory->first_column = TENSOR_COLUMNS - columns, memory->columns = columns, memory->was_allocated = true;
  memset(memory->cells, POISON, sizeof memory->cells);
  memset(memory->history, 0, sizeof memory->history);
  emu_shared_store(slot, &memory->first_column, sizeof memory->first_column);
}

void emu_tensor_relinquish(void) {
  if (leads("tcgen05.relinquish_alloc_permit", 0)) current->cta->tensor.is_relinquished = true;
}

void emu_tensor_free(uint32_t address, uint32_t columns) {
  tensor_memory *memory = &current->cta->tensor;
  if (!leads("tcgen05.dealloc", address)) return;
  if (address != memory->first_column || columns != memory->columns)
    fault("it frees tensor memory that it does not have");
  const cell_access by = next_access(STORE);
  for (uint32_t lane = 0; lane < TENSOR_LANES; lane += BAND_LANES)
    for (uint32_t column = address; column < address + columns; column++) note_access(by, true, 0, lane, column);
  memory->columns = 0;
}

uint32_t emu_tensor_cell(emu_tensor_shape shape, uint32_t split, uint32_t lane, uint32_t i) {
  switch (shape) {
    case EMU_32X32B: return lane << 16 | i;
    case EMU_16X128B: return (lane / 4 + 8 * (i % 2)) << 16 | (4 * (i / 2) + lane % 4);
    case EMU_16X256B: return (lane / 4 + 8 * (i / 2 % 2)) << 16 | (8 * (i / 4) + 2 * (lane % 4) + i % 2);
    default: return lane % 16 << 16 | (i + lane / 16 * split);
  }
}

static float *cell_for(const emu_tensor_move *move, uint32_t i) {
  const uint32_t address = move->address + emu_tensor_cell(move->shape, move->split, current->index % 32, i);
  return &current->cta->tensor.cells[address >> 16][address & 0xffff];
}

static void begin_move(const emu_tensor_move *move, access_kind kind) {
  if (!leads(kind == LOAD ? "tcgen05.ld" : "tcgen05.st", move->address)) return;
  const uint32_t lane = move->address >> 16, lanes = move->shape == EMU_32X32B ? 32 : 16;
  const uint32_t first = move->address & 0xffff, last = emu_tensor_cell(move->shape, 0, 31, move->count - 1) & 0xffff;
  if (lane % lanes != 0 || lane / 32 != current->index / 32 % 4)
    fault("warp %u cannot reach %u lanes of tensor memory from lane %u on", current->index / 32, lanes, lane);
  const cell_access by = next_access(kind);
  for (uint32_t band = lane; band < lane + lanes; band += BAND_LANES)
    for (uint32_t column = first; column <= first + last; column++) {
      note_access(by, kind == STORE, 0, band, column);
      if (move->shape == EMU_16X32BX2 && move->split > last)
        note_access(by, kind == STORE, 0, band, column + move->split);
    }
}

void emu_tensor_store(const emu_tensor_move *move) {
  begin_move(move, STORE);
  for (uint32_t i = 0; i < move->count; i++) memcpy(cell_for(move, i), (const uint32_t *)move->registers + i, 4);
}

// The registers hold poison until the wait.
void emu_tensor_load(const emu_tensor_move *move) {
  begin_move(move, LOAD);
  if (current->tensor_load_count == MAX_TENSOR_LOADS)
    fault("the emulator holds only %d loads under way", MAX_TENSOR_LOADS);
  current->tensor_loads[current->tensor_load_count++] = *move;
  memset(move->registers, POISON, move->count * sizeof(uint32_t));
}

void emu_tensor_await(bool stores) {
  for (; !stores && current->tensor_load_count > 0; current->tensor_load_count--) {
    const emu_tensor_move *move = &current->tensor_loads[current->tensor_load_count - 1];
    for (uint32_t i = 0; i < move->count; i++) memcpy((uint32_t *)move->registers + i, cell_for(move, i), 4);
  }
  const access_kind kind = stores ? STORE : LOAD;
  tensor_order *order = &current->warp->tensor;
  if (leads("tcgen05.wait", stores))
    order->seen.done[ACCESS_KINDS * (current->index / 32) + kind] = order->issued[kind];
}
