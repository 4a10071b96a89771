/* FlashT: exact attention on NVIDIA GPUs.
 *
 *   flasht_problem problem;
 *   flasht_problem_init(&problem);
 *   problem.dtype = FLASHT_BF16;  ... sizes and device pointers ...
 *   flasht_forward(&problem, workspace, workspace_bytes, stream);
 *
 * Every function is thread-safe. None exits, synchronizes a stream or allocates device buffers, and none prints unless
 * FLASHT_LOG is set. Structs begin with their size and only ever grow at the end, so a program built against one
 * release runs with every later one.
 */
#ifndef FLASHT_H
#define FLASHT_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define FLASHT_VERSION "0.2.0"

#if defined(__GNUC__)
#define FLASHT_API __attribute__((visibility("default")))
#else
#define FLASHT_API
#endif

/* Later releases may add values: treat any but FLASHT_OK as a failure. */
typedef enum flasht_status {
  FLASHT_OK = 0,
  FLASHT_ERROR_INVALID = 1,     /* the arguments contradict each other, or break a stated rule */
  FLASHT_ERROR_UNSUPPORTED = 2, /* there is no kernel for this problem, schedule or GPU */
  FLASHT_ERROR_DRIVER = 3,      /* the NVIDIA driver or the GPU is missing, or a driver call failed */
  FLASHT_ERROR_NO_KERNEL = 4,   /* no pack has the kernel, and compiling is forbidden or NVRTC is missing */
  FLASHT_ERROR_COMPILE = 5,     /* the templates or NVRTC failed */
  FLASHT_ERROR_PACK = 6,        /* a pack is unreadable, damaged or from a later release */
  FLASHT_ERROR_SYSTEM = 7       /* out of host memory, or another failure of the operating system */
} flasht_status;

enum flasht_dtype {
  FLASHT_FP16 = 1,
  FLASHT_BF16 = 2,
  FLASHT_FP32 = 3, /* for a bias or rotary tables */
  FLASHT_E4M3 = 4  /* as the problem's dtype: for q, k and v, with a bf16 out */
};

enum flasht_pass { FLASHT_FORWARD = 0, FLASHT_BACKWARD = 1, FLASHT_MERGE = 2 };

enum { FLASHT_MAX_SPLITS = 256, FLASHT_MAX_PARTS = 16, FLASHT_DESCALE_ROWS = 128 };

enum flasht_causal {
  FLASHT_CAUSAL_NONE = 0,
  FLASHT_CAUSAL_BOTTOM_RIGHT = 1, /* row i sees keys j <= i + kv_length - q_length, as in FlashAttention */
  FLASHT_CAUSAL_TOP_LEFT = 2      /* row i sees keys j <= i, as in PyTorch's is_causal */
};

/* Mistakes in arrays on the device, which a call cannot see before it returns. Later releases may add kinds. */
enum flasht_mistake_kind {
  FLASHT_NO_MISTAKE = 0,
  FLASHT_BAD_OFFSETS = 1,         /* cu_seqlens_q or cu_seqlens_k fall, or lie outside the tensor */
  FLASHT_BAD_SEQUSED = 2,         /* negative, or more than the rows between the offsets */
  FLASHT_LONGER_THAN_MASK = 3,    /* a ragged sequence is longer than a mask or mask_mod, the bias or block descales */
  FLASHT_BAD_CACHE_LENGTH = 4,    /* cache_seqlens is negative, or past kv_length */
  FLASHT_CACHE_FULL = 5,          /* the new keys would end past kv_length */
  FLASHT_BAD_LEFTPAD = 6,         /* negative, or past the last key */
  FLASHT_BAD_BATCH_INDEX = 7,     /* cache_batch_idx is not below cache_entries */
  FLASHT_BAD_PAGE = 8,            /* nor is a page that is read or appended to */
  FLASHT_BAD_ROTARY_POSITION = 9, /* negative, or past the tables */
  FLASHT_SHARED_WORKSPACE = 10,   /* two calls used one workspace at the same time */
  FLASHT_STALE_PLAN = 11          /* the plan was made for other lengths or another problem, or not at all */
};

