// Causal attention from C. With q = 0 every key weighs the same, so row i is the mean of v[0..i].
//
// An engine has its own way to allocate and copy, such as cudaMalloc. This program borrows the driver's at run time,
// so that it builds with no CUDA toolkit.
#include <dlfcn.h>
#include <flasht.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LENGTH = 4, HEAD_DIM = 64 };

static struct {
  int (*retain_context)(void **context, int device);
  int (*set_context)(void *context);
  int (*allocate)(void **memory, size_t size);
  int (*upload)(void *to, const void *from, size_t size);
  int (*download)(void *to, const void *from, size_t size);
} cuda;

static void require(int ok, const char *message) {
  if (ok) return;
  fprintf(stderr, "%s\n", message);
  exit(1);
}

static void borrow(void *function, const char *name) {
  const char *chosen = getenv("FLASHT_DRIVER");
  void *driver = dlopen(chosen && *chosen ? chosen : "libcuda.so.1", RTLD_LAZY);
  void *address = driver ? dlsym(driver, name) : NULL;
  require(address != NULL, name);
  memcpy(function, &address, sizeof address);
}

static void open_gpu(void) {
  void *context = NULL;
  borrow(&cuda.retain_context, "cuDevicePrimaryCtxRetain");
  borrow(&cuda.set_context, "cuCtxSetCurrent");
  borrow(&cuda.allocate, "cuMemAlloc_v2");
  borrow(&cuda.upload, "cuMemcpyHtoD_v2");
  borrow(&cuda.download, "cuMemcpyDtoH_v2");
  require(cuda.retain_context(&context, 0) == 0 && cuda.set_context(context) == 0, "cannot open the GPU");
}

static void *on_gpu(const void *data, size_t size) {
  void *memory = NULL;
  require(size == 0 || cuda.allocate(&memory, size) == 0, "out of GPU memory");
  require(!data || cuda.upload(memory, data, size) == 0, "cannot copy to the GPU");
  return memory;
}

// bf16 is the upper half of a float.
typedef union {
  float value;
  uint32_t bits;
} float_bits;

int main(void) {
  flasht_problem problem;
  flasht_problem_init(&problem);
  problem.dtype = FLASHT_BF16;
  problem.causal = FLASHT_CAUSAL_BOTTOM_RIGHT;
  problem.batch = 1;
  problem.heads = 1;
  problem.q_length = LENGTH;
  problem.head_dim = HEAD_DIM;

  flasht_kernel_info info = {.size = sizeof info};
  require(flasht_prepare(&problem, &info) == FLASHT_OK, flasht_last_error());
  printf("%s, from %s\n", info.key, info.origin);

  uint16_t zeros[LENGTH][HEAD_DIM] = {{0}}, v[LENGTH][HEAD_DIM], out[LENGTH][HEAD_DIM];
  for (int row = 0; row < LENGTH; row++)
    for (int column = 0; column < HEAD_DIM; column++) v[row][column] = (uint16_t)((float_bits){(float)row}.bits >> 16);
  open_gpu();
  problem.q.data = problem.k.data = on_gpu(zeros, sizeof zeros);
  problem.v.data = on_gpu(v, sizeof v);
  problem.out.data = on_gpu(NULL, sizeof out);
  void *workspace = on_gpu(NULL, info.workspace_bytes);

  require(flasht_forward(&problem, workspace, info.workspace_bytes, NULL) == FLASHT_OK, flasht_last_error());

  require(cuda.download(out, problem.out.data, sizeof out) == 0, "cannot copy from the GPU");
  for (int row = 0; row < LENGTH; row++)
    printf("row %d: %g\n", row, (float_bits){.bits = (uint32_t)out[row][0] << 16}.value);
  return 0;
}
