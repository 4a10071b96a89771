@local turns = layout.groups > 1 and schedule.turns or "off"
// Warpgroups may take turns on the tensor cores, so that one's softmax runs under another's products.
struct Turns {
  static constexpr bool ARE_TAKEN = ${turns ~= "off"}, COVER_VALUES = ${turns == "both"};
  const int group;

  DEVICE void await() const {
    if (ARE_TAKEN) barrier_sync(1 + group, 256);
  }
  DEVICE void end() const {
    if (ARE_TAKEN) barrier_arrive(group == GROUPS - 1 ? 1 : 2 + group, 256);
  }
  DEVICE void start() const {
    if (group == GROUPS - 1) end();
  }
  DEVICE void skip() const { await(), end(); }
  DEVICE void after_scores() const {
    if (!COVER_VALUES) end();
  }
  DEVICE void after_values() const {
    if (COVER_VALUES) end();
  }
};