/* This struct never grows. */
typedef struct flasht_mistake {
  int32_t kind; /* enum flasht_mistake_kind */
  int32_t device;
  int64_t sequence; /* its number in the batch, or -1 for the whole call */
} flasht_mistake;

/* What flasht_problem_init puts in the fields that have a default. */
#define FLASHT_AUTO INT64_MIN
#define FLASHT_AUTO_SCALE 1e300

/* Device memory indexed [batch][row][head][column], with contiguous columns. Strides count elements, and default to
 * those of a dense array in that order. The address and each stride must be a multiple of 16 bytes; an input's strides
 * may be 0, but not all three. This struct never grows. */
typedef struct flasht_tensor {
  void *data;
  int64_t batch_stride, row_stride, head_stride;
} flasht_tensor;

enum { FLASHT_MOD_TABLES = 6, FLASHT_MOD_INTEGERS = 24, FLASHT_MOD_FLOATS = 12 };

/* Dense device memory, with a size for each index that the mod's text gives it. This struct never grows. */
typedef struct flasht_table {
  const void *data;
  int32_t sizes[4];
} flasht_table;

/* A mask or a score modifier of your own, such as "int32 t0; (t0[q_idx] == t0[kv_idx]) & (q_idx - kv_idx < i0)".
 * docs/mods.md gives the language. Only the text decides the kernel. This struct never grows. */
typedef struct flasht_mod {
  const char *text;                       /* default NULL: none */
  flasht_table tables[FLASHT_MOD_TABLES]; /* t0, t1 and so on */
  int32_t integers[FLASHT_MOD_INTEGERS];  /* i0, i1 and so on */
  float floats[FLASHT_MOD_FLOATS];        /* f0, f1 and so on */
} flasht_mod;

/* Where a call's tensors lie in a larger attention, of which it computes a share. This struct never grows. */
typedef struct flasht_origin {
  int64_t row;         /* the position of q's first row, in place of either alignment; default FLASHT_AUTO: none */
  int64_t key;         /* that of the first key. These two go with no ragged batch and no cache */
  int64_t batch, head; /* the numbers of the first batch entry and query head, for dropout and mods */
  int64_t heads;       /* all the query heads, for dropout; default 0: the call's own */
} flasht_origin;

/* out = softmax(scale q k^T, masked) v. A row that sees no key gives 0, and an LSE of minus infinity
 * (or its sink). */
