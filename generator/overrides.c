#include "generator/overrides.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define BLANKS " \t\r\n"
#define SEPARATORS ",;"

enum { MAX_PAIRS = 64, MAX_WORD = 48 };

typedef struct {
  char name[MAX_WORD], value[MAX_WORD];
} pair;

static bool read_word(const char **cursor, char word[MAX_WORD]) {
  *cursor += strspn(*cursor, BLANKS);
  const size_t length = strcspn(*cursor, BLANKS SEPARATORS "=");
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

static bool unreadable(const char *start, bool after_a_pair, ft_error *error) {
  const bool digit_group = after_a_pair && start[-1] == ',' && isdigit((unsigned char)*start);
  return FT_FAIL(error, FT_INVALID, "cannot read '%.*s': write name=value%s", (int)strcspn(start, SEPARATORS), start,
                 digit_group ? ", with one number and no comma in it" : "");
}

// Word processors and web pages put in characters that look like a space, a dash or nothing.
static bool check_characters(const char *text, ft_error *error) {
  for (const unsigned char *at = (const unsigned char *)text; *at; at++)
    if ((*at < ' ' && !strchr(BLANKS, *at)) || *at > '~')
      return FT_FAIL(error, FT_INVALID,
                     "byte 0x%02x after '%.*s' is not plain ASCII; it may be a no-break space, a curly quote or an "
                     "invisible mark: type that part again",
                     *at, (int)((const char *)at - text), text);
  return true;
}

bool ft_parse_overrides(const char *text, ft_overrides *overrides, ft_error *error) {
  pair pairs[MAX_PAIRS];
  size_t count = 0;
  const char *cursor = text ? text : "";
  if (strlen(cursor) >= sizeof overrides->text)
    return FT_FAIL(error, FT_INVALID, "the name=value pairs are over %zu characters", sizeof overrides->text - 1);
  if (!check_characters(cursor, error)) return false;
  while (*(cursor += strspn(cursor, BLANKS SEPARATORS))) {
    const char *start = cursor;
    pair next;
    if (!read_pair(&cursor, &next)) return unreadable(start, count > 0, error);
    size_t slot = 0;
    while (slot < count && by_name(&pairs[slot], &next) != 0) slot++;
    if (slot == MAX_PAIRS) return FT_FAIL(error, FT_INVALID, "there are over %d name=value pairs", MAX_PAIRS);
    if (slot < count && strcmp(pairs[slot].value, next.value) != 0)
      return FT_FAIL(error, FT_INVALID, "%s is given as both %s and %s", next.name, pairs[slot].value, next.value);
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

bool ft_is_inexact(const char *schedule) {
  return ft_find_pair(schedule, "tensor_share") && !ft_pairs_within("tensor_share=0", schedule, "");
}
