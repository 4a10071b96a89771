#include <stdlib.h>
#include <string.h>
#include <zstd.h>

#include "generator/hash.h"
#include "generator/pack.h"

enum { COMPRESSION_LEVEL = 15, CUBIN_ROW_BYTES = 16 };

static char *put_number(char *at, uint64_t number, size_t size) {
  for (size_t i = 0; i < size; i++) at[i] = (char)(number >> 8 * i);
  return at + size;
}

static char *put_text(char *at, const char *text) { return stpcpy(at, text) + 1; }

static size_t entry_bytes(const ft_entry *entry) {
  size_t size = 4 + 1;
  for (int tag = 0; tag < FT_TAG_COUNT; tag++)
    if (entry->text[tag]) size += strlen(ft_tag_names[tag]) + 1 + strlen(entry->text[tag]) + 1;
  return size;
}

static char *put_entry(char *at, const ft_entry *entry) {
  at = put_number(at, entry->cubin, 4);
  for (int tag = 0; tag < FT_TAG_COUNT; tag++)
    if (entry->text[tag]) at = put_text(put_text(at, ft_tag_names[tag]), entry->text[tag]);
  return put_text(at, "");
}

bool ft_encode_pack(ft_entry *entries, uint32_t entry_count, const ft_bytes *cubins, uint32_t cubin_count,
                    ft_bytes *file, ft_error *error) {
  qsort(entries, entry_count, sizeof *entries, ft_compare_entries);
  size_t index_bytes = (size_t)cubin_count * CUBIN_ROW_BYTES, body_bound = 0;
  for (uint32_t i = 0; i < entry_count; i++) index_bytes += entry_bytes(&entries[i]);
  for (uint32_t i = 0; i < cubin_count; i++) body_bound += ZSTD_compressBound(cubins[i].size);
  char *data = malloc(FT_PACK_HEADER_BYTES + index_bytes + body_bound);
  if (!data) return FT_OUT_OF_MEMORY(error);

  char *index = data + FT_PACK_HEADER_BYTES, *body = index + index_bytes;
  for (uint32_t i = 0; i < cubin_count; i++) {
    const ft_bytes cubin = cubins[i];
    const size_t size = ZSTD_compress(body, ZSTD_compressBound(cubin.size), cubin.data, cubin.size, COMPRESSION_LEVEL);
    if (ZSTD_isError(size) || (size_t)(body - data) + size > FT_PACK_MAX_BYTES) {
      free(data);
      return FT_FAIL(error, FT_SYSTEM, "cannot make the pack: %s",
                     ZSTD_isError(size) ? ZSTD_getErrorName(size) : "it would be over 2,000 MiB; make several");
    }
    index = put_number(put_number(put_number(index, size, 4), cubin.size, 4), ft_hash(body, size, 0), 8);
    body += size;
  }
  for (uint32_t i = 0; i < entry_count; i++) index = put_entry(index, &entries[i]);

  *file = (ft_bytes){data, (size_t)(body - data)};
  char *header = mempcpy(data, FT_PACK_MAGIC, strlen(FT_PACK_MAGIC));
  header = put_number(put_number(put_number(header, FT_PACK_VERSION, 4), entry_count, 4), cubin_count, 4);
  header = put_number(put_number(header, index_bytes, 4), file->size, 8);
  put_number(header, ft_index_checksum(data, index_bytes), 8);
  return true;
}