typedef struct flasht_problem {
  size_t size;    /* set by flasht_problem_init */
  int32_t dtype;  /* enum flasht_dtype: of q, k, v and out */
  int32_t causal; /* enum flasht_causal */

  int64_t batch;
  int64_t heads;
  int64_t kv_heads;  /* divides heads; default: heads */
  int64_t q_length;  /* each length is at most 10^9, and may be 0 */
  int64_t kv_length; /* default, if there is no cache: q_length */
  int64_t head_dim;  /* of q and k: a multiple of 8, up to 576 */
  int64_t value_dim; /* of v and out: likewise, up to 512; default: head_dim */
  double scale;      /* any value that is finite as a float; default: 1 / sqrt(head_dim) */

  flasht_tensor q, k, v;
  flasht_tensor out; /* where it is written, must not overlap itself or the inputs */
  float *lse;        /* optional: each row's log-sum-exp, dense [batch][heads][q_length], in natural log */

  int64_t device;       /* default: the GPU that holds q, or else the current one, or else GPU 0 */
  const char *schedule; /* optional overrides, such as "block_size=128x64 max=lazy" */

  /* Row i's position is p = i + kv_length - q_length, or i under FLASHT_CAUSAL_TOP_LEFT. Masks combine. */
  int64_t window_left, window_right; /* keep p - left <= j <= p + right; a negative side is unbounded (default) */
  int64_t chunk;                     /* keep j / chunk == p / chunk; default 0: off */
  double softcap;                    /* a scaled score s becomes softcap tanh(s / softcap); default 0: off */
  const float *alibi_slopes;         /* optional, on the device: slope |p - j| is then subtracted; one for each head */
  int64_t alibi_batch_stride;        /* in floats; default 0: the batch shares the slopes */
  const float *sinks;                /* optional, on the device: a logit for each head, added to the denominator */

  /* A ragged batch: set both offset arrays. Tensors are then [total][head][column], with batch_stride unused, and lse
   * is [heads][total_q]. Sequence b holds the rows from offsets[b] to offsets[b + 1], and rows in no sequence give 0.
   * q_length and kv_length are typical or longest lengths. They only guide the choice of kernel, unless there is a mask
   * or bias: then they are its size, and a longer sequence is a mistake (see flasht_check). */
  const int32_t *cu_seqlens_q, *cu_seqlens_k; /* on the device: batch + 1 ascending offsets */
  const int32_t *seqused_q, *seqused_k; /* optional, on the device: each sequence uses only this many of its rows */
  int64_t total_q, total_k;             /* the tensors' rows */

  int32_t pass;   /* enum flasht_pass: which call flasht_supported and flasht_prepare answer for */
  int32_t splits; /* decoding cuts every sequence's keys into this many; default 0: as levels the work */

  /* Optional, and indexed [batch][head][row][key], with rows and keys counted within a sequence. Keys are contiguous,
   * strides default to those of a dense array in that order, and a stride of 0 broadcasts. Only the elements need be
   * aligned. Tiles that the masks hide altogether cost nothing. */
  flasht_tensor mask;                       /* a byte for each score: 0 hides it */
  flasht_tensor block_mask;                 /* a byte for each block of scores: 0 hides it */
  flasht_tensor bias;                       /* added to the scaled and capped scores; may hold minus infinity */
  int64_t block_mask_rows, block_mask_keys; /* the size of a block; default 128 */
  int64_t bias_dtype;                       /* the problem's dtype (default) or FLASHT_FP32 */

  double dropout; /* the share of weights that is dropped, from 0 (default) to 1 */
  uint64_t dropout_seed, dropout_offset;
  const uint64_t *dropout_seed_pointer;   /* optional, on the device: takes the seed's place */
  const uint64_t *dropout_offset_pointer; /* optional, on the device: is added to the offset */

  /* Any of these four arrays, all on the device, makes k and v a cache in which a sequence has kv_length slots. They
   * are [cache_entries][kv_length][head][column], or with a page table [cache_entries][page_size][head][column].
   * Queries may be ragged: set cu_seqlens_q and total_q alone. */
  const int32_t *cache_seqlens;   /* [batch]: the slots in use before this call, padding included; default: all */
  const int32_t *cache_batch_idx; /* [batch]: each sequence's entry, if there are no pages; default: its own number */
  const int32_t *cache_leftpad;   /* [batch]: each sequence's first slot; default 0 */
  const int32_t *page_table;      /* [batch][kv_length / page_size, rounded up]: each page's entry */
  int64_t page_table_stride;      /* between its rows; default: dense */
  int64_t page_size;              /* from 1 */
  int64_t cache_entries;          /* default, if there are no pages: batch */

  /* New keys and values are written into the cache after cache_seqlens, and attended to. cache_seqlens is not changed.
   * They are [batch][new_length][head][column], or ragged, as cu_seqlens_k and total_k say. */
  flasht_tensor new_k, new_v;
  int64_t new_length; /* default 0 */

  /* New key t is rotated for position cache_seqlens + t, and stored so. So are queries under a causal mask,
   * window or chunk, and otherwise all for position cache_seqlens. */
  const void *rotary_cos, *rotary_sin; /* optional, on the device: dense [rotary_length][rotary_dim / 2] */
  const int32_t *rotary_seqlens;       /* optional, on the device: positions to use in place of cache_seqlens */
  int64_t rotary_dim;                  /* the columns that turn, an even number; default: head_dim */
  int64_t rotary_length;               /* default: kv_length, and no less unless rotary_seqlens is set */
  int32_t rotary_dtype;                /* the problem's dtype (default 0) or FLASHT_FP32 */
  int32_t rotary_interleaved;          /* pairs are neighbours if not 0, and otherwise rotary_dim / 2 apart */

  /* For flasht_backward, which also reads out and lse. Each gradient has the shape and dtype of what it belongs to. */
  flasht_tensor d_out;
  const float *d_lse;          /* optional */
  flasht_tensor d_q, d_k, d_v; /* results; must not overlap themselves or anything else */
  flasht_tensor d_bias;        /* optional: float32, and added to, so zero it first; a stride of 0 sums over its axis */
  float *d_sinks;              /* optional result */
  int64_t deterministic;       /* if not 0, the gradients repeat bit for bit; d_bias may then not overlap itself */

  /* FP8, for flasht_forward. K and V may be e4m3 under any q, and q only together with them, on sm_90 or in the
   * blackwell family. Their head dimensions are then multiples of 16. New keys have q's dtype; 16-bit ones are divided
   * by the descales as stored. */
  int32_t q_dtype, kv_dtype; /* the problem's dtype (default 0) or FLASHT_E4M3 */

  /* Optional floats, by which an e4m3 tensor's values are multiplied. They are indexed [batch][block][head],
   * where a block is FLASHT_DESCALE_ROWS rows of a sequence. Strides default to 0: one number for the whole tensor.
   * With a row_stride, a ragged batch's q_length and kv_length are the lengths that they cover, as for a mask. */
  flasht_tensor q_descale, k_descale, v_descale;
  int64_t quantize; /* if not 0, 16-bit q, k and v are turned into e4m3 in the workspace, and attended to as such */

  /* Optional, for training: a byte for each element of out, dense and aligned to 8 bytes. flasht_forward writes there
   * what the rounding of out drops, and flasht_backward reads it. Without it, dQ and dK are less accurate where a row
   * attends almost wholly to one key. It goes with no cache and no FP8. */
  int8_t *out_residual;

  int64_t sm_margin; /* SMs to leave to other work, such as communication; default 0 */

  /* Optional, with a cache: device memory that flasht_plan fills once, for all the layers of a step. Without it each
   * call plans for itself. It is aligned to 16 bytes, and flasht_prepare gives its size. */
  void *plan;
  size_t plan_bytes;

  /* If not 0, a row's bits depend neither on its batch nor on where its prompt was cut. Keys are then never split. */
  int64_t invariant;

  /* If not 0, with a cache: mask covers only a sequence's last keys, one for each of its queries. These are the draft
   * tokens of speculative decoding. The mask is then [batch][head][q_length][q_length]. */
  int64_t draft_mask;

  /* Latent attention (MLA), with a cache and no rotary. */
  int64_t latent;   /* if not 0, V is K's first value_dim columns; v, new_v and v_descale are not read */
  flasht_tensor qv; /* optional: each query's first value_dim columns; q then holds only the others */

  /* mask_mod keeps the scores for which it is true. As under a mask, a ragged batch's q_length and kv_length must then
   * be at least its longest lengths. score_mod gives each new score, after the softcap and before ALiBi and the bias.
   */
  flasht_mod mask_mod, score_mod;
  float *d_tables[FLASHT_MOD_TABLES]; /* optional, for flasht_backward: added to, in the shapes of score_mod's tables */

  /* Masks by position, ALiBi, dropout and mods then act as in the larger attention. Tensors, a mask and a bias among
   * them, hold only the share. For flasht_backward, out, out_residual and lse are those over all the keys. */
  flasht_origin origin;

  /* For flasht_accumulate: floats in the shapes of out and lse. Start running_lse at minus infinity. */
  flasht_tensor running_out;
  float *running_lse;
} flasht_problem;

