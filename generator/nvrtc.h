// NVRTC, loaded at run time.
#ifndef FLASHT_NVRTC_H
#define FLASHT_NVRTC_H

#include <limits.h>

#include "generator/files.h"

// Every option but the target.
#define FT_NVRTC_OPTIONS "--std=c++17", "--ptxas-options=-v"

typedef struct {
  char version[32];  // such as "nvrtc-13.0"
  int major;
  char path[PATH_MAX];
} ft_nvrtc;

// What ptxas reported, over all of a cubin's entry points.
typedef struct {
  int registers, spill_bytes;
  bool serialized;  // it made the wgmma instructions synchronous
} ft_resources;

// Makes the search prefer an NVRTC whose output this driver can load. It must come before the first ft_get_nvrtc.
void ft_suit_nvrtc_to_driver(int cuda_version);

// Loading takes tens of milliseconds, and happens once.
const ft_nvrtc *ft_get_nvrtc(ft_error *error);

// Whether the process has NVRTC in memory already, so that ft_get_nvrtc is quick.
bool ft_nvrtc_is_resident(void);

// For a target that is newer than this NVRTC, the result is a compatible cubin, or else PTX for the driver to finish.
bool ft_nvrtc_compile(const char *source, const char *target, ft_bytes *cubin, ft_resources *resources,
                      ft_error *error);

#endif
