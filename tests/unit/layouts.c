// Offsets that released programs and packs depend on. Add to these tables, and never change a number.
#include "generated/params.h"
#include "runtime/flasht.h"
#include "tests/support/testing.h"

typedef struct {
  const char *name;
  size_t found, released;
} field;

// clang-format off
#define AT(name, offset) {#name, offsetof(flasht_problem, name), offset}
static const field PROBLEM[] = {
    AT(size, 0), AT(dtype, 8), AT(causal, 12), AT(batch, 16), AT(heads, 24), AT(kv_heads, 32), AT(q_length, 40),
    AT(kv_length, 48), AT(head_dim, 56), AT(value_dim, 64), AT(scale, 72), AT(q, 80), AT(k, 112), AT(v, 144),
    AT(out, 176), AT(lse, 208), AT(device, 216), AT(schedule, 224), AT(window_left, 232), AT(window_right, 240),
    AT(chunk, 248), AT(softcap, 256), AT(alibi_slopes, 264), AT(alibi_batch_stride, 272), AT(sinks, 280),
    AT(cu_seqlens_q, 288), AT(cu_seqlens_k, 296), AT(seqused_q, 304), AT(seqused_k, 312), AT(total_q, 320),
    AT(total_k, 328), AT(pass, 336), AT(splits, 340), AT(mask, 344), AT(block_mask, 376), AT(bias, 408),
    AT(block_mask_rows, 440), AT(block_mask_keys, 448), AT(bias_dtype, 456), AT(dropout, 464), AT(dropout_seed, 472),
    AT(dropout_offset, 480), AT(dropout_seed_pointer, 488), AT(dropout_offset_pointer, 496), AT(cache_seqlens, 504),
    AT(cache_batch_idx, 512), AT(cache_leftpad, 520), AT(page_table, 528), AT(page_table_stride, 536),
    AT(page_size, 544), AT(cache_entries, 552), AT(new_k, 560), AT(new_v, 592), AT(new_length, 624),
    AT(rotary_cos, 632), AT(rotary_sin, 640), AT(rotary_seqlens, 648), AT(rotary_dim, 656), AT(rotary_length, 664),
    AT(rotary_dtype, 672), AT(rotary_interleaved, 676), AT(d_out, 680), AT(d_lse, 712), AT(d_q, 720), AT(d_k, 752),
    AT(d_v, 784), AT(d_bias, 816), AT(d_sinks, 848), AT(deterministic, 856), AT(q_dtype, 864), AT(kv_dtype, 868),
    AT(q_descale, 872), AT(k_descale, 904), AT(v_descale, 936), AT(quantize, 968),
};
#undef AT

#define AT(name, offset) {#name, offsetof(ft_params, name), offset}
static const field PARAMETERS[] = {
    AT(q_map, 0), AT(k_map, 128), AT(v_map, 256), AT(out_map, 384), AT(q, 512), AT(k, 544), AT(v, 576), AT(out, 608),
    AT(lse, 640), AT(workspace, 648), AT(batch, 656), AT(heads, 660), AT(kv_heads, 664), AT(q_length, 668),
    AT(kv_length, 672), AT(diagonal, 676), AT(scale, 680), AT(scale_log2, 684), AT(position, 688),
    AT(lower_diagonal, 692), AT(chunk, 696), AT(softcap_gain, 700), AT(bias_gain, 704), AT(alibi_slopes, 712),
    AT(alibi_batch_stride, 720), AT(sinks, 728), AT(q_offsets, 736), AT(kv_offsets, 744), AT(q_used, 752),
    AT(kv_used, 760), AT(window_left, 768), AT(window_right, 772), AT(bottom_right, 776), AT(group_size, 780),
    AT(splits, 784), AT(dropout_threshold, 788), AT(dropout_gain, 792), AT(dropout_seed, 800),
    AT(dropout_offset, 808), AT(dropout_seed_address, 816), AT(dropout_offset_address, 824), AT(partial_out, 832),
    AT(partial_lse, 840), AT(bias, 848), AT(mask, 880), AT(block_mask, 912), AT(block_mask_rows, 944),
    AT(block_mask_keys, 948), AT(longest_q, 952), AT(longest_kv, 956), AT(tile_lists, 960), AT(list_batch, 968),
    AT(list_heads, 972), AT(cache_lengths, 976), AT(cache_rows, 984), AT(cache_leftpad, 992), AT(page_table, 1000),
    AT(page_table_stride, 1008), AT(page_size, 1016), AT(cache_entries, 1020), AT(piece_rows, 1024),
    AT(k_entry_steps, 1028), AT(k_row_steps, 1032), AT(v_entry_steps, 1036), AT(v_row_steps, 1040),
    AT(new_length, 1044), AT(new_k, 1048), AT(new_v, 1080), AT(unrotated_q, 1112), AT(rotary_cos, 1144),
    AT(rotary_sin, 1152), AT(rotary_lengths, 1160), AT(rotary_dim, 1168), AT(rotary_length, 1172),
    AT(rotary_interleaved, 1176), AT(rotary_is_float, 1180), AT(merged_outs, 1184), AT(merged_lses, 1312),
    AT(d_out, 1440), AT(d_q, 1472), AT(d_k, 1504), AT(d_v, 1536), AT(d_bias, 1568), AT(d_lse, 1600),
    AT(d_sinks, 1608), AT(query_slots, 1616), AT(gradient_scale, 1624), AT(d_out_map, 1664), AT(q_descale, 1792),
    AT(k_descale, 1824), AT(v_descale, 1856), AT(unquantized_q, 1888), AT(unquantized_k, 1920), AT(unquantized_v, 1952),
    AT(transposed_v, 1984), AT(untransposed_v_map, 2048),
};
// clang-format on

static void assert_in_place(const field *fields, size_t count) {
  for (const field *at = fields; at < fields + count; at++)
    if (at->found != at->released) FAIL("%s has moved from %zu to %zu", at->name, at->released, at->found);
}

TEST(public_structs_stay_in_place) {
  assert_in_place(PROBLEM, FT_COUNT(PROBLEM));
  assert_int_equal(offsetof(flasht_kernel_info, origin), 32);
}

TEST(kernel_parameters_stay_in_place) { assert_in_place(PARAMETERS, FT_COUNT(PARAMETERS)); }

int main(void) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(public_structs_stay_in_place),
                                     cmocka_unit_test(kernel_parameters_stay_in_place)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
