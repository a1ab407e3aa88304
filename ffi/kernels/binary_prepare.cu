// Prepares both operands of binary_wgmma.cu in one launch, reading each once.
//
//   a (ROWS, WORDS)     ->  ones (ROWS)
//                           aligned (ROWS, STRIDE): a copy, only if the copy engine cannot address the rows of a
//   b (WORDS, COLUMNS)  ->  turned (OFFSETS, STRIDE): a column to a row, in the order of `patch_column`, spare bits 0
//                           offsets (OFFSETS): see binary_patch.cuh. thresholds (COLUMNS) are read only if PACKED
//
// The first blocks take 32 columns each, and the others ROWS_PER_WARP rows a warp.
#include "binary_patch.cuh"

constexpr int COLUMN_BLOCKS = OFFSETS / 32, STRIDE = ceil_div(WORDS, 8) * 8;
constexpr bool COPY_ROWS = WORDS % 4 != 0;
constexpr int BLOCKS = COLUMN_BLOCKS + ceil_div(ROWS, WARPS * ROWS_PER_WARP);

DEVICE void count_rows(const u32* a, int* ones, u32* aligned, int first_row) {
  const int lane = threadIdx.x % 32;
  int counts[ROWS_PER_WARP] = {};
#pragma unroll 2
  for (int first = 4 * lane; first < STRIDE; first += 128) {
    u32 words[ROWS_PER_WARP][4];
#pragma unroll
    for (int r = 0; r < ROWS_PER_WARP; ++r)
      load_words<WORDS>(words[r], a + i64(min(first_row + r, ROWS - 1)) * WORDS + first, WORDS - first);
#pragma unroll
    for (int r = 0; r < ROWS_PER_WARP; ++r) {
      const u32(&four)[4] = words[r];
#pragma unroll
      for (int i = 0; i < 4; ++i) counts[r] += __popc(four[i] & used_bits(first + i));
      uint4* to = reinterpret_cast<uint4*>(aligned + i64(first_row + r) * STRIDE + first);
      if (COPY_ROWS && first_row + r < ROWS) *to = make_uint4(four[0], four[1], four[2], four[3]);
    }
  }
#pragma unroll
  for (int r = 0; r < ROWS_PER_WARP; ++r) {
    const int total = __reduce_add_sync(~0u, counts[r]);
    if (lane == 0 && first_row + r < ROWS) ones[first_row + r] = total;
  }
}

DEVICE void turn_columns(const u32* b, const int* thresholds, u32* turned, int* offsets, int first_column) {
  constexpr int STEP = 32 * WARPS;
  __shared__ u32 tile[32][STEP + 1];
  __shared__ int partial[WARPS][32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, column = first_column + patch_column(lane / 8, lane % 8);
  int count = 0;
  for (int first = 32 * warp; first < WORDS; first += STEP) {  // A warp turns 32 x 32 words.
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const u32 word = first + i < WORDS && column < COLUMNS ? __ldg(b + i64(first + i) * COLUMNS + column) : 0;
      count += __popc(tile[lane][32 * warp + i] = word & used_bits(first + i));
    }
    __syncwarp();
    if (first + lane < STRIDE)
#pragma unroll
      for (int i = 0; i < 32; ++i) turned[i64(first_column + i) * STRIDE + first + lane] = tile[i][32 * warp + lane];
    __syncwarp();
  }
  partial[warp][lane] = count;
  __syncthreads();
  if (warp != 0) return;
#pragma unroll
  for (int i = 1; i < WARPS; ++i) count += partial[i][lane];
  const int threshold = PACKED && column < COLUMNS ? max(-LENGTH, min(thresholds[column], LENGTH + 1)) : 0;
  offsets[column] = LENGTH - 2 * count - threshold;
}

extern "C" __global__ __launch_bounds__(32 * WARPS) void kernel(
    const u32* a, const u32* b, const int* thresholds, u32* turned, int* ones, int* offsets, u32* aligned,
    const __grid_constant__ Batch batch) {
  const i64 item = blockIdx.x / BLOCKS;
  const int block = blockIdx.x % BLOCKS;
  if (block < COLUMN_BLOCKS)
    turn_columns(b + batch.item(1, item) * WORDS * COLUMNS, thresholds + batch.item(2, item) * COLUMNS,
                 turned + item * OFFSETS * STRIDE, offsets + item * OFFSETS, 32 * block);
  else
    count_rows(a + batch.item(0, item) * ROWS * WORDS, ones + item * ROWS, aligned + item * ROWS * STRIDE,
               ((block - COLUMN_BLOCKS) * WARPS + threadIdx.x / 32) * ROWS_PER_WARP);
}
