#include <elf.h>
#include <stdlib.h>
#include <string.h>
#include <zstd.h>

#include "generator/hash.h"
#include "generator/pack.h"

const char *const ft_tag_names[FT_TAG_COUNT] = {"key",      "overrides", "schedule", "record",   "templates",
                                                "compiler", "resources", "mask_mod", "score_mod"};

// Reading past the end gives zeros and empty texts, and sets `overrun`.
typedef struct {
  const char *at, *end;
  bool overrun;
} cursor;

static const char *take(cursor *from, uint64_t size) {
  from->overrun |= size > (uint64_t)(from->end - from->at);
  if (from->overrun) return NULL;
  from->at += size;
  return from->at - size;
}

static uint64_t take_number(cursor *from, size_t size) {
  const char *bytes = take(from, size);
  uint64_t number = 0;
  for (size_t i = 0; bytes && i < size; i++) number |= (uint64_t)(unsigned char)bytes[i] << 8 * i;
  return number;
}

static const char *take_text(cursor *from) {
  const char *text = take(from, strnlen(from->at, (size_t)(from->end - from->at)) + 1);
  return text ? text : "";
}

static bool damaged(const ft_pack *pack, const char *what, ft_error *error) {
  return FT_FAIL(error, FT_PACK, "pack %s is damaged (%s): copy it again, or rebuild it with `flasht pack`", pack->name,
                 what);
}

uint64_t ft_index_checksum(const char *file, size_t index_bytes) {
  return ft_hash(file + FT_PACK_HEADER_BYTES, index_bytes, ft_hash(file, FT_PACK_CHECKSUM_AT, 0));
}

int ft_compare_entries(const void *a, const void *b) {
  const ft_entry *first = a, *second = b;
  const int by_key = strcmp(first->text[FT_KEY], second->text[FT_KEY]);
  return by_key ? by_key : strcmp(first->text[FT_OVERRIDES], second->text[FT_OVERRIDES]);
}

static bool read_cubins(ft_pack *pack, cursor *index, cursor *body, ft_error *error) {
  for (uint32_t i = 0; i < pack->cubin_count; i++) {
    ft_stored_cubin *cubin = &pack->cubins[i];
    cubin->compressed_size = (uint32_t)take_number(index, 4);
    cubin->size = (uint32_t)take_number(index, 4);
    const uint64_t checksum = take_number(index, 8);
    cubin->compressed = take(body, cubin->compressed_size);
    if (!cubin->compressed || cubin->size > FT_MAX_CUBIN_BYTES) return damaged(pack, "a kernel's size is wrong", error);
    if (ft_hash(cubin->compressed, cubin->compressed_size, 0) != checksum)
      return damaged(pack, "a kernel fails its checksum", error);
  }
  return body->at == body->end || damaged(pack, "it has bytes after the last kernel", error);
}

static void read_entry(cursor *index, ft_entry *entry) {
  for (int tag = 0; tag < FT_TAG_COUNT; tag++) entry->text[tag] = "";
  entry->cubin = (uint32_t)take_number(index, 4);
  for (const char *name = take_text(index); *name; name = take_text(index)) {
    const char *value = take_text(index);
    for (int tag = 0; tag < FT_TAG_COUNT; tag++)
      if (strcmp(name, ft_tag_names[tag]) == 0) entry->text[tag] = value;
  }
}

static bool read_entries(ft_pack *pack, cursor *index, ft_error *error) {
  for (uint32_t i = 0; i < pack->entry_count; i++) {
    ft_entry *entry = &pack->entries[i];
    read_entry(index, entry);
    if (index->overrun || entry->cubin >= pack->cubin_count || (i > 0 && ft_compare_entries(entry - 1, entry) > 0))
      return damaged(pack, "its index is malformed", error);
  }
  return index->at == index->end || damaged(pack, "its index is malformed", error);
}

