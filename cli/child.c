#include "cli/child.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "runtime/device.h"
#include "runtime/driver.h"
#include "runtime/flasht.h"

void *shared_memory(size_t size, ft_error *error) {
  void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory != MAP_FAILED) return memory;
  ft_set_error(error, FT_SYSTEM, "out of host memory");
  return NULL;
}

pid_t start_child(ft_error *report) {
  ft_set_error(report, FT_SYSTEM, "the process that uses the GPU was killed");
  signal(SIGCHLD, SIG_DFL);
  fflush(NULL);
  const pid_t child = fork();
  if (child == 0) prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (child < 0) ft_set_error(report, FT_SYSTEM, "cannot start a process: %s", strerror(errno));
  return child;
}

static bool read_identity(gpu_identity *identity, ft_error *error) {
  const ft_device *device = ft_choose_device(FLASHT_AUTO, NULL, error);
  if (!device) return false;
  identity->arch = device->arch;
  for (int i = 0; i < ft_cuda.device_count; i++) {
    const ft_device *other = ft_choose_device(i, NULL, error);
    if (!other || !add_value(&identity->every_arch, other->arch, error)) return false;
  }
  return ft_check_cuda(ft_cuda.cuDeviceGetName(identity->name, sizeof identity->name - 1, device->ordinal),
                       "name the GPU", error);
}

bool identify_gpu(gpu_identity *identity, ft_error *error) {
  struct {
    gpu_identity identity;
    ft_error error;
  } *shared = shared_memory(sizeof *shared, error);
  if (!shared) return false;
  const pid_t child = start_child(&shared->error);
  if (child == 0) _exit(!read_identity(&shared->identity, &shared->error));
  int status = 1;
  if (child > 0) waitpid(child, &status, 0);
  *identity = shared->identity;
  *error = shared->error;
  munmap(shared, sizeof *shared);
  return status == 0;
}
