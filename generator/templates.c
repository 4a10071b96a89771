#include "generator/templates.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "generator/files.h"
#include "generator/hash.h"

enum { MAX_FILES = 512, MAX_FILE_BYTES = 1 << 20 };

static ft_templates in_force;
static ft_template edited_files[MAX_FILES];
static ft_error load_error;

static bool add_path(const char *path, void *context, ft_error *error) {
  if (ft_is_directory(path)) return ft_list_directory(path, add_path, context, error);
  if (!ft_ends_with(path, ".lua") && !ft_ends_with(path, ".cu") && !ft_ends_with(path, ".in")) return true;
  if (in_force.count == MAX_FILES) return FT_FAIL(error, FT_INVALID, "it holds over %d templates", MAX_FILES);
  ft_bytes contents;
  if (!ft_read_file(path, MAX_FILE_BYTES, &contents, error)) return false;
  const char *name = strdup(path + strlen(in_force.directory) + 1);
  edited_files[in_force.count++] = (ft_template){name, contents.data, contents.size};
  return name || FT_OUT_OF_MEMORY(error);
}

static bool load_directory(const char *directory, ft_error *error) {
  in_force = (ft_templates){.files = edited_files, .directory = strdup(directory)};
  if (!in_force.directory) return FT_OUT_OF_MEMORY(error);
  return ft_list_directory(directory, add_path, NULL, error) &&
         (ft_find_template(&in_force, "init.lua") || FT_FAIL(error, FT_INVALID, "%s has no init.lua", directory));
}

static void load_templates(void) {
  const char *directory = ft_environment("FLASHT_TEMPLATES");
  if (!directory) {
    in_force = (ft_templates){.files = ft_embedded_templates, .count = ft_embedded_templates_count};
  } else if (!load_directory(directory, &load_error)) {
    ft_set_error(&load_error, FT_COMPILE, "FLASHT_TEMPLATES: %s; point it at a copy of templates/, or unset it",
                 load_error.message);
    return;
  }
  uint64_t digest = 0;  // a sum, so that the order of the files does not matter
  for (size_t i = 0; i < in_force.count; i++) {
    const ft_template *file = &in_force.files[i];
    digest += ft_hash(file->text, file->size, ft_hash_text(file->name, 0));
  }
  snprintf(in_force.digest, sizeof in_force.digest, "%016" PRIx64, digest);
}

const ft_templates *ft_get_templates(ft_error *error) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, load_templates);
  if (load_error.kind == FT_OK) return &in_force;
  *error = load_error;
  return NULL;
}

const ft_template *ft_find_template(const ft_templates *templates, const char *name) {
  for (size_t i = 0; i < templates->count; i++)
    if (strcmp(templates->files[i].name, name) == 0) return &templates->files[i];
  return NULL;
}
