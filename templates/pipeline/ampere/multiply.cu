// d += a b, 16 x 8 x 16.
DEVICE void multiply(float *d, const u32 *a, u32 b0, u32 b1) {
@if schedule.mma_k == 8 then
  mma_shallow<FORMAT>(d, a, b0);
  mma_shallow<FORMAT>(d, a + 2, b1);
@else
  mma<FORMAT>(d, a, b0, b1);
@end
}
