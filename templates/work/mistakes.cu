// ---- Mistakes that only the device can see. They are reported through host memory, and give NaN ----

enum Mistake : int {
  NO_MISTAKE,
@for first = 1, #params.MISTAKES, 5 do
  ${table.concat(params.MISTAKES, ", ", first, math.min(first + 4, #params.MISTAKES))},
@end
};

DEVICE void report(const Params &params, int mistake, u32 sequence) {
  global_store_word(params.mistakes + 4 * mistake, sequence + 1);
}

// Each CTA of a call's first launch stamps the workspace with the call's number. Later, any other stamp shows that a
// second call is using it.
DEVICE u64 stamp_address(const Params &params) { return params.workspace + 8; }

DEVICE void stamp_workspace(const Params &params) {
  if (params.call && params.is_first_launch) global_store_word(stamp_address(params), params.call);
}

// It wipes the other call's stamp, whose data is no better.
DEVICE void give_up_workspace(const Params &params) {
  global_store_word(stamp_address(params), 0);
  report(params, SHARED_WORKSPACE, 0);
}

DEVICE bool owns_workspace(const Params &params) {
  const bool owns = !params.call || global_load_latest(stamp_address(params)) == (u32)params.call;
  if (!owns) give_up_workspace(params);
  return owns;
}
