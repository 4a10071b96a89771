// Runs a launch: each thread is a fiber, and a seeded choice decides which warp or copy goes next.
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "tests/emulator/machine.h"

enum { STACK_BYTES = 64 << 10, REGISTERS_PER_SM = 65536 };

const launch *current_launch;
thread *current;
uint64_t event_clock;

static cta sms[MAX_SMS];
static char *stacks;
static void *scheduler_context[8], *launch_context[8];
static uint64_t random_state, tick;
static char report[4096];
// Whether a kernel let the next one start before its own wait. A call's launches all come from one thread.
static _Thread_local bool releases_early, was_released_early;

uint32_t random_below(uint32_t limit) {
  random_state = random_state * 6364136223846793005U + 1442695040888963407U;
  return (uint32_t)((random_state >> 32) * limit >> 32);
}

// swapcontext would cost a system call for each switch.
__attribute__((noinline)) static _Noreturn void jump_to(void **context) { __builtin_longjmp(context, 1); }

__attribute__((noinline)) static void yield(void) {
  if (!__builtin_setjmp(current->context)) jump_to(scheduler_context);
}

void maybe_yield(void) {
  if (random_below(4) == 0) yield();
}

void block_on(wait_list *list, const char *what, uint32_t number) {
  current->next_waiting = list->first;
  list->first = current;
  current->waiting_for = what;
  current->waiting_at = number;
  current->warp->runnable &= ~(1U << current->index % 32);
  yield();
}

void wake_all(wait_list *list) {
  for (thread *waiter = list->first; waiter; waiter = waiter->next_waiting)
    waiter->warp->runnable |= 1U << waiter->index % 32;
  list->first = NULL;
}

void fault(const char *format, ...) {
  const int length =
      current ? snprintf(report, sizeof report, "CTA %u, thread %u: ", current->cta->index, current->index) : 0;
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(report + length, sizeof report - (size_t)length, format, arguments);
  va_end(arguments);
  jump_to(launch_context);
}

static _Noreturn void run_thread(void) {
  current_launch->entry(current_launch->params);
  if (current->wgmmas_issued != current->warp->wgmmas_done) fault("it ended with a wgmma still running");
  if (current->tensor_load_count) fault("it ended with a load from tensor memory under way");
  if (current->pieces) fault("it ended with a cp.async under way");
  if (--current->cta->threads_left == 0) {
    if (current->cta->copy_count > 0) fault("the CTA ended with a copy under way");
    land_remaining_stores(current->cta), check_tensor_memory_is_free(current->cta);
  }
  current->finished = true;
  current->warp->runnable &= ~(1U << current->index % 32);
  jump_to(scheduler_context);
}

__attribute__((noinline)) static void start_fiber(void) {
  static ucontext_t context;
  if (!context.uc_stack.ss_sp) getcontext(&context);
  const size_t slot = (size_t)(current->cta - sms) * MAX_THREADS + current->index;
  context.uc_stack = (stack_t){.ss_sp = stacks + slot * STACK_BYTES, .ss_size = STACK_BYTES};
  makecontext(&context, run_thread, 0);
  current->started = true;
  setcontext(&context);
}

__attribute__((noinline)) static void resume(thread *next) {
  current = next;
  if (!__builtin_setjmp(scheduler_context)) {
    if (current->started) jump_to(current->context);
    start_fiber();
  }
  current = NULL;
}

static void start_cta(cta *sm, uint32_t index) {
  const uint32_t threads = current_launch->threads, registers = REGISTERS_PER_SM / threads / 8 * 8;
  drop_stores(sm), reset_tensor_memory(sm);
  sm->index = index;
  sm->threads_left = threads;
  sm->mbarrier_count = sm->copy_count = sm->votes = sm->spare_registers = 0;
  sm->waiting_for_registers.first = NULL;
  memset(sm->barriers, 0, sizeof sm->barriers);
  memset(sm->lines, 0, sizeof sm->lines);
  memset(sm->pieces, 0, current_launch->shared_bytes / 16 * sizeof *sm->pieces);
  memset(sm->shared, POISON, current_launch->shared_bytes);
  for (uint32_t i = 0; i < threads; i++) sm->threads[i] = (thread){.cta = sm, .warp = &sm->warps[i / 32], .index = i};
  for (warp *fresh = sm->warps; fresh < sm->warps + threads / 32; fresh++) {
    memset(fresh, 0, offsetof(warp, wgmmas));
    fresh->runnable = UINT32_MAX;
    fresh->registers = registers;
    fresh->wgmmas_issued = fresh->wgmmas_done = 0;
  }
}

