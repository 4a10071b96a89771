// The emulated GPU's state, shared by the files that model its parts.
#ifndef EMULATOR_MACHINE_H
#define EMULATOR_MACHINE_H

#include <stddef.h>

#include "tests/emulator/primitives.h"
#include "tests/emulator/tensor_memory.h"

enum {
  MAX_SMS = 3,
  MAX_THREADS = 1024,
  MAX_SHARED_BYTES = 227 * 1024,
  MAX_MBARRIERS = 96,
  MAX_COPIES = MAX_SHARED_BYTES / 128,
  MAX_WGMMAS = 64,
  LINE_BYTES = 128,
  POISON = 0xff,  // NaN in every float format
};

typedef struct thread thread;
typedef struct cta cta;

// Something that threads wait for.
typedef struct {
  thread *first;
} wait_list;

typedef struct {
  emu_wgmma_operands operands;
  float *d[32];
  const uint32_t *a_registers[32];
  uint64_t issued_at;
  uint32_t group;
} pending_wgmma;

typedef struct {
  uint32_t runnable;  // a bit for each lane
  const char *instruction;
  uint32_t values[2][32], arrived, round;
  wait_list waiting;
  uint32_t registers;
  tensor_order tensor;
  const emu_mma_operands *mma_operands[32];
  pending_wgmma wgmmas[MAX_WGMMAS];
  uint32_t wgmmas_issued, wgmmas_done;
} warp;

// One for each 16 bytes of shared memory.
typedef struct pending_piece {
  struct pending_piece *next;
  const void *from;  // NULL for zeros
  bool under_way;
} pending_piece;

struct thread {
  void *context[8];
  cta *cta;
  warp *warp;
  uint32_t index;
  bool started, finished, awaited_previous_kernel, wgmma_fenced, has_stored;
  pending_piece *pieces;
  thread *next_waiting;
  const char *waiting_for;  // with the number below, for the deadlock report
  uint32_t waiting_at;
  emu_tensor_move tensor_loads[MAX_TENSOR_LOADS];
  uint32_t tensor_load_count;
  uint64_t fenced_at;
  uint32_t proxy_fences, wgmmas_issued, wgmma_groups;
};

typedef struct {
  uint32_t address, arrivals, pending, phase;
  int64_t bytes_owed;
  uint64_t passed_at[MAX_THREADS / 32];  // when each warp last got through a wait
  knowledge arriving, completed;         // of tensor memory: in this phase, and by the end of the last
  wait_list waiting;
} mbarrier;

// What is known about one 128-byte line of shared memory, to find races.
typedef struct {
  uint64_t written_at;
  const thread *writer;             // NULL if TMA wrote it
  uint32_t writer_fences, barrier;  // that its copy signals
  bool being_copied, is_unfenced;   // the latter if its reader must fence
} shared_line;

typedef struct {
  uint64_t address, strides[3];
  uint64_t sizes[4];
  uint32_t box[4];
  uint32_t magic;
} tensor_map;

typedef struct {
  tensor_map map;
  int coordinates[4];
  uint32_t shared, barrier;
  pending_piece *pieces;  // in place of the map
  bool unswizzled, adds;
  bool lazy;  // lands only when no thread can run
  uint64_t issued_at;
} pending_copy;

typedef struct pending_store {
  struct pending_store *next;
  const thread *issuer;
  pending_copy copy;
  bool has_read;
  uint8_t data[];
} pending_store;

struct cta {
  uint32_t index, threads_left;
  thread threads[MAX_THREADS];
  warp warps[MAX_THREADS / 32];
  struct {
    uint32_t arrived, expected;
    knowledge arriving, completed;
    wait_list waiting;
  } barriers[16];
  mbarrier mbarriers[MAX_MBARRIERS];
  uint32_t mbarrier_count;
  pending_copy copies[MAX_COPIES];
  uint32_t copy_count;
  pending_store *stores;  // the latest first
  pending_piece pieces[MAX_SHARED_BYTES / 16];
  uint32_t votes, spare_registers;
  wait_list waiting_for_registers;
  shared_line lines[MAX_SHARED_BYTES / LINE_BYTES];
  uint8_t shared[MAX_SHARED_BYTES];
  tensor_memory tensor;
};

typedef struct {
  void (*entry)(const void *params);
  const void *params;
  uint32_t ctas, threads, shared_bytes, sm_count;
  int device;
  bool overlaps;  // may start before the previous kernel ends
  uint64_t seed;
} launch;

// scheduler.c
extern const launch *current_launch;
extern thread *current;
extern uint64_t event_clock;

// Returns NULL, or a description of the fault that ended the launch.
const char *run_launch(const launch *request);
__attribute__((format(printf, 1, 2))) _Noreturn void fault(const char *format, ...);
void block_on(wait_list *list, const char *what, uint32_t number);
void wake_all(wait_list *list);
void maybe_yield(void);
uint32_t random_below(uint32_t limit);

// sync.c
void require_awaited(uint32_t address);  // that this warp itself has waited for the copy into that line
void arrive_at(uint32_t address, uint32_t expected_bytes, const knowledge *told);
void complete_bytes(cta *owner, uint32_t barrier, int64_t bytes);

// memory.c
void *allocate_global(size_t bytes, int device);
bool free_global(void *memory);
void register_host_memory(void *memory, size_t bytes);  // one range at most
bool is_registered(uint64_t address);
int device_holding(uint64_t address, size_t bytes);  // or -1
uint8_t *checked_shared(cta *owner, uint32_t address, uint32_t bytes, uint32_t alignment);
shared_line *line_at(cta *owner, uint32_t address);
void note_shared_store(uint32_t address);

// Sixteen bytes, for TMA or wgmma. Those may read at any time after their issue, so the bytes must have held still.
const uint8_t *read_asynchronously(const char *reader, uint32_t address, uint64_t issued_at);

static inline uint32_t swizzle_128(uint32_t address) { return address ^ (address >> 7 & 7) << 4; }

// tma.c
enum { TENSOR_MAP_MAGIC = 0x70614d54 };
pending_copy *new_copy(void);
void land_copy(cta *owner, uint32_t which);
void land_remaining_stores(cta *owner);
void drop_stores(cta *owner);

// cp_async.c
void land_pieces(cta *owner, pending_piece *first);

// numbers.c
extern float decoded_halves[2][1 << 16];  // fp16, then bf16

#endif
