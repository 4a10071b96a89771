// Compiled kernels kept between processes, each as a pack of one. Its troubles are logged and never fail a call.
#ifndef FLASHT_DISK_CACHE_H
#define FLASHT_DISK_CACHE_H

#include "generator/key.h"
#include "generator/pack.h"

bool ft_read_cache(const ft_key *key, const char *overrides, ft_pack *pack);
void ft_write_cache(const ft_key *key, const char *overrides, ft_bytes file);

#endif
