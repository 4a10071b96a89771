struct DraftMask : Feature {
  struct Table {
    const Tensor &bytes;
    const int first_draft;

    DEVICE u64 row_of(Block query) const { return row_address(bytes, {query.batch, query.head, query.row}, 0); }
    DEVICE bool hides(u64 row, int key) const {
      return key >= first_draft && global_load_byte(row + (key - first_draft)) == 0;
    }
  };

  DEVICE void on_edge(Places at, Scores &scores) const {
    const int first_draft = at.sequence.kv_length - at.sequence.q_length;
    if (at.first_key + BLOCK_N > first_draft) at.hide(scores, Table{at.params.mask, first_draft});
  }
};
