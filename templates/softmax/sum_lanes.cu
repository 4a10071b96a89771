struct LaneSum : AnySum {
  PerRow lane = {};  // this lane's share

  DEVICE void scale(PerRow factor) { lane.scale(factor); }
  DEVICE void resume(PerRow total) { lane = total; }
  DEVICE float total(int r, float) const { return Scores::row_sum(lane.at[r]); }
};
