// 16 bytes into shared memory, or zeros where they do not exist.
DEVICE void copy_piece(u32 to, u64 from, bool exists) {
@if schedule.copies == "plain" then
  shared_store(to, exists ? global_load(from) : Words{});
@else
  copy_async(to, from, exists);
@end
}
@if layout.packs_heads then

${include("pipeline/gather.cu")}
@end