/* Its strings last as long as the process. */
typedef struct flasht_kernel_info {
  size_t size;            /* the caller sets this to sizeof(flasht_kernel_info) */
  size_t workspace_bytes; /* what the call needs for this problem; may be 0 */
  const char *key;        /* what the kernel computes */
  const char *schedule;   /* how it does so */
  const char *origin;     /* "pack PATH", "cache PATH" or "jit" */
  size_t plan_bytes;      /* what flasht_plan needs; 0 if this kernel takes no plan */
} flasht_kernel_info;

/* For bindings that cannot call flasht_problem_init. `size` is that of the caller's struct. */
FLASHT_API void flasht_problem_init_sized(flasht_problem *problem, size_t size);

/* Sets every field to its default. Always start with this. */
static inline void flasht_problem_init(flasht_problem *problem) { flasht_problem_init_sized(problem, sizeof *problem); }

/* Says whether the problem could run, without compiling anything. Pointers are not read, and those that are required
 * may be NULL; an optional one counts as wanted if it is not NULL. */
FLASHT_API flasht_status flasht_supported(const flasht_problem *problem);

/* Finds or compiles the problem's kernel, and loads it. This is the slow part of a first call: do it ahead of graph
 * capture or a deadline. Pointers are treated as in flasht_supported, and `info` may be NULL. */