static bool parse(ft_pack *pack, ft_error *error) {
  const size_t size = pack->file.size, magic_size = strlen(FT_PACK_MAGIC);
  cursor body = {pack->file.data, pack->file.data + size, false};
  if (memcmp(body.at, FT_PACK_MAGIC, size < magic_size ? size : magic_size) != 0)
    return FT_FAIL(error, FT_PACK, "%s is not a FlashT pack: make one with `flasht pack`", pack->name);
  take(&body, magic_size);
  const uint32_t version = (uint32_t)take_number(&body, 4);
  const uint32_t entry_count = (uint32_t)take_number(&body, 4), cubin_count = (uint32_t)take_number(&body, 4);
  const uint64_t index_bytes = take_number(&body, 4), file_bytes = take_number(&body, 8);
  const uint64_t checksum = take_number(&body, 8);
  if (!body.overrun && version != FT_PACK_VERSION)
    return FT_FAIL(error, FT_PACK, "pack %s has format version %u, and this FlashT reads %d: upgrade, or rebuild it",
                   pack->name, version, FT_PACK_VERSION);
  if (body.overrun || size < file_bytes)
    return FT_FAIL(error, FT_PACK, "pack %s is truncated at %zu bytes: copy it again, or rebuild it with `flasht pack`",
                   pack->name, size);

  const char *index_start = take(&body, index_bytes);
  if (!index_start || ft_index_checksum(pack->file.data, index_bytes) != checksum)
    return damaged(pack, "its index fails its checksum", error);
  if (entry_count > index_bytes / 5 || cubin_count > index_bytes / 16)
    return damaged(pack, "its index is malformed", error);
  pack->entries = calloc(entry_count + 1, sizeof *pack->entries);
  pack->cubins = calloc(cubin_count + 1, sizeof *pack->cubins);
  if (!pack->entries || !pack->cubins) return FT_OUT_OF_MEMORY(error);
  pack->entry_count = entry_count;
  pack->cubin_count = cubin_count;
  cursor index = {index_start, body.at, false};
  return read_cubins(pack, &index, &body, error) && read_entries(pack, &index, error);
}

bool ft_open_pack(ft_bytes file, const char *name, ft_pack *pack, ft_error *error) {
  *pack = (ft_pack){.name = strdup(name), .file = file};
  if (pack->name ? parse(pack, error) : FT_OUT_OF_MEMORY(error)) return true;
  ft_close_pack(pack);
  return false;
}

bool ft_read_pack(const char *path, ft_pack *pack, ft_error *error) {
  ft_bytes file;
  *pack = (ft_pack){0};
  if (!ft_read_file(path, FT_PACK_MAX_BYTES, &file, error))
    return FT_FAIL(error, FT_PACK, "%s; check the path, or make the pack with `flasht pack`", error->message);
  return ft_open_pack(file, path, pack, error);
}

void ft_close_pack(ft_pack *pack) {
  free(pack->name);
  free(pack->file.data);
  free(pack->entries);
  free(pack->cubins);
  *pack = (ft_pack){0};
}

uint32_t ft_seek_key(const ft_pack *pack, const char *key) {
  uint32_t low = 0, high = pack->entry_count;
  while (low < high) {
    const uint32_t middle = low + (high - low) / 2;
    if (strcmp(pack->entries[middle].text[FT_KEY], key) < 0) low = middle + 1;
    else high = middle;
  }
  return low;
}

static bool spans_fit(uint64_t offset, uint64_t length, size_t size) {
  return offset <= size && length <= size - offset;
}

// The driver takes no length, and believes whatever offsets the ELF file holds.
static bool is_whole_elf(ft_bytes cubin) {
  Elf64_Ehdr header;
  if (cubin.size < sizeof header || memcmp(cubin.data, ELFMAG, SELFMAG) != 0) return false;
  memcpy(&header, cubin.data, sizeof header);
  if (!spans_fit(header.e_phoff, header.e_phnum * sizeof(Elf64_Phdr), cubin.size) ||
      !spans_fit(header.e_shoff, header.e_shnum * sizeof(Elf64_Shdr), cubin.size))
    return false;
  for (size_t i = 0; i < header.e_shnum; i++) {
    Elf64_Shdr section;
    memcpy(&section, cubin.data + header.e_shoff + i * sizeof section, sizeof section);
    if (section.sh_type != SHT_NOBITS && !spans_fit(section.sh_offset, section.sh_size, cubin.size)) return false;
  }
  return true;
}

// The driver reads it up to its NUL.
static bool is_ptx(ft_bytes code) { return code.size > 2 && code.data[0] == '/' && code.data[code.size - 1] == '\0'; }

bool ft_unpack_cubin(const ft_pack *pack, const ft_entry *entry, ft_bytes *cubin, ft_error *error) {
  const ft_stored_cubin *stored = &pack->cubins[entry->cubin];
  *cubin = (ft_bytes){malloc(stored->size + 1), stored->size};
  if (!cubin->data) return FT_OUT_OF_MEMORY(error);
  if (ZSTD_decompress(cubin->data, cubin->size, stored->compressed, stored->compressed_size) == cubin->size &&
      (is_whole_elf(*cubin) || is_ptx(*cubin)))
    return true;
  free(cubin->data);
  *cubin = (ft_bytes){0};
  return damaged(pack, "a kernel does not unpack to a cubin", error);
}
