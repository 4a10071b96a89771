#include <stdio.h>
#include <stdlib.h>

#include "cli/commands.h"
#include "runtime/packs.h"
#include "runtime/record.h"

static bool inspect_entry(const ft_pack *pack, const ft_entry *entry, ft_error *error) {
  ft_record record;
  ft_bytes cubin;
  if (!ft_parse_record(entry->text[FT_RECORD], &record, error) || !ft_unpack_cubin(pack, entry, &cubin, error))
    return FT_FAIL(error, error->kind, "%s: %s", entry->text[FT_KEY], error->message);
  printf("%s\n  schedule   %s\n", entry->text[FT_KEY], entry->text[FT_SCHEDULE]);
  if (*entry->text[FT_OVERRIDES]) printf("  overrides  %s\n", entry->text[FT_OVERRIDES]);
  for (int tag = FT_MASK_MOD_TEXT; tag <= FT_SCORE_MOD_TEXT; tag++)
    if (*entry->text[tag]) printf("  %-10s %s\n", ft_tag_names[tag], entry->text[tag]);
  printf("  cubin      %zu bytes, %s\n", cubin.size, entry->text[FT_RESOURCES]);
  printf("  built by   %s, templates %s\n", entry->text[FT_COMPILER], entry->text[FT_TEMPLATES]);
  free(cubin.data);
  return true;
}

bool command_inspect(const options *given, ft_error *error) {
  ft_pack pack;
  if (!given->file) return FT_FAIL(error, FT_INVALID, "inspect needs a pack: flasht inspect FILE");
  if (!ft_read_named_pack(given->file, &pack, error)) return false;
  bool ok = true;
  for (uint32_t i = 0; ok && i < pack.entry_count; i++) ok = inspect_entry(&pack, &pack.entries[i], error);
  if (ok)
    printf("%s: %u kernels (%u distinct), %zu bytes, all verified\n", pack.name, pack.entry_count, pack.cubin_count,
           pack.file.size);
  ft_close_pack(&pack);
  return ok;
}
