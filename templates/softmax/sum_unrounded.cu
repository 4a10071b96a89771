${include("softmax/sum_lanes.cu")}

// Adds the weights in float32, as FlashAttention does.
struct UnroundedSum : LaneSum {
  DEVICE void add_four(const float *x) {
    UNROLL for (int i = 0; i < 4; i += 2) lane.at[Scores::row_of(i)] += x[i] + x[i + 1];
  }
  DEVICE void end_tile() { pin(lane.at); }
};
@if schedule.row_sum == "vector" then
using Sum = UnroundedSum;
@end
