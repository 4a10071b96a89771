// A last wave that leaves half of the CTAs idle is split: each of its blocks makes two items, in which every other
// warpgroup works. A row's arithmetic stays the same, and nothing needs merging.
DEVICE u32 block_count(const Params &params);

DEVICE u32 first_halved(u32 blocks) {
  const u32 left = blocks % cta_count();
  return 2 * left <= cta_count()${features.have.triangular and " && left == blocks" or ""} ? blocks - left : blocks;
}

// It is -1 for a whole block.
DEVICE int among_halves(const Params &params, u32 index) { return max(int(index - first_halved(block_count(params))), -1); }

DEVICE bool sits_out(Block block, int group) { return block.half == 2 - group % 2; }
