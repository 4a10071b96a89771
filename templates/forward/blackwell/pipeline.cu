@local at = layout.at
// ---- Pipeline: the rings in shared memory, and the barriers that pass tensor memory from role to role ----

constexpr int GROUPS = ${layout.groups}, GROUP_ROWS = 128, THREADS = ${layout.threads};
constexpr int CONSUMER_WARPS = 1;  // the issuer alone frees a tile

${include("pipeline/hopper/rings.cu")}

constexpr int Q_RINGS = ${layout.q_rings}, Q_ROWS = BLOCK_M / Q_RINGS;
using QRing = TileRing<${schedule.q_stages}, ${at.q_barriers}, ${at.q}, Q_ROWS, ${layout.head_chunks}>;
using KRing = TileRing<${schedule.stages}, ${at.k_barriers}, ${at.k}, BLOCK_N, ${layout.head_chunks}>;
using VRing = TileRing<${schedule.stages}, ${at.v_barriers}, ${at.v}, BLOCK_N, ${layout.value_chunks}>;

// Each warpgroup has its own, but their scores share columns. So there is one barrier for those being taken.
using ScoreRing = Ring<1, ${at.score_barriers}>;
using TakenRing = Ring<1, ${at.taken_barriers}>;
// Full once the weights are stored and the output is corrected, and free once P V is done.
using WeightRing = Ring<1, ${at.weight_barriers}>;

@for _, name in ipairs({ "scores", "weights", "output" }) do
@  local first, second = layout.columns[name][1], layout.columns[name][layout.groups]
DEVICE u32 ${name}_column(int group) { return ${first} + ${second - first} * group; }
@end

constexpr bool WEIGHTS_ARE_APART = ${layout.weights_are_apart};
constexpr bool CORRECTS_STEADY_TILES = ${layout.corrects_steady_tiles};

// Three numbers for each row, from a softmax warpgroup to the correction warps.
struct MessageRing : Ring<1, ${at.message_barriers}> {
  DEVICE u32 slot() const { return shared_base() + ${at.messages} + 16 * (GROUP_ROWS * which + thread_index() % 128); }

  DEVICE void send(Four message) {
    await_free();
    Words words;
    UNROLL for (int i = 0; i < 4; i++) words.at[i] = float_to_bits(message.at[i]);
    shared_store(slot(), words);
    publish();
  }

  DEVICE Four receive() {
    await_full();
    const Words words = shared_load(slot());
    warp_sync();
    release();
    return {{bits_to_float(words.at[0]), bits_to_float(words.at[1]), bits_to_float(words.at[2])}};
  }
};

${include("forward/hopper/queue.cu")}

// A warpgroup's tiles. A block that is done again has no steady ones.
DEVICE TileRange tiles_of_group(const Params &params, Block block, int order, int group) {
  TileRange tiles = key_tiles(params, block.down(GROUP_ROWS * group), GROUP_ROWS);
  if (MAY_FAIL && order == COMPUTE_EXACTLY) tiles.steady = 0;
  return tiles;
}

DEVICE u32 ones_block() { return shared_base() + ${at.ones}; }

DEVICE void init_shared_memory() {
  if (thread_index() == 0) {
    for (QRing q; q.which < Q_RINGS; q.which++) q.init(GROUPS / Q_RINGS);
    KRing().init(), VRing().init(), TakenRing().init(4);
    for (u32 group = 0; group < GROUPS; group++)
      ScoreRing{0, 0, group}.init(), WeightRing{0, 0, group}.init(1, 8), MessageRing{0, 0, group}.init(4, 4);
    WorkQueue().init(4 * GROUPS + 4 + ${key.paged and 2 or 1});
    mbarrier_init(work_wanted(), 1);
    for (WorkQueue queue; MAY_FAIL && queue.lap == 0; queue.advance()) shared_store_word(queue.failure_flag(), 0);
  }
@if layout.ones_bytes > 0 then
  if (16 * thread_index() < ${layout.ones_bytes}) shared_store(ones_block() + 16 * thread_index(), {{ONES, ONES, ONES, ONES}});
@end
}
