@local at, columns = layout.at, layout.columns
// ---- Pipeline: a tile of keys stays while the blocks of rows go round ----

constexpr int OWNERS = BLOCK_N / 16, CONSUMER_WARPS = 1;  // the issuer alone frees a tile
constexpr bool HAS_D_K = true;

${include_all({ "pipeline/hopper/rings.cu", "pipeline/blackwell/tensor_memory.cu" })}

using QRing = TileRing<${schedule.stages}, ${at.q_barriers}, ${at.q}, BLOCK_M, ${layout.head_chunks}>;
using DOutRing = TileRing<${schedule.d_out_stages}, ${at.d_out_barriers}, ${at.d_out}, BLOCK_M, ${layout.value_chunks}>;
using KRing = TileRing<${schedule.kv_stages}, ${at.k_barriers}, ${at.k}, BLOCK_N, ${layout.head_chunks}>;
using VRing = TileRing<${schedule.kv_stages}, ${at.v_barriers}, ${at.v}, BLOCK_N, ${layout.value_chunks}>;
DEVICE u32 gradient_buffer() { return shared_base() + ${at.gradients}; }  // dS

// Columns that a product fills. They are free again once their readers have left what the next product needs.
template <u32 BARRIERS, u32 FIRST_COLUMN> struct Cells : Ring<1, BARRIERS> {
  static constexpr u32 COLUMN = FIRST_COLUMN;

  DEVICE void await_product() const { await_cells(this->full(), this->lap); }
  DEVICE void await_readers() const { await_cells(this->free(), this->lap ^ 1); }
  DEVICE void give_back() { pass_cells_on(this->free()), this->advance(); }
};
using ScoreCells = Cells<${at.score_barriers}, ${columns.scores}>;           // and then the weights
using GradientCells = Cells<${at.gradient_barriers}, ${columns.d_p}>;     // dP, and then dS
using QueryCells = Cells<${at.query_barriers}, ${columns.d_q}>;
using ResultCells = Cells<${at.result_barriers}, ${columns.d_v}>;  // dV, and dK after it
constexpr u32 D_K_COLUMN = ${columns.d_k};
constexpr int ROUND_COLUMNS = ${layout.round_columns};  // of dQ, in one product

// Sixteen lanes, in the layout of the other families.
template <int COLUMNS> DEVICE Fragment<COLUMNS> load_cells(int lane, u32 column) {
  Fragment<COLUMNS> values;
  tensor_load_fragment<COLUMNS / 2>(tensor_address(lane, column), values.at);
  tensor_await_loads(), pin(values.at);
  return values;
}

${include("backward/hopper/queue.cu", { at = at })}

DEVICE void init_rings() {
  QRing().init(), DOutRing().init(), KRing().init(), VRing().init(), WorkQueue().init(OWNERS + 4 + 1);
  ScoreCells().init(OWNERS), GradientCells().init(OWNERS), QueryCells().init(4), ResultCells().init();
}