// One line for each run of threads that wait for the same thing.
static _Noreturn void report_deadlock(const cta *sm) {
  char waits[sizeof report - 64] = "";
  const thread *end = sm->threads + current_launch->threads;
  for (const thread *first = sm->threads, *last = first; first < end; first = ++last) {
    if (first->finished || !first->waiting_for) continue;
    while (last + 1 < end && !last[1].finished && strcmp(last[1].waiting_for, first->waiting_for) == 0 &&
           last[1].waiting_at == first->waiting_at)
      last++;
    const size_t used = strlen(waits);
    snprintf(waits + used, sizeof waits - used, "\n  threads %u to %u wait for %s %u", first->index, last->index,
             first->waiting_for, first->waiting_at);
  }
  fault("deadlock in CTA %u:%s", sm->index, waits);
}

// The straggler runs only when no other warp can, which opens the widest gaps between warps.
static warp *choose_warp(cta *sm, uint32_t straggler) {
  const uint32_t count = current_launch->threads / 32, start = random_below(count);
  for (uint32_t i = 0; i < count; i++) {
    const uint32_t index = (start + i) % count;
    if (index != straggler && sm->warps[index].runnable) return &sm->warps[index];
  }
  return straggler < count && sm->warps[straggler].runnable ? &sm->warps[straggler] : NULL;
}

static void advance(cta *sm, uint32_t straggler) {
  warp *chosen = choose_warp(sm, straggler);
  const bool has_mmas = sm->tensor.mmas_done != sm->tensor.mmas_issued;
  if (has_mmas && (chosen ? has_eager_mma(sm) : sm->copy_count == 0 || random_below(2))) {
    run_next_mma(sm);
  } else if (sm->copy_count > 0) {
    const uint32_t copy = random_below(sm->copy_count);
    if (!chosen || (!sm->copies[copy].lazy && random_below(4) == 0)) land_copy(sm, copy);
  } else if (!chosen) {
    report_deadlock(sm);
  }
  if (!chosen) return;
  const uint32_t first_lane = random_below(32);
  for (uint32_t i = 0; i < 32; i++) {
    const uint32_t lane = (first_lane + i) % 32;
    if (chosen->runnable >> lane & 1) resume(&sm->threads[(chosen - sm->warps) * 32 + lane]);
  }
}

__attribute__((noinline)) static void run_grid(void) {
  uint32_t started = 0, finished = 0, straggler = 0;
  for (uint32_t i = 0; i < MAX_SMS; i++) sms[i].threads_left = 0;
  for (tick = 0; finished < current_launch->ctas; tick++) {
    if (tick % 512 == 0) straggler = random_below(current_launch->threads / 32 + 4);
    cta *sm = &sms[random_below(current_launch->sm_count)];
    if (sm->threads_left == 0 && started < current_launch->ctas) start_cta(sm, started++);
    if (sm->threads_left == 0) continue;
    advance(sm, straggler);
    finished += sm->threads_left == 0;
  }
}

const char *run_launch(const launch *request) {
  if (!stacks) {
    void *memory = mmap(NULL, (size_t)MAX_SMS * MAX_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) return "there is no memory for the fibers' stacks";
    stacks = memory;
  }
  current_launch = request;
  current = NULL;
  random_state = request->seed;
  was_released_early = releases_early, releases_early = false;
  if (__builtin_setjmp(launch_context)) return report;
  run_grid();
  return NULL;
}

uint32_t emu_thread_index(void) { return current->index; }
uint32_t emu_cta_index(void) { return current->cta->index; }
uint32_t emu_cta_count(void) { return current_launch->ctas; }
uint64_t emu_clock(void) { return tick; }

void emu_let_next_kernel_start(void) { releases_early |= !current->awaited_previous_kernel; }
void emu_await_previous_kernel(void) { current->awaited_previous_kernel = true; }

void emu_run_beside_previous_kernel(void) {
  if (current_launch->overlaps && was_released_early && !current->awaited_previous_kernel)
    fault("it runs beside a kernel that let it start before that one's own wait");
  current->awaited_previous_kernel = true;
}
