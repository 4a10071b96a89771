// What the emulated PTX layer calls. Each function acts for the thread whose fiber is running.
#ifndef EMULATOR_PRIMITIVES_H
#define EMULATOR_PRIMITIVES_H

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

// Where dynamic shared memory starts in the shared window, as on the hardware.
enum { EMU_SHARED_BASE = 1024 };

uint32_t emu_thread_index(void);
uint32_t emu_cta_index(void);
uint32_t emu_cta_count(void);
void emu_let_next_kernel_start(void);
void emu_await_previous_kernel(void);
void emu_run_beside_previous_kernel(void);

// Waits for the warp's 32 lanes, which must all name the same `instruction`, and returns their values.
const uint32_t *emu_exchange(const char *instruction, uint32_t value);

// `threads` of 0 means the whole CTA.
void emu_barrier(uint32_t id, uint32_t threads, bool wait);
bool emu_cta_any(bool vote);
uint64_t emu_clock(void);
void emu_set_registers(uint32_t count);

void emu_mbarrier_init(uint32_t address, uint32_t arrivals);
void emu_mbarrier_invalidate(uint32_t address);
void emu_mbarrier_arrive(uint32_t address, uint32_t expected_bytes);
void emu_mbarrier_wait(uint32_t address, uint32_t parity);

void emu_shared_load(uint32_t address, void *to, uint32_t bytes);
void emu_shared_store(uint32_t address, const void *from, uint32_t bytes);
void emu_load_matrices(uint32_t address, bool transposed, uint32_t words[4]);
void emu_store_matrices(uint32_t address, const uint32_t words[4]);
void emu_fence_async_proxy(void);

// The checked host address of an aligned access to global memory.
void *emu_global(uint64_t address, uint32_t bytes);

void emu_await_count(uint64_t address, uint32_t least, uint64_t guard, uint32_t expected);
uint64_t emu_fetch_add_wide(uint64_t address, uint64_t amount);

void emu_copy_async(uint32_t to, uint64_t from, bool exists);
void emu_await_copies(void);
void emu_mbarrier_await_copies(uint32_t barrier);

void emu_tma_load(uint32_t to, uint32_t barrier, const void *map, const int coordinates[4]);
void emu_bulk_load(uint32_t to, uint32_t barrier, uint64_t from, uint32_t bytes);
void emu_tma_store(uint32_t from, const void *map, const int coordinates[4]);
void emu_bulk_store(uint64_t to, uint32_t from, uint32_t bytes, bool adds);
void emu_tma_await_stores(bool until_written);

typedef struct {
  float *d;
  const uint32_t *a_registers;  // or NULL
  uint64_t a_descriptor, b_descriptor;
  int columns;
  bool bf16, e4m3, b_is_n_major, accumulate, a_is_m_major;
} emu_wgmma_operands;

void emu_wgmma_fence(void);
void emu_wgmma(const emu_wgmma_operands *operands);
void emu_wgmma_commit(void);
void emu_wgmma_wait(int still_running);

typedef struct {
  float *d;
  const uint32_t *a;
  uint32_t b[2];
  int depth;
  int kind;
} emu_mma_operands;
enum { EMU_MMA_FP16, EMU_MMA_BF16, EMU_MMA_TF32 };

void emu_mma(const emu_mma_operands *operands);

void emu_tensor_allocate(uint32_t slot, uint32_t columns);
void emu_tensor_relinquish(void);
void emu_tensor_free(uint32_t address, uint32_t columns);
void emu_tensor_fence(bool after_sync);

typedef enum { EMU_32X32B, EMU_16X128B, EMU_16X256B, EMU_16X32BX2 } emu_tensor_shape;
typedef struct {
  emu_tensor_shape shape;
  uint32_t address, count;
  void *registers;
  uint32_t split;  // the immediate of 16x32bx2
} emu_tensor_move;

// Where a lane's register i lies, from the address on.
uint32_t emu_tensor_cell(emu_tensor_shape shape, uint32_t split, uint32_t lane, uint32_t i);
void emu_tensor_load(const emu_tensor_move *move);
void emu_tensor_store(const emu_tensor_move *move);
void emu_tensor_await(bool stores);

typedef struct {
  uint32_t d;
  uint64_t a, b;
  uint32_t instruction;
  bool is_narrow, a_is_in_tensor_memory, accumulate;  // narrow is kind::f8f6f4
} emu_tensor_operands;

// Where an element of an operand lies in shared memory.
uint32_t emu_operand_address(uint64_t descriptor, bool is_k_major, uint32_t element_bytes, uint32_t row, uint32_t k);
void emu_tensor_mma(const emu_tensor_operands *operands);
void emu_tensor_commit(uint32_t barrier);

float emu_to_float(bool bf16, uint16_t bits);
uint16_t emu_from_float(bool bf16, double value);
float emu_e4m3_to_float(uint8_t bits);
uint8_t emu_e4m3_from_float(float value);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
