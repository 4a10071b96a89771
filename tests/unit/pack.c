#include <elf.h>

#include "generator/pack.h"
#include "tests/support/testing.h"

static ft_error error;

static ft_entry entry_for(const char *key, uint32_t cubin) {
  return (ft_entry){{key, "", "stages=2", "launch", "digest", "nvrtc-13.0", "registers=1"}, cubin};
}

// Its second cubin claims a section past its own end.
static ft_bytes sample_pack(void) {
  Elf64_Ehdr whole = {.e_ident = ELFMAG, .e_flags = 1234}, cut = {.e_ident = ELFMAG, .e_shoff = 60, .e_shnum = 1};
  const ft_bytes cubins[] = {{(char *)&whole, sizeof whole}, {(char *)&cut, sizeof cut}};
  ft_entry entries[] = {entry_for("c", 1), entry_for("a", 0), entry_for("b", 0)};
  ft_bytes file;
  ASSERT_OK(ft_encode_pack(entries, 3, cubins, 2, &file, &error));
  return file;
}

static ft_bytes copy_of(ft_bytes file, size_t size) {
  char *data = calloc(size + 1, 1);
  if (!data) FAIL("out of memory");
  return (ft_bytes){memcpy(data, file.data, size < file.size ? size : file.size), size};
}

TEST(round_trip) {
  ft_pack pack;
  ft_bytes cubin;
  ASSERT_OK(ft_open_pack(sample_pack(), "sample", &pack, &error));
  assert_int_equal(pack.entry_count, 3);
  assert_true(ft_seek_key(&pack, "") == 0 && ft_seek_key(&pack, "b") == 1 && ft_seek_key(&pack, "d") == 3);
  assert_string_equal(pack.entries[1].text[FT_KEY], "b");
  assert_string_equal(pack.entries[1].text[FT_COMPILER], "nvrtc-13.0");
  ASSERT_OK(ft_unpack_cubin(&pack, &pack.entries[1], &cubin, &error));
  assert_int_equal(((Elf64_Ehdr *)cubin.data)->e_flags, 1234);
  free(cubin.data);
  ASSERT_REFUSED(ft_unpack_cubin(&pack, &pack.entries[2], &cubin, &error), FT_PACK, "does not unpack");
  ft_close_pack(&pack);
}

TEST(every_flipped_bit_is_noticed) {
  const ft_bytes file = sample_pack();
  ft_pack pack;
  for (size_t bit = 0; bit < 8 * file.size; bit++) {
    const ft_bytes damaged = copy_of(file, file.size);
    ((unsigned char *)damaged.data)[bit / 8] ^= (unsigned char)(1 << bit % 8);
    ASSERT_REFUSED(ft_open_pack(damaged, "sample", &pack, &error), FT_PACK, "sample");
  }
  free(file.data);
}

TEST(every_wrong_length_is_noticed) {
  const ft_bytes file = sample_pack();
  ft_pack pack;
  for (size_t size = 0; size < file.size; size++)
    ASSERT_REFUSED(ft_open_pack(copy_of(file, size), "sample", &pack, &error), FT_PACK, "truncated");
  ASSERT_REFUSED(ft_open_pack(copy_of(file, file.size + 1), "sample", &pack, &error), FT_PACK, "after the last");
  free(file.data);
}

// With the checksum made to match, only the bounds checks stand between a bad index and a crash.
TEST(a_forged_index_stays_in_bounds) {
  const ft_bytes file = sample_pack();
  uint32_t index_bytes = 0, refused = 0;
  memcpy(&index_bytes, file.data + 20, sizeof index_bytes);
  for (size_t at = 12; at < FT_PACK_HEADER_BYTES + index_bytes; at++)
    for (int value = 0; value < 256; value += 85) {
      const ft_bytes forged = copy_of(file, file.size);
      forged.data[at] = (char)value;
      const uint64_t checksum = ft_index_checksum(forged.data, index_bytes);
      memcpy(forged.data + FT_PACK_CHECKSUM_AT, &checksum, sizeof checksum);
      ft_pack pack;
      refused += !ft_open_pack(forged, "forged", &pack, &error);
      for (uint32_t i = 0; i < pack.entry_count; i++) {
        ft_bytes cubin;
        assert_in_range(pack.entries[i].cubin, 0, pack.cubin_count - 1);
        if (ft_unpack_cubin(&pack, &pack.entries[i], &cubin, &error)) free(cubin.data);
      }
      ft_close_pack(&pack);
    }
  assert_true(refused > 100);
  free(file.data);
}

TEST(foreign_files_are_named_as_such) {
  ft_pack pack;
  ft_bytes file = sample_pack();
  file.data[8] = 2;
  ASSERT_REFUSED(ft_open_pack(file, "later", &pack, &error), FT_PACK, "format version 2");
  file = sample_pack();
  file.data[0] = 'P';
  ASSERT_REFUSED(ft_open_pack(file, "other", &pack, &error), FT_PACK, "not a FlashT pack");
  ASSERT_REFUSED(ft_read_pack("/dev/zero", &pack, &error), FT_PACK, "not a regular file");
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(round_trip),
      cmocka_unit_test(every_flipped_bit_is_noticed),
      cmocka_unit_test(every_wrong_length_is_noticed),
      cmocka_unit_test(a_forged_index_stays_in_bounds),
      cmocka_unit_test(foreign_files_are_named_as_such),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
