#include "cli/values.h"

#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define BLANKS " \t\r\n"
#define DIGITS "0123456789"

enum { LONGEST_ITEM = 63 };

typedef struct {
  char text[LONGEST_ITEM + 1];
} item;

// Without the blanks around it.
static bool cut_item(const char *text, size_t length, item *result, ft_error *error) {
  while (length > 0 && strchr(BLANKS, *text)) text++, length--;
  while (length > 0 && strchr(BLANKS, text[length - 1])) length--;
  if (length > LONGEST_ITEM) return FT_FAIL(error, FT_INVALID, "'%.*s...' is too long", LONGEST_ITEM, text);
  snprintf(result->text, sizeof result->text, "%.*s", (int)length, text);
  return true;
}

bool has_value(const int_list *list, int value) {
  for (int i = 0; i < list->count; i++)
    if (list->values[i] == value) return true;
  return false;
}

bool add_value(int_list *list, int value, ft_error *error) {
  if (has_value(list, value)) return true;
  if ((size_t)list->count == FT_COUNT(list->values))
    return FT_FAIL(error, FT_INVALID, "there are over %zu values", FT_COUNT(list->values));
  list->values[list->count++] = value;
  return true;
}

bool parse_list(const char *text, bool (*parse)(const char *, int *, ft_error *), int_list *list, ft_error *error) {
  static const char SEPARATORS[] = ",;" BLANKS;
  if (!text[strspn(text, SEPARATORS)]) return FT_FAIL(error, FT_INVALID, "the value is empty");
  while (*(text += strspn(text, SEPARATORS))) {
    const size_t length = strcspn(text, SEPARATORS);
    item next;
    int value = 0;
    if (!cut_item(text, length, &next, error) || !parse(next.text, &value, error) || !add_value(list, value, error))
      return false;
    text += length;
  }
  return true;
}

typedef struct {
  const char *name;
  double factor;
} unit;

// A finite number, which may have _ between its digits, and then one of the units.
static bool read_quantity(const char *text, const unit *units, size_t unit_count, double *value) {
  ft_error too_long;
  item whole;
  if (!cut_item(text, strlen(text), &whole, &too_long)) return false;
  for (char *at = whole.text; *at; at++)
    if (isdigit((unsigned char)at[0]) && at[1] == '_' && isdigit((unsigned char)at[2]))
      memmove(at + 1, at + 2, strlen(at + 2) + 1);
  char *end = NULL;
  const double number = strtod(whole.text, &end);
  for (size_t i = 0; end != whole.text && i < unit_count; i++) {
    *value = number * units[i].factor;
    if (strcasecmp(end + strspn(end, BLANKS), units[i].name) == 0) return isfinite(*value);
  }
  return false;
}

// Much of the world writes four thousand as 4.000.
static bool has_thousands_point(const char *text) {
  const char *point = strchr(text, '.');
  return point && strspn(point + 1, DIGITS) == 3 && !point[4 + strspn(point + 4, BLANKS)];
}

bool parse_count(const char *text, int64_t *count, ft_error *error) {
  static const unit UNITS[] = {{"", 1}, {"k", 1 << 10}, {"ki", 1 << 10}, {"m", 1 << 20}, {"mi", 1 << 20}};
  if (strchr(text, ',') || has_thousands_point(text))
    return FT_FAIL(error, FT_INVALID, "'%s' is not a whole number: write one, with no thousands separator", text);
  double value = 0;
  if (!read_quantity(text, UNITS, FT_COUNT(UNITS), &value) || value < 0 || value != floor(value))
    return FT_FAIL(error, FT_INVALID, "'%s' is not a whole number of 0 or more, such as 4096 or 4k", text);
  if (value > INT32_MAX) return FT_FAIL(error, FT_INVALID, "%s is too large: the most is %d", text, INT32_MAX);
  *count = (int64_t)value;
  return true;
}

bool parse_dimension(const char *text, int *dimension, ft_error *error) {
  int64_t count = 0;
  const bool ok = parse_count(text, &count, error);
  *dimension = (int)count;
  return ok;
}

static const char *advice_on_commas(const char *text) {
  return strchr(text, ',') ? ": write one, with a decimal point and no comma" : "";
}

bool parse_real(const char *text, double *value, ft_error *error) {
  static const unit UNITS[] = {{"", 1}, {"%", 0.01}};
  return read_quantity(text, UNITS, FT_COUNT(UNITS), value) ||
         FT_FAIL(error, FT_INVALID, "'%s' is not a number%s", text, advice_on_commas(text));
}

bool parse_time(const char *text, double *seconds, ft_error *error) {
  static const unit UNITS[] = {{"", 1},     {"ms", 1e-3},  {"s", 1},       {"sec", 1},
                               {"secs", 1}, {"second", 1}, {"seconds", 1}, {"m", 60},
                               {"min", 60}, {"mins", 60},  {"minute", 60}, {"minutes", 60},
                               {"h", 3600}, {"hr", 3600},  {"hour", 3600}, {"hours", 3600}};
  return (read_quantity(text, UNITS, FT_COUNT(UNITS), seconds) && *seconds > 0) ||
         FT_FAIL(error, FT_INVALID, "'%s' is not a time, such as 90s, 10m or 2h%s", text, advice_on_commas(text));
}

// Gives how many there are, or 0 unless that is one or two.
static int split_pair(const char *text, const char *separators, item parts[2]) {
  ft_error too_long;
  for (int i = 0; i < 2; i++) {
    const size_t length = strcspn(text, separators);
    if (!cut_item(text, length, &parts[i], &too_long) || !*parts[i].text) return 0;
    if (!text[length]) return i + 1;
    text += length + 1;
  }
  return 0;
}

// As in 4,096 and 32,768. A true window is seldom wider on the right, and its digits seldom make a round number.
static bool could_be_one_number(const char *text, const int64_t sides[2]) {
  const char *comma = strchr(text, ',');
  if (!comma || comma == text || !isdigit((unsigned char)comma[-1]) || strspn(comma + 1, DIGITS) != 3) return false;
  const int64_t joined = 1000 * sides[0] + sides[1];
  return sides[0] > 0 && sides[0] < 1000 && sides[1] < 1000 &&
         (comma[1] == '0' || sides[1] > sides[0] || (joined + 1) % 1024 <= 1);
}

bool parse_window(const char *text, int64_t sides[2], ft_error *error) {
  item parts[2];
  const int count = split_pair(text, ",:", parts);
  if (count == 0) return FT_FAIL(error, FT_INVALID, "'%s' is not LEFT, LEFT:RIGHT or LEFT,RIGHT", text);
  sides[0] = sides[1] = -1;
  for (int i = 0; i < count; i++)
    if (strcmp(parts[i].text, "-1") != 0 && !parse_count(parts[i].text, &sides[i], error)) return false;
  return !could_be_one_number(text, sides) ||
         FT_FAIL(
             error, FT_INVALID,
             "the comma in '%s' could be a thousands separator: write %s%s for one side, or %d:%d for left and right",
             text, parts[0].text, parts[1].text, (int)sides[0], (int)sides[1]);
}

bool parse_tile(const char *text, int64_t sizes[2], ft_error *error) {
  item parts[2];
  return (split_pair(text, "xX*", parts) == 2 && parse_count(parts[0].text, &sizes[0], error) &&
          parse_count(parts[1].text, &sizes[1], error)) ||
         FT_FAIL(error, FT_INVALID, "'%s' is not ROWSxKEYS, such as 128x64", text);
}
