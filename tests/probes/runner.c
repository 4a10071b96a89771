#include "tests/probes/runner.h"

#include <stdio.h>

#include "generator/nvrtc.h"

static ft_bytes compiled_probes(void) {
  static ft_bytes cubin;
  ft_error error;
  ft_bytes source;
  ft_resources resources;
  if (cubin.data) return cubin;
  ASSERT_OK(ft_read_file(PROBES_SOURCE, 1 << 20, &source, &error));
  ASSERT_OK(ft_nvrtc_compile(source.data, "sm_90a", &cubin, &resources, &error));
  free(source.data);
  return cubin;
}

static const ft_kernel *load_probe(const ft_device *device, const char *name, int threads) {
  static ft_kernel kernels[32];  // they stay loaded, as the runtime's own do
  static size_t count;
  char record[512];
  snprintf(record, sizeof record,
           "map tensor=q columns=64 rows=16 swizzle=128\nmap tensor=out columns=64 rows=16 swizzle=128\n"
           "launch entry=%s grid=persistent block_m=64 threads=%d shared=32768",
           name, threads);
  ft_entry entry = {{name, "", "", record, "", "", ""}, 0};
  const ft_bytes cubin = compiled_probes();
  ft_error error;
  ft_bytes file;
  ft_pack pack;
  assert_in_range(count, 0, FT_COUNT(kernels) - 1);
  ASSERT_OK(ft_encode_pack(&entry, 1, &cubin, 1, &file, &error) && ft_open_pack(file, "probes", &pack, &error));
  ASSERT_OK(ft_load_kernel(device, &pack, &pack.entries[0], "pack", &kernels[count], &error));
  ft_close_pack(&pack);
  return &kernels[count++];
}

bool run_probe(const char *entry, int threads, probe_result *result, ft_error *error) {
  flasht_problem problem = usual_problem(40, 40);
  problem.batch = 2;
  problem.heads = 3;
  problem.head_dim = 72;
  workload work = make_workload(problem, 0);
  const ft_device *device = open_gpu(FLASHT_AUTO, error);
  assert_int_equal(gpu.cuMemAlloc(&work.workspace, sizeof result->log), 0);
  assert_int_equal(gpu.cuMemsetD8(work.workspace, 0xff, sizeof result->log), 0);
  assert_int_equal(gpu.cuMemsetD8(work.problem.out.data, 0xff, sizeof result->out), 0);
  assert_int_equal(gpu.cuMemcpyHtoD(work.problem.q.data, work.host[FT_Q], sizeof result->out), 0);

  work.kernels[FLASHT_FORWARD] = load_probe(device, entry, threads);
  work.device.sm_count = 1;
  const bool ok = launch_workload(&work, error) && await_gpu(error);
  if (ok) {
    assert_int_equal(gpu.cuMemcpyDtoH(result->log, work.workspace, sizeof result->log), 0);
    assert_int_equal(gpu.cuMemcpyDtoH(result->out, work.problem.out.data, sizeof result->out), 0);
  }
  free_workload(&work);
  return ok;
}