FLASHT_API flasht_status flasht_prepare(const flasht_problem *problem, flasht_kernel_info *info);

/* For an engine's start-up: prepares every forward kernel that the problem needs at these sizes or smaller ones. Its
 * batch, lengths, totals and cache_entries count as the largest that will come. `info` then has sizes that serve all
 * those calls, with or without a plan, and the strings of one of the kernels. */
FLASHT_API flasht_status flasht_prepare_up_to(const flasht_problem *problem, flasht_kernel_info *info);

/* Queues a kernel that reads the lengths, checks the pages, and divides the work into the problem's `plan`. Calls
 * may then use that plan if they differ only in their tensors' contents, addresses and strides, and in the scale.
 * They share the page table, which must not change until they end. q, k, v and out may be NULL here. */
FLASHT_API flasht_status flasht_plan(const flasht_problem *problem, void *stream);

/* Queues the problem on `stream` (a cudaStream_t or CUstream; NULL is the default stream), which may be capturing.
 * `workspace` is device memory aligned to 16 bytes, holding anything; calls that may overlap in time need their own. */
FLASHT_API flasht_status flasht_forward(const flasht_problem *problem, void *workspace, size_t workspace_bytes,
                                        void *stream);

/* Queues the gradients of a problem that flasht_forward has run with lse set, as flasht_forward does. It takes no
 * cache and no FP8. Prepare it with pass = FLASHT_BACKWARD; its schedule has fields of its own. */
FLASHT_API flasht_status flasht_backward(const flasht_problem *problem, void *workspace, size_t workspace_bytes,
                                         void *stream);

/* Joins the results of attention over `count` separate sets of keys (1 to FLASHT_MAX_PARTS) into the problem's out and
 * lse. Only those two, the dtype, the device and the sizes of out matter in it. `outs` and `lses` are host arrays of
 * device pointers to the parts, which are laid out as out and lse are, and overlap neither. It needs no workspace. */
FLASHT_API flasht_status flasht_merge(const flasht_problem *problem, const void *const *outs, const float *const *lses,
                                      size_t count, void *stream);

/* Joins the problem's out and lse, and its out_residual if that is set, with its running result. Both then hold the
 * join, the running one in float32, so that rounding errors do not add up over many calls. It needs no workspace. To
 * prepare it, set pass = FLASHT_MERGE and running_out. */
FLASHT_API flasht_status flasht_accumulate(const flasht_problem *problem, void *stream);

/* A sequence with a mistake in its offsets, lengths, indices or pages gets NaN for its results, and its cache is left
 * as it was. This returns FLASHT_ERROR_INVALID if a kernel has found such a mistake since the last check, and then
 * forgets it; flasht_last_error names it, and so does `mistake` unless that is NULL. It only reads host memory and
 * never waits, so it knows of the calls that have finished. One mistake of each kind is kept for each GPU: repeat the
 * check until it returns FLASHT_OK to learn them all. */
FLASHT_API flasht_status flasht_check(flasht_mistake *mistake);

/* Verifies a pack, or every *.pack in a directory, and searches it after those added before. */
FLASHT_API flasht_status flasht_add_pack(const char *path);

/* The same for a pack in memory, which is copied. */
FLASHT_API flasht_status flasht_add_pack_bytes(const void *data, size_t size);

/* The cause of this thread's latest failure, and its remedy. Valid until the thread's next failure. */
FLASHT_API const char *flasht_last_error(void);

FLASHT_API const char *flasht_status_name(flasht_status status);

/* Of the library, which may be later than FLASHT_VERSION. */
FLASHT_API const char *flasht_version(void);

#ifdef __cplusplus
}
#endif

#endif
