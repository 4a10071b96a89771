#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "cli/commands.h"
#include "runtime/device.h"
#include "runtime/driver.h"
#include "runtime/flasht.h"
#include "runtime/jit.h"
#include "runtime/packs.h"
#include "runtime/recording.h"
#include "runtime/settings.h"

#if FLASHT_JIT
#include "generator/nvrtc.h"
#include "generator/render.h"
#include "generator/templates.h"
#include "generator/tuning.h"
#endif

#define REPORT(topic, format, ...) printf("%-10s " format "\n", topic, __VA_ARGS__)

static int packs_seen;

static bool report_problem(const char *topic, const ft_error *error) {
  REPORT(topic, "PROBLEM: %s", error->message);
  return false;
}

// The planner knows which chips have kernels. Lacking a way to compile is reported elsewhere.
static bool report_gpu(int ordinal) {
  ft_error error;
  const ft_device *device = ft_choose_device(ordinal, NULL, &error);
  if (!device) return report_problem("GPU", &error);
  char name[128] = "";
  ft_cuda.cuDeviceGetName(name, sizeof name, ordinal);
  REPORT("GPU", "%d: %s, sm_%d, %d SMs", ordinal, name, device->arch, device->sm_count);
  const ft_key probe = {.arch = device->arch, .dtype = FT_FP16, .head_dim = 64, .value_dim = 64};
  if (!ft_can_compile(&probe, "start=derived", &error) && error.kind == FT_UNSUPPORTED)
    return report_problem("GPU", &error);
  if (device->arch != 90)
    REPORT("GPU",
           "%d runs the ampere family (mma.sync), whose only hardware so far is the H100: check with `flasht run`",
           ordinal);
  if (ft_can_compile(&probe, "family=blackwell", &error))
    REPORT("GPU",
           "%d can run the blackwell family, which has never run on hardware: `flasht tune` checks it and turns it on",
           ordinal);
  return true;
}

static bool report_driver_and_gpus(void) {
  ft_error error;
  if (!ft_load_driver(&error)) {
    report_problem("driver", &error);
    REPORT("GPU", "%s", "none usable; `flasht emit`, `pack` and `inspect` need none");
    return false;
  }
  REPORT("driver", "supports CUDA %d.%d", ft_cuda.version / 1000, ft_cuda.version % 1000 / 10);
  bool any_usable = report_gpu(0);
  for (int i = 1; i < ft_cuda.device_count; i++) any_usable |= report_gpu(i);
  return any_usable;
}

static void report_pack(const ft_pack *pack) {
  packs_seen++;
  REPORT("packs", "%s: %u kernels", pack->name, pack->entry_count);
}

static bool report_packs(void) {
  ft_error error;
  if (!ft_list_packs(report_pack, &error)) return report_problem("packs", &error);
  if (!packs_seen) REPORT("packs", "%s", "none; to start without compiling, run `flasht pack` and set FLASHT_PACKS");
  return true;
}

static bool report_recording(const char *path) {
  ft_error error;
  if (*path && !ft_can_record(path, &error)) return report_problem("recording", &error);
  if (*path) REPORT("recording", "into %s, by FLASHT_RECORD", path);
  return true;
}

#if FLASHT_JIT
static bool count_entry(const char *path, void *count, ft_error *error) {
  (void)error;
  *(int *)count += ft_ends_with(path, ".pack");
  return true;
}

static void report_cache(const char *directory) {
  static const char REMEDY[] = "every process will compile again; set FLASHT_CACHE_DIR to a writable directory";
  ft_error error;
  int count = 0;
  if (!*directory) REPORT("cache", "none, as HOME is not set: %s", REMEDY);
  else if (!ft_make_directories(directory, &error) || !ft_list_directory(directory, count_entry, &count, &error))
    REPORT("cache", "%s: %s", error.message, REMEDY);
  else if (access(directory, W_OK) != 0) REPORT("cache", "%s: %d kernels, read-only: %s", directory, count, REMEDY);
  else REPORT("cache", "%s: %d kernels", directory, count);
}

// A row's fields mean something only to the planner.
static bool report_tuning(void) {
  ft_error error;
  const ft_tuning *tuning = ft_get_tuning(&error);
  if (!tuning) return report_problem("tuning", &error);
  const ft_tuning_table *own = &tuning->tables[0];
  for (size_t i = 0; i < own->rows.count; i++) {
    const ft_request *row = &own->rows.at[i];
    char family[64];
    snprintf(family, sizeof family, "%.*s", (int)strcspn(ft_family_of(row), " "), ft_family_of(row));
    if (ft_check_plan(&row->key, family, &error)) continue;
    if (!strstr(error.message, ", line "))
      ft_set_error(&error, error.kind, "%s, line %d: %s", own->name, row->line, error.message);
    return report_problem("tuning", &error);
  }
  for (const ft_tuning_table *table = own; table < own + FT_COUNT(tuning->tables); table++)
    if (table->name) REPORT("tuning", "%s: %zu rows", table->name, table->rows.count);
  return true;
}

static bool report_compiler(const ft_settings *settings) {
  ft_error error;
  const ft_templates *templates = ft_get_templates(&error);
  if (templates)
    REPORT("templates", "%s, %s", templates->directory ? templates->directory : "built in", templates->digest);
  else report_problem("templates", &error);
  const bool can_plan = templates && report_tuning();
  report_cache(settings->cache_directory);
  const ft_nvrtc *nvrtc = ft_get_nvrtc(&error);
  if (!nvrtc) return report_problem("NVRTC", &error);
  REPORT("NVRTC", "%s at %s%s", nvrtc->version, nvrtc->path, settings->jit ? "" : " (FLASHT_JIT=0 forbids using it)");
  if (ft_cuda.version == 0 || nvrtc->major <= ft_cuda.version / 1000) return can_plan && settings->jit;
  REPORT("NVRTC", "PROBLEM: %s", "the driver is too old for its output; upgrade the driver, or set FLASHT_NVRTC");
  return false;
}
#else
static bool report_compiler(const ft_settings *settings) {
  (void)settings;
  REPORT("NVRTC", "%s", "not used, and neither is the cache: this build is pack-only");
  return false;
}
#endif

bool command_doctor(const options *given, ft_error *error) {
  (void)given;
  REPORT("FlashT", "%s", flasht_version());
  const ft_settings *settings = ft_get_settings(error);
  if (!settings) return false;
  if (settings->plain) REPORT("schedules", "%s", "rolled back to the plain ones, by FLASHT_PLAIN");
  const bool has_gpu = report_driver_and_gpus();
  const bool packs_ok = report_packs();
  const bool can_record = report_recording(settings->record);
  const bool can_compile = report_compiler(settings);
  if (!has_gpu || !packs_ok || !can_record)
    return FT_FAIL(error, FT_DRIVER, "attention cannot run here until the above is mended");
  if (!can_compile && !packs_seen) return FT_FAIL(error, FT_NO_KERNEL, "there is no pack, and no way to compile");
  printf("\nReady%s.\n", can_compile ? "" : " for the kernels in these packs");
  return true;
}
