// Causal attention from C. With q = 0 every key weighs the same, so row i is the mean of v[0..i].
#include <flasht.h>

#include "gpu.h"

enum { LENGTH = 4, HEAD_DIM = 64 };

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
    for (int column = 0; column < HEAD_DIM; column++) v[row][column] = to_bf16((float)row);
  open_gpu();
  problem.q.data = problem.k.data = on_gpu(zeros, sizeof zeros);
  problem.v.data = on_gpu(v, sizeof v);
  problem.out.data = on_gpu(NULL, sizeof out);
  void *workspace = on_gpu(NULL, info.workspace_bytes);

  require(flasht_forward(&problem, workspace, info.workspace_bytes, NULL) == FLASHT_OK, flasht_last_error());

  require(cuda.download(out, problem.out.data, sizeof out) == 0, "cannot copy from the GPU");
  for (int row = 0; row < LENGTH; row++) printf("row %d: %g\n", row, from_bf16(out[row][0]));
  return 0;
}
