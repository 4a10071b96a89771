// ---- Range: which keys a row sees. Both ends of that range only ever move up with the row ----
@for _, feature in ipairs(features:with("helpers")) do

${expand(feature.helpers, "the helpers of " .. feature.name)}
@end

// One past the last key of `row`.
DEVICE int key_limit(const Params &params, Sequence sequence, int row) {
@if features.have.end_key then
  row = token_of(params, row);
  [[maybe_unused]] const int position = row + sequence.position;
  int limit = sequence.kv_length;
@  for _, feature in ipairs(features:with("end_key")) do
  limit = min(int(${feature.end_key}), limit);
@  end
  return max(limit, 0);
@else
  return sequence.kv_length;
@end
}

// Rows past the end follow the last one, so that they too meet a key before the steady tiles.
DEVICE int key_start(const Params &params, Sequence sequence, int row) {
  int start = 0;
@if features.have.first_key then
  row = min(token_of(params, row), sequence.q_length - 1);
  [[maybe_unused]] const int position = row + sequence.position;
@  for _, feature in ipairs(features:with("first_key")) do
  start = max(int(${feature.first_key}), start);
@  end
@end
  return start;
}

// Whether every row of the block has `count` keys from `first_key` on in its range.
DEVICE bool is_within_range(const Params &params, Block block, int first_key, int count) {
  const Sequence sequence = sequence_of(params, block);
  return key_start(params, sequence, block.row + BLOCK_M - 1) <= first_key &&
         key_limit(params, sequence, block.row) >= first_key + count;
}
@if key.pass == "backward" then

struct RowRange { int first, end; };

// The rows whose range reaches into these keys.
DEVICE RowRange rows_seeing(const Params &params, Block block, int key, int last_key) {
  const Sequence sequence = sequence_of(params, block);
  if (key >= sequence.kv_length) return {};
@  if features.have.first_key or #features:with("first_row") < #features:with("end_key") then
  RowRange rows = {0, 0};  // found by bisection
  ROLLED for (int step = sequence.q_length; step > 0; step = step == 1 ? 0 : (step + 1) / 2) {
    const auto exists = [&](int row) { return row < sequence.q_length; };
    if (exists(rows.first + step - 1) && key_limit(params, sequence, rows.first + step - 1) <= key) rows.first += step;
    if (exists(rows.end + step - 1) && key_start(params, sequence, rows.end + step - 1) <= last_key) rows.end += step;
  }
@  else
  RowRange rows = {0, sequence.q_length};
@    for _, feature in ipairs(features:with("first_row")) do
  rows.first = max(int(${feature.first_row}), rows.first);
@    end
@  end
  return rows.first < sequence.q_length ? rows : RowRange{};
}
@end
