// ---- e4m3, four to a word ----

@if ptx.converts_e4m3 then
DEVICE u32 narrow(const float *four) { return pack_e4m3(four[0], four[1], four[2], four[3]); }
DEVICE u32 fp16_pair(u32 bytes) { return e4m3_to_fp16_pair(bytes); }
@else
// Divided by 256, an e4m3 number has the same exponent and leading fraction bits in fp16, subnormal or not.
DEVICE u32 narrow(const float *four) {
  u32 word = 0;
  UNROLL for (int i = 0; i < 4; i++) {
    const float size = min_keeping_nan(fabsf(four[i]), 448.f);
    const float rounder = bits_to_float(float_to_bits(fmaxf(size, 0x1p-6f)) & 0x7f800000) * 0x1p20f;
    const u32 bits = pack_pair<FP16>((size + rounder - rounder) / 256, 0.f) >> 7;
    word |= ((size == size ? bits : 0x7f) | float_to_bits(four[i]) >> 31 << 7) << 8 * i;
  }
  return word;
}

DEVICE u32 fp16_pair(u32 bytes) {
  const u32 spread = pick_bytes(bytes, 0, 0x1404), sizes = (spread & 0x7f007f00) >> 1;
  const u32 nans = sizes + 0x00800080 & 0x40004000;
  return fma_fp16_pairs(spread & 0x80008000 | sizes | nans, 0x5c005c00, 0x80008000);
}
@end

// Eight numbers, in FORMAT.
DEVICE Words widen(u32 low, u32 high) {
  Words pairs;
  UNROLL for (int i = 0; i < 4; i++) {
    const u32 pair = fp16_pair((i < 2 ? low : high) >> i % 2 * 16);
    pairs.at[i] =
        FORMAT == FP16 ? pair : pack_pair<BF16>(unpack_pair<FP16>(pair, false), unpack_pair<FP16>(pair, true));
  }
  return pairs;
}

constexpr u32 DESCALE_ROWS = 128;  // that one descale covers

// `start` is the sequence's first row, if the batch is ragged.
DEVICE u64 descale_address(const Tensor &descales, int batch, int head, u32 start, u32 row) {
@if key.quantize then
  // A sequence's blocks follow those that the sequences before it must have ended by.
  return row_address(descales, {batch, head, int(row / DESCALE_ROWS)}, start / DESCALE_ROWS);
@else
  return row_address(descales, {batch, head, int(row / DESCALE_ROWS)}, 0);
@end
}

// A block of zeros may have the descale 0, which must not be divided by.
DEVICE float load_descale(const Tensor &descales, int batch, int head, u32 start, u32 row) {
  if (!descales.address) return 1.f;
  const float descale = load_float(descale_address(descales, batch, head, start, row), 0);
  return fabsf(descale) < 0x1p-60f ? 0x1p-60f : descale;
}
