// Visibilities on dp4a, for GPUs without int8 tensor cores. Layouts and the complex product: correlate.cuh.
//
// A block stages 64 samples of its rows and columns in shared memory, two samples to a word. Each of its 16 x 16
// threads keeps a square of visibilities in registers, so that a word it reads serves several products.
#include "correlate.cuh"

constexpr int EACH = WIDTH / 16, WORDS = 32;

extern "C" __global__ __launch_bounds__(256) void kernel(
    const u16* __restrict__ voltages, int2* __restrict__ result, const __grid_constant__ Batch) {
  __shared__ union {
    u32 words[2][WORDS][WIDTH];
    Visibilities tile;
  } shared;
  __shared__ int column_sums[WIDTH];
  const Work work;
  const int row = threadIdx.x / 16, column = threadIdx.x % 16, sides = work.diagonal() ? 1 : 2;
  voltages += work.begin * INPUTS;

  int re[EACH][EACH] = {}, im[EACH][EACH] = {}, sums[EACH] = {};
  for (int start = 0; start < work.samples; start += 2 * WORDS) {
    for (int side = 0; side < sides; ++side)
#pragma unroll
      for (int e = threadIdx.x; e < WORDS * WIDTH; e += 256) {
        const int input = (side ? work.first_column : work.first_row) + e % WIDTH, time = start + e / WIDTH * 2;
        auto sample = [&](int t) { return input < INPUTS && t < work.samples ? voltages[i64(t) * INPUTS + input] : 0u; };
        shared.words[side][e / WIDTH][e % WIDTH] = sample(time) | sample(time + 1) << 16;
      }
    __syncthreads();
#pragma unroll 4
    for (int k = 0; k < WORDS; ++k)
#pragma unroll
      for (int n = 0; n < EACH; ++n) {
        const int b = shared.words[sides - 1][k][16 * n + column];
        if (SIDE > 1) sums[n] = add_imaginary(b, sums[n]);
#pragma unroll
        for (int m = SIDE == 1 ? n : 0; m < EACH; ++m) {
          const int a = shared.words[0][k][16 * m + row];
          re[m][n] = __dp4a(a, b, re[m][n]), im[m][n] = __dp4a(int(rotated(a)), b, im[m][n]);
        }
      }
    __syncthreads();
  }

#pragma unroll
  for (int e = 0; e < EACH * EACH; ++e) {
    const int m = e / EACH, n = e % EACH, i = 16 * m + row, j = 16 * n + column;
    if (shared.tile.holds(i, j)) shared.tile.re(i, j) = re[m][n], shared.tile.im(i, j) = im[m][n];
    if (i == 0) column_sums[j] = sums[n];
  }
  __syncthreads();
  shared.tile.store<256>(work, column_sums, result);
}
