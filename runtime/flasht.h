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

#define FLASHT_VERSION "0.1.0"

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

enum flasht_dtype { FLASHT_FP16 = 1, FLASHT_BF16 = 2 };

enum flasht_causal {
  FLASHT_CAUSAL_NONE = 0,
  FLASHT_CAUSAL_BOTTOM_RIGHT = 1, /* row i sees keys j <= i + kv_length - q_length, as in FlashAttention */
  FLASHT_CAUSAL_TOP_LEFT = 2      /* row i sees keys j <= i, as in PyTorch's is_causal */
};

/* What flasht_problem_init puts in the fields that have a default. */
#define FLASHT_AUTO INT64_MIN
#define FLASHT_AUTO_SCALE 1e300

/* Device memory indexed [batch][row][head][column], with contiguous columns. Strides count elements, and default to
 * those of a dense array in that order. The address and each stride must be a multiple of 16 bytes; an input's strides
 * may be 0. This struct never grows. */
typedef struct flasht_tensor {
  void *data;
  int64_t batch_stride, row_stride, head_stride;
} flasht_tensor;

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
  int64_t kv_length; /* default: q_length */
  int64_t head_dim;  /* of q and k: a multiple of 8, up to 256 */
  int64_t value_dim; /* of v and out, likewise; default: head_dim */
  double scale;      /* any value that is finite as a float; default: 1 / sqrt(head_dim) */

  flasht_tensor q, k, v;
  flasht_tensor out; /* must not overlap itself or the inputs */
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
   * q_length and kv_length are typical or longest lengths, and only guide the choice of kernel. */
  const int32_t *cu_seqlens_q, *cu_seqlens_k; /* on the device: batch + 1 ascending offsets */
  const int32_t *seqused_q, *seqused_k; /* optional, on the device: each sequence uses only this many of its rows */
  int64_t total_q, total_k;             /* the tensors' rows */
} flasht_problem;

/* Its strings last as long as the process. */
typedef struct flasht_kernel_info {
  size_t size;            /* the caller sets this to sizeof(flasht_kernel_info) */
  size_t workspace_bytes; /* what flasht_forward needs for this problem; may be 0 */
  const char *key;        /* what the kernel computes */
  const char *schedule;   /* how it does so */
  const char *origin;     /* "pack PATH", "cache PATH" or "jit" */
} flasht_kernel_info;

/* For bindings that cannot call flasht_problem_init. `size` is that of the caller's struct. */
FLASHT_API void flasht_problem_init_sized(flasht_problem *problem, size_t size);

/* Sets every field to its default. Always start with this. */
static inline void flasht_problem_init(flasht_problem *problem) { flasht_problem_init_sized(problem, sizeof *problem); }

/* Says whether flasht_forward could run the problem, without compiling anything. The tensors' pointers may be
 * NULL; alibi_slopes, sinks and cu_seqlens count as wanted if they are not NULL, and are not read. */
FLASHT_API flasht_status flasht_supported(const flasht_problem *problem);

/* Finds or compiles the problem's kernel, and loads it. This is the slow part of a first call: do it ahead of graph
 * capture or a deadline. Pointers are treated as in flasht_supported, and `info` may be NULL. */
FLASHT_API flasht_status flasht_prepare(const flasht_problem *problem, flasht_kernel_info *info);

/* Queues the problem on `stream` (a cudaStream_t or CUstream; NULL is the default stream), which may be capturing.
 * `workspace` is device memory aligned to 16 bytes, holding anything; calls that may overlap in time need their own. */
FLASHT_API flasht_status flasht_forward(const flasht_problem *problem, void *workspace, size_t workspace_bytes,
                                        void *stream);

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
