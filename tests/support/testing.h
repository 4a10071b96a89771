// cmocka, and the assertions that every C test uses.
#ifndef TESTS_TESTING_H
#define TESTS_TESTING_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "generator/error.h"

enum { EXIT_SKIPPED = 77 };

#define TEST(name) static void name(void **state __attribute__((unused)))

// A failure never returns, but cmocka does not tell the analyzer so.
#define FAIL(...)          \
  do {                     \
    fail_msg(__VA_ARGS__); \
    abort();               \
  } while (0)

// For calls that report through a local `error`.
#define ASSERT_OK(call) \
  if (!(call)) FAIL("%s: %s", #call, error.message)

#define ASSERT_CONTAINS(text, part) \
  if (!strstr(text, part)) FAIL("'%s' does not contain '%s'", text, part)

#define ASSERT_REFUSED(call, expected_kind, part) \
  do {                                            \
    assert_false(call);                           \
    ASSERT_CONTAINS(error.message, part);         \
    assert_int_equal(error.kind, expected_kind);  \
  } while (0)

#endif
