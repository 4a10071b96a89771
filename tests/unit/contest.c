// The rule by which tuning picks a schedule.
#include "cli/tune/contest.h"

#include "tests/support/testing.h"

static contest game;

// Samples are spread evenly, `jitter` to either side of the median.
static int enter(contender_role role, double median, double jitter) {
  contender *added = &game.at[game.count];
  *added = (contender){role, RIGHT, MAX_SAMPLES, {0}};
  for (int i = 0; i < MAX_SAMPLES; i++) added->seconds[i * 3 % MAX_SAMPLES] = median + jitter * (i - 3) / 3;
  return game.count++;
}

static int start_afresh(void **state) {
  (void)state;
  game.count = 0;
  return 0;
}

TEST(a_gain_within_the_noise_leaves_the_plain_schedule) {
  const int plain = enter(PLAIN, 100, 0);
  enter(OTHER, 99.7, 0);
  assert_int_equal(choose_winner(&game), plain);
  enter(DERIVED, 97, 10);
  assert_int_equal(choose_winner(&game), plain);
  const int steady = enter(OTHER, 98, 0.1);
  assert_int_equal(choose_winner(&game), steady);
}

TEST(a_drift_that_both_share_is_no_noise) {
  enter(PLAIN, 100, 10);
  const int ahead_in_every_round = enter(OTHER, 98, 10);
  assert_int_equal(choose_winner(&game), ahead_in_every_round);
}

TEST(a_tensorized_schedule_must_beat_the_best_vector_one_too) {
  enter(PLAIN, 100, 0);
  enter(VECTOR, 95, 0);
  const int vector = enter(VECTOR, 90, 0);
  enter(DERIVED, 89.9, 0);
  assert_int_equal(choose_winner(&game), vector);
}

TEST(the_schedule_in_force_stays_unless_it_is_beaten) {
  enter(PLAIN, 100, 0);
  enter(DERIVED, 90, 0);
  const int current = enter(CURRENT, 80, 0);
  enter(OTHER, 79.9, 0);
  assert_int_equal(choose_winner(&game), current);
}

TEST(a_dropped_one_never_wins) {
  const int plain = enter(PLAIN, 100, 0);
  game.at[enter(OTHER, 1, 0)].standing = DROPPED;
  assert_int_equal(choose_winner(&game), plain);
  game.at[plain].standing = DROPPED;
  assert_int_equal(choose_winner(&game), NOBODY);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test_setup(a_gain_within_the_noise_leaves_the_plain_schedule, start_afresh),
      cmocka_unit_test_setup(a_drift_that_both_share_is_no_noise, start_afresh),
      cmocka_unit_test_setup(a_tensorized_schedule_must_beat_the_best_vector_one_too, start_afresh),
      cmocka_unit_test_setup(the_schedule_in_force_stays_unless_it_is_beaten, start_afresh),
      cmocka_unit_test_setup(a_dropped_one_never_wins, start_afresh),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
