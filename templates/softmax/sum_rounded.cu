${include("softmax/sum_lanes.cu")}

// Under a stale maximum the largest weight is not exactly 1, so the sum must add it as rounded.
struct Sum : LaneSum {
  DEVICE void add_rounded(const Weights &weights) {
    UNROLL for (int i = 0; i < Weights::SIZE; i++)
      lane.at[Weights::row_of_word(i)] +=
          unpack_pair<FORMAT>(weights.at[i], false) + unpack_pair<FORMAT>(weights.at[i], true);
  }
};
