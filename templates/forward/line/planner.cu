${include("forward/line/cost.cu")}

// ---- Planner: one CTA divides the batch. Each thread has a stretch of its sequences, and then a cut ----

// Shared memory has a word for each thread, and then the cuts.
DEVICE u32 draft_of_cut(u32 index) { return word_of(CHECKERS) + 16 * index; }

struct Planner {
  static constexpr float WHOLE_BATCH = 1 << 30;  // lengths on the line are integers, so that their sums are exact
  static constexpr float FEWEST_KEYS_IN_A_RUN = 128;
  const Params &params;
  const u32 ordered;
  float total = 0.f;
  u32 line_length = 0;

  DEVICE u32 first_of(u32 thread) const { return min(thread * (params.batch / CHECKERS + 1), (u32)params.batch); }
  DEVICE Cost cost_of(u32 sequence) const {
    return sequence < ordered ? Cost::of(params, measured_sequence(params, sequence)) : Cost{};
  }
  template <class Visit> DEVICE void each_own(Visit visit) const {
    ROLLED for (u32 i = first_of(thread_index()); i < first_of(thread_index() + 1); i++) visit(i, cost_of(i));
  }

  // It is 0 for a sequence whose blocks are dealt. A head's only block would share its keys with no other.
  DEVICE u32 length_on_line(Cost cost) const {
    const bool is_on_line = cost.blocks == 1 || 2 * cost.of_block() * params.tracks > total;
    return cost.blocks > 0 && is_on_line ? max(u32(cost.total(params) / total * WHOLE_BATCH), 1u) : 0;
  }

  // Equal blocks leave a few CTAs idle, if then no run has pieces of two blocks.
  DEVICE u32 most_tracks(float own_longest, float own_blocks) const {
    const float blocks = cta_sums<CHECKERS>(own_blocks).total, tracks = params.tracks;
    const float even = blocks > tracks ? blocks / ceilf(blocks / tracks) : blocks * floorf(tracks / blocks);
    const bool suits = !cta_any(own_longest * blocks > 1.01f * total) && even > 0.94f * tracks && even == floorf(even);
    return suits ? u32(even) : params.tracks;
  }

  // Where blocks are dealt too, runs are shorter than a CTA's share, so that those blocks level the finish.
  DEVICE Line choose_line(u32 own_lanes, float useful_tracks) const {
    u32 lanes = MOST_LANES;
    while (lanes > 1 && (32 * (params.tracks % lanes) > params.tracks || cta_any(own_lanes < lanes))) lanes /= 2;
    const float share = line_length / WHOLE_BATCH, wanted = params.tracks * share * (1.5f - share / 2);
    const u32 runs = min(u32(fminf(wanted, useful_tracks) + 0.5f), (u32)params.tracks) / lanes;
    return {lanes, line_length > 0 ? max(runs, 1u) * lanes : 0, params.plan_digest};
  }

  // Each thread's word says where its stretch begins on the line.
  DEVICE Cut place_cut(u32 index, u32 runs, u32 lanes) const {
    const u32 place = min(line_length / runs * index + line_length % runs * index / runs, line_length - 1);
    const u32 owner = last_thread_at_most<CHECKERS>(place);
    u32 sequence = first_of(owner);
    ROLLED for (u32 ahead = place - shared_load_word(word_of(owner)); sequence < ordered; sequence++) {
      const Cost cost = cost_of(sequence);
      const u32 length = length_on_line(cost);
      if (ahead < length && (index == 0 || index == runs)) return {sequence + (index == runs)};
      if (ahead < length) return cost.cut(params, sequence, lanes, float(ahead) / length);
      ahead -= length;
    }
    return {sequence};
  }

  DEVICE void write_cuts(Line line) const {
    const u32 runs = line.tracks / line.lanes;
    ROLLED for (u32 index = thread_index(); index <= runs; index += CHECKERS) {
      const Cut cut = place_cut(index, runs, line.lanes);
      shared_store(draft_of_cut(index), {{cut.sequence, cut.unit, cut.fraction}});
    }
    cta_sync();
    ROLLED for (u32 index = thread_index(); index <= runs; index += CHECKERS) {
      const Cut cut = as_cut(shared_load(draft_of_cut(index)));
      const auto is_in_same_unit = [&](u32 other_index) {
        const Cut other = as_cut(shared_load(draft_of_cut(other_index)));
        return other.fraction > 0 && other.sequence == cut.sequence && other.unit == cut.unit;
      };
      u32 pieces = cut.fraction > 0 && !is_in_same_unit(index - 1) ? 2 : 0;
      ROLLED while (pieces > 0 && is_in_same_unit(index + pieces - 1)) pieces++;
      global_store_if(true, cut_address(params, index), {{cut.sequence, cut.unit, cut.fraction, pieces}});
    }
  }

  DEVICE void run() {
    float own_total = 0.f;
    each_own([&](u32 i, Cost cost) {
      own_total += cost.total(params);
      global_store_word(digest_address(params, i), digest_of(measured_sequence(params, i)));
    });
    total = cta_sums<CHECKERS>(own_total).total;

    u32 own_length = 0, own_dealt = 0, own_lanes = MOST_LANES;
    float useful_tracks = 0.f, own_longest = 0.f, own_blocks = 0.f;
    each_own([&](u32, Cost cost) {
      const u32 length = length_on_line(cost);
      own_longest = fmaxf(own_longest, cost.of_block()), own_blocks += cost.blocks * Work::heads(params);
      if (length == 0) return void(own_dealt += cost.blocks);
      own_length += length, own_lanes = min(own_lanes, cost.lanes(params));
      useful_tracks += fmaxf(cost.mean_keys() / FEWEST_KEYS_IN_A_RUN, 1.f) * cost.blocks * Work::heads(params);
    });
    Prefix<u32> dealt = cta_sums<CHECKERS>(own_dealt);
    each_own([&](u32 i, Cost cost) {
      global_store_word(blocks_before(params, i), dealt.before);
      dealt.before += length_on_line(cost) == 0 ? cost.blocks : 0;
    });

    const Prefix<u32> lengths = cta_sums<CHECKERS>(own_length);
    line_length = lengths.total;
    useful_tracks = fminf(cta_sums<CHECKERS>(useful_tracks).total, most_tracks(own_longest, own_blocks));
    const Line line = choose_line(own_lanes, useful_tracks);
    if (thread_index() == 0) line.store(params), global_store_word(blocks_before(params, params.batch), dealt.total);
    shared_store_word(word_of(thread_index()), lengths.before);
    cta_sync();
    if (line.tracks > 0) write_cuts(line);
  }
};
