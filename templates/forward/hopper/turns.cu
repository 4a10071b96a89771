@local turns = layout.groups > 1 and schedule.turns or "off"
// Warpgroups may take turns on the tensor cores, so that one's softmax runs under another's products.
struct Turns {
  const int group;

@if turns == "off" then
  DEVICE void await() const {}
  DEVICE void end() const {}
@else
  DEVICE void await() const { barrier_sync(1 + group, 256); }
  DEVICE void end() const { barrier_arrive(group == GROUPS - 1 ? 1 : 2 + group, 256); }
@end
  DEVICE void after_scores() const {${turns == "scores" and " end(); " or ""}}
  DEVICE void after_values() const {${turns == "both" and " end(); " or ""}}
  DEVICE void skip() const { await(), end(); }
  DEVICE void start() const {
    if (group == GROUPS - 1) end();
  }
};
