#include "runtime/mistakes.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>

#include "generated/params.h"
#include "runtime/driver.h"

enum { MAX_KINDS = 16 };

#define AGREES(name, number) \
  _Static_assert(FLASHT_##name == (number) && (number) < MAX_KINDS, "kernels report " #name " by this number");
FT_MISTAKES(AGREES)

// For each kind, 1 + the sequence.
typedef _Atomic uint32_t mailbox[MAX_KINDS];

// One for each GPU. The driver pins whole pages, so they have one to themselves.
static mailbox *_Atomic mailboxes;
static const size_t MAILBOXES_BYTES = FT_MAX_DEVICES * sizeof(mailbox);

// The other kinds are those of a whole call.
static const char *const CAUSES[MAX_KINDS] = {
    [FLASHT_BAD_OFFSETS] = "its cu_seqlens fall, or lie outside the tensor",
    [FLASHT_BAD_SEQUSED] = "its seqused is negative, or more than the rows between its offsets",
    [FLASHT_LONGER_THAN_MASK] =
        "it is longer than the mask, the bias or the block descales, or than a mask_mod's max_seqlen",
    [FLASHT_BAD_CACHE_LENGTH] = "its cache_seqlens is negative, or past the cache's capacity",
    [FLASHT_CACHE_FULL] = "its new keys do not fit the cache's capacity",
    [FLASHT_BAD_LEFTPAD] = "its cache_leftpad is negative, or past its last key",
    [FLASHT_BAD_BATCH_INDEX] = "its cache_batch_idx names no entry of the cache",
    [FLASHT_BAD_PAGE] = "its page table names a page that the cache does not have",
    [FLASHT_BAD_ROTARY_POSITION] = "its positions lie outside the rotary tables",
};

static uint64_t address_on_device(void) {
  static const int ATTRIBUTE = FT_CU_POINTER_ON_DEVICE;
  uint64_t address = 0;
  void *value = &address;
  return mailboxes && ft_cuda.cuPointerGetAttributes(1, &ATTRIBUTE, &value, (uintptr_t)mailboxes) == 0 ? address : 0;
}

static bool pin_mailboxes(ft_error *error) {
  if (!mailboxes) {
    void *page = mmap(NULL, MAILBOXES_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (page == MAP_FAILED) return FT_OUT_OF_MEMORY(error);
    mailboxes = page;
  }
  int mode = FT_CU_CAPTURE_RELAXED;  // this must not spoil a capture that is under way
  ft_cuda.cuThreadExchangeStreamCaptureMode(&mode);
  const int status = ft_cuda.cuMemHostRegister((void *)mailboxes, MAILBOXES_BYTES, FT_CU_HOST_PORTABLE_AND_MAPPED);
  ft_cuda.cuThreadExchangeStreamCaptureMode(&mode);
  return ft_check_cuda(status, "pin a page of host memory", error);
}

// It asks at every call, because the pinning ends with the context that did it.
bool ft_open_mailbox(const ft_device *device, uint64_t *address, ft_error *error) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  uint64_t first = address_on_device();
  if (!first) {
    pthread_mutex_lock(&lock);
    const bool pinned = address_on_device() || pin_mailboxes(error);
    pthread_mutex_unlock(&lock);
    if (!pinned) return false;
    first = address_on_device();
  }
  *address = first + (uint64_t)device->ordinal * sizeof(mailbox);
  return true;
}

static void describe(const flasht_mistake *mistake, ft_error *error) {
  if (mistake->kind == FLASHT_SHARED_WORKSPACE)
    ft_set_error(error, FT_INVALID, "two calls on GPU %d used one workspace at the same time: give each its own",
                 mistake->device);
  else if (mistake->kind == FLASHT_STALE_PLAN)
    ft_set_error(error, FT_INVALID,
                 "a call on GPU %d gave NaN: its plan was made for other lengths or another problem; plan again",
                 mistake->device);
  else
    ft_set_error(error, FT_INVALID, "sequence %lld of a call on GPU %d gave NaN: %s", (long long)mistake->sequence,
                 mistake->device, CAUSES[mistake->kind]);
}

bool ft_take_mistake(flasht_mistake *mistake, ft_error *error) {
  for (int device = 0; mailboxes && device < FT_MAX_DEVICES; device++)
    for (int kind = 1; kind < MAX_KINDS; kind++) {
      const uint32_t word = mailboxes[device][kind] ? atomic_exchange(&mailboxes[device][kind], 0) : 0;
      if (word == 0) continue;
      *mistake = (flasht_mistake){kind, device, CAUSES[kind] ? (int64_t)word - 1 : -1};
      describe(mistake, error);
      return true;
    }
  return false;
}
