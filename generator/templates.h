// The template files in force: those built in, or those under FLASHT_TEMPLATES.
#ifndef FLASHT_TEMPLATES_H
#define FLASHT_TEMPLATES_H

#include <stddef.h>

#include "generator/error.h"

typedef struct {
  const char *name;  // relative to the templates' root
  const char *text;
  size_t size;
} ft_template;

typedef struct {
  const ft_template *files;
  size_t count;
  const char *directory;  // NULL when built in
  char digest[17];        // of all names and contents
} ft_templates;

// Read once, so that a process's kernels all match the digest.
const ft_templates *ft_get_templates(ft_error *error);

const ft_template *ft_find_template(const ft_templates *templates, const char *name);

// Written by cmake/EmbedFiles.cmake. The second has one file.
extern const ft_template ft_embedded_templates[], ft_embedded_tuning[];
extern const size_t ft_embedded_templates_count, ft_embedded_tuning_count;

#endif
