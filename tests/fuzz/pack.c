// Reads a pack as it is, and again with its checksums mended, since few changes would otherwise get past them.
#include "generator/pack.h"

#include "generator/hash.h"
#include "runtime/record.h"
#include "tests/fuzz/harness.h"

enum { CUBIN_COUNT_AT = 16, INDEX_BYTES_AT = 20, FILE_BYTES_AT = 24, CUBIN_ROW_BYTES = 16 };

static size_t word_at(ft_bytes file, size_t at) {
  uint32_t word = 0;
  memcpy(&word, file.data + at, sizeof word);
  return word;
}

static void put_at(ft_bytes file, size_t at, uint64_t value) { memcpy(file.data + at, &value, sizeof value); }

static ft_bytes mended(ft_bytes input) {
  const ft_bytes file = copy_of(input.data, input.size);
  if (file.size < FT_PACK_HEADER_BYTES) return file;
  const size_t index_bytes = word_at(file, INDEX_BYTES_AT);
  size_t body = FT_PACK_HEADER_BYTES + index_bytes;
  if (body > file.size) return file;
  for (size_t i = 0; i < word_at(file, CUBIN_COUNT_AT) && i < index_bytes / CUBIN_ROW_BYTES; i++) {
    const size_t row = FT_PACK_HEADER_BYTES + i * CUBIN_ROW_BYTES, size = word_at(file, row);
    if (size > file.size - body) break;
    put_at(file, row + 8, ft_hash(file.data + body, size, 0));
    body += size;
  }
  put_at(file, FILE_BYTES_AT, file.size);
  put_at(file, FT_PACK_CHECKSUM_AT, ft_index_checksum(file.data, index_bytes));
  return file;
}

static bool read_whole(ft_bytes file) {
  ft_error error;
  ft_pack pack;
  bool whole = ft_open_pack(file, "pack", &pack, &error);
  for (uint32_t i = 0; whole && i < pack.entry_count; i++) {
    const ft_entry *entry = &pack.entries[i];
    ft_record record;
    ft_bytes cubin = {0};
    REQUIRE(ft_seek_key(&pack, entry->text[FT_KEY]) <= i);
    whole = ft_parse_record(entry->text[FT_RECORD], &record, &error) && ft_unpack_cubin(&pack, entry, &cubin, &error);
    free(cubin.data);
  }
  REQUIRE(whole || error.kind == FT_PACK);
  ft_close_pack(&pack);
  return whole;
}

bool read_input(ft_bytes input) {
  read_whole(mended(input));
  return read_whole(copy_of(input.data, input.size));
}
