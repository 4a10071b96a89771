#include "generator/overrides.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define BLANKS " \t\r\n"

enum { MAX_PAIRS = 64, MAX_WORD = 48 };

typedef struct {
  char name[MAX_WORD], value[MAX_WORD];
} pair;

static bool read_word(const char **cursor, char word[MAX_WORD]) {
  *cursor += strspn(*cursor, BLANKS);
  const size_t length = strcspn(*cursor, BLANKS ",=");
  if (length == 0 || length >= MAX_WORD) return false;
  for (size_t i = 0; i < length; i++) word[i] = (char)tolower((unsigned char)(*cursor)[i]);
  word[length] = '\0';
  *cursor += length;
  *cursor += strspn(*cursor, BLANKS);
  return true;
}

static bool read_pair(const char **cursor, pair *result) {
  if (!read_word(cursor, result->name) || *(*cursor)++ != '=' || !read_word(cursor, result->value)) return false;
  for (char *dash = strchr(result->name, '-'); dash; dash = strchr(dash, '-')) *dash = '_';
  return **cursor != '=';
}

static int by_name(const void *a, const void *b) { return strcmp(((const pair *)a)->name, ((const pair *)b)->name); }

bool ft_parse_overrides(const char *text, ft_overrides *overrides, ft_error *error) {
  pair pairs[MAX_PAIRS];
  size_t count = 0;
  const char *cursor = text ? text : "";
  if (strlen(cursor) >= sizeof overrides->text)
    return FT_FAIL(error, FT_INVALID, "the schedule overrides are over %zu characters", sizeof overrides->text - 1);
  while (*(cursor += strspn(cursor, BLANKS ","))) {
    const char *start = cursor;
    pair next;
    if (!read_pair(&cursor, &next))
      return FT_FAIL(error, FT_INVALID, "cannot read '%.*s': write name=value", (int)strcspn(start, ","), start);
    size_t slot = 0;
    while (slot < count && by_name(&pairs[slot], &next) != 0) slot++;
    if (slot == MAX_PAIRS) return FT_FAIL(error, FT_INVALID, "there are over %d schedule overrides", MAX_PAIRS);
    pairs[slot] = next;
    count += slot == count;
  }
  qsort(pairs, count, sizeof pairs[0], by_name);
  char *end = overrides->text;  // the result is never longer than the input
  *end = '\0';
  for (size_t i = 0; i < count; i++)
    end = stpcpy(stpcpy(stpcpy(stpcpy(end, i ? " " : ""), pairs[i].name), "="), pairs[i].value);
  return true;
}

static bool has_word(const char *text, const char *word, size_t length) {
  while (*(text += strspn(text, " "))) {
    const size_t candidate = strcspn(text, " ");
    if (candidate == length && memcmp(text, word, length) == 0) return true;
    text += candidate;
  }
  return false;
}

bool ft_pairs_within(const char *wanted, const char *first, const char *second) {
  while (*(wanted += strspn(wanted, " "))) {
    const size_t length = strcspn(wanted, " ");
    if (!has_word(first, wanted, length) && !has_word(second, wanted, length)) return false;
    wanted += length;
  }
  return true;
}

const char *ft_find_pair(const char *text, const char *name) {
  const size_t length = strlen(name);
  for (; *(text += strspn(text, " ")); text += strcspn(text, " "))
    if (strncmp(text, name, length) == 0 && text[length] == '=') return text;
  return NULL;
}
