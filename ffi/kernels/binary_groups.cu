// Convolutions whose groups have GROUP_LENGTH <= 32 channels, depthwise ones among them.
//
//   a (image, y, x, TAP_WORDS), all LENGTH channels packed together,  b (TAPS, COLUMNS),  thresholds (COLUMNS)
//
// Such groups would leave most of a tensor core's tile empty. Here a block gathers the windows of TILE_ROWS rows into
// shared memory, with the taps of a word side by side. A lane takes one column, and shifts its group's bits of several
// taps into one bundle. So a population count, the slowest instruction, covers up to 32 signs whatever the group.
#include "binary_window.cuh"

constexpr int THREADS = 32 * WARPS, TILES = ceil_div(ROWS, TILE_ROWS);
constexpr int BUNDLE_TAPS = 32 / GROUP_LENGTH, BUNDLES = ceil_div(TAPS, BUNDLE_TAPS);
constexpr int GROUP_COLUMNS = COLUMNS / (LENGTH / GROUP_LENGTH);
constexpr bool STRADDLES = 32 % GROUP_LENGTH != 0;  // Whether a group may lie in two words.

// Appends the top GROUP_LENGTH bits of `field`.
DEVICE u32 append(u32 bundle, u32 field) { return __funnelshift_lc(field, bundle, GROUP_LENGTH); }

extern "C" __global__ __launch_bounds__(THREADS) void kernel(
    const u32* a, const u32* b, const int* thresholds, u32* out, const __grid_constant__ Batch batch) {
  __shared__ __align__(16) u32 windows[TILE_ROWS][TAP_WORDS][ceil_div(TAPS, 4) * 4];
  __shared__ u32 used[TILE_ROWS][BUNDLES];  // The bits of each bundle that count.
  __shared__ int counted[TILE_ROWS];
  const u32 item = blockIdx.x / TILES;
  const int lane = threadIdx.x % 32, tile_row = blockIdx.x % TILES * TILE_ROWS, rows = min(TILE_ROWS, ROWS - tile_row);
  a += batch.item(0, item) * A_SIZE;
  b += batch.item(1, item) * TAPS * COLUMNS;
  thresholds += batch.item(2, item) * COLUMNS;
  out += item * RESULT_SIZE + i64(tile_row) * RESULT_WORDS;

  for (u32 i = threadIdx.x; i < TILE_ROWS * TAP_WORDS; i += THREADS) {
    const u32 row = i / TAP_WORDS, word = i % TAP_WORDS;
    const Window window = Window::of_row(a, tile_row + row);
    u32 bits[BUNDLES] = {};
    int count = 0;
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) {
      const u32* from;
      const bool inside = window.find(tap * TAP_WORDS, from), counts = inside || PAD_VALUE != 0;
      windows[row][word][tap] = inside ? __ldg(from + word) : PAD_VALUE > 0 ? ~0u : 0;
      bits[tap / BUNDLE_TAPS] = append(bits[tap / BUNDLE_TAPS], counts ? ~0u : 0);
      count += counts * GROUP_LENGTH;
    }
    if (word == 0) {
#pragma unroll
      for (int j = 0; j < BUNDLES; ++j) used[row][j] = bits[j];
      counted[row] = count;
    }
  }
  __syncthreads();

  for (int first = warp_index() * 32; first < COLUMNS; first += THREADS) {
    const int column = min(first + lane, COLUMNS - 1), threshold = PACKED ? thresholds[column] : 0;
    const bool exists = first + lane < COLUMNS;
    const u32 last_bit = (column / GROUP_COLUMNS + 1) * GROUP_LENGTH - 1;
    const u32 high = last_bit / 32, low = max(high, 1u) - 1, shift = 31 - last_bit % 32;
    u32 weights[BUNDLES] = {}, own_row = 0;
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) {
      u32& bundle = weights[tap / BUNDLE_TAPS];
      bundle = append(bundle, b[i64(tap) * COLUMNS + column] << (32 - GROUP_LENGTH));
    }
#pragma unroll(TAPS <= 9 ? 4 : 1)
    for (int row = 0; row < rows; ++row) {
      u32 bundle = 0;
      int differing = 0;
#pragma unroll
      for (int tap = 0; tap < TAPS; ++tap) {
        const u32 upper = windows[row][high][tap], lower = STRADDLES ? windows[row][low][tap] : 0;
        bundle = append(bundle, GROUP_LENGTH == 32 ? upper : __funnelshift_l(lower, upper, shift));
        if (const int j = tap / BUNDLE_TAPS; (tap + 1) % BUNDLE_TAPS == 0 || tap == TAPS - 1)
          differing += __popc((bundle ^ weights[j]) & used[row][j]);
      }
      const int sum = counted[row] - 2 * differing;
      if constexpr (PACKED) {
        const u32 word = __ballot_sync(~0u, exists && sum >= threshold);
        own_row = lane == row ? word : own_row;
      } else if (exists) {
        out[i64(row) * COLUMNS + column] = encode(sum);
      }
    }
    if (PACKED && lane < rows) out[i64(lane) * RESULT_WORDS + first / 32] = own_row;
  }
}
