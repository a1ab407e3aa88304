// The rest of the FFT that pfb_fold.cu began, and all that follows it: from that kernel's result to (POINTS, ROWS)
// voltages. See pfb.cuh for the other operands.
//
// The first pass had RADIX bins. For one of them and one row, a DFT across the WIDTH columns, shifted in frequency by
// bin / RADIX, gives channels `bin + k RADIX`. Of a real frame's, the upper half are the conjugates of the channels
// that bin `RADIX - bin` would give, so those need no DFT of their own.
//
// A block takes one bin of TILE rows. A TEAM of threads transforms each row in place, in passes of sizes FIRST, SECOND
// and THIRD, where 1 stands for none. The last pass has the rows across the lanes, so voltages go straight from
// registers to their places in the result, with no transpose afterwards.
#include "pfb.cuh"

constexpr int RADIX = REAL ? 2 * HEIGHT : HEIGHT, BINS = COUNTS, THREADS = TILE * TEAM, PITCH = WIDTH | 1;
constexpr int TILES = ceil_div(ROWS, TILE), BLOCKS = ceil_div(TILES, GROUP) * GROUP * BINS;

// Stores the SIZE results of a DFT of the last pass, which are evenly spread over the frame's frequencies.
struct Channels {
  Row row;
  Voltage* out;
  int bin;

  // Whether the bin's values are real, so that its upper half only mirrors its lower half.
  DEVICE bool own_mirror() const { return REAL && bin % HEIGHT == 0; }

  template <int SIZE>
  DEVICE void store(const float2* v, int frequency) {
    constexpr int FRAME = RADIX * WIDTH, STEP = FRAME / SIZE;
    const int first = bin + frequency * RADIX;
    auto put = [&](int base, int offset, float2 value) {
      row.finish((out + i64(base) * ROWS)[i64(offset) * ROWS], value, base + offset);
    };
    auto lower = [&](int j) { put(first, j * STEP + (REAL ? 0 : FRAME / 2), v[j]); };
    auto upper = [&](int j) {
      REAL ? put(-first, FRAME - j * STEP, conjugate(v[j])) : put(first, j * STEP - FRAME / 2, v[j]);
    };
    const bool middle_is_lower = first + SIZE / 2 * STEP < FRAME / 2;
#pragma unroll
    for (int j = 0; j < SIZE / 2; ++j) lower(j);
    if (SIZE % 2 && middle_is_lower) lower(SIZE / 2);
    if (own_mirror()) return;
    if (SIZE % 2 && !middle_is_lower) upper(SIZE / 2);
#pragma unroll
    for (int j = (SIZE + 1) / 2; j < SIZE; ++j) upper(j);
  }
};

// A pass of DFTs of SIZE points, after passes whose sizes multiply to DONE.
template <int DONE, int SIZE>
struct Pass {
  static constexpr int LENGTH = DONE * SIZE, STRIDE = WIDTH / LENGTH, DFTS = WIDTH / SIZE, EACH = ceil_div(DFTS, TEAM);

  // Twiddle factors, at twiddles[LENGTH + frequency SIZE + point].
  static DEVICE void tabulate(float2* twiddles, int bin) {
#pragma unroll
    for (int first = 0; first < LENGTH && SIZE > 1; first += THREADS) {
      const u32 i = first + threadIdx.x;
      if (i < LENGTH) twiddles[LENGTH + i] = root_of_unity(i % SIZE * (i / SIZE * RADIX + bin), LENGTH * RADIX);
    }
  }

  // Calls work(i, number) for each of a member's DFTs: its i-th is DFT `number` of the row.
  template <typename Work>
  static DEVICE void for_each(u32 member, Work work) {
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
      if ((i + 1) * TEAM <= DFTS || member + i * TEAM < DFTS) work(i, member + i * TEAM);
    }
  }

  static DEVICE int place(u32 number) { return number / STRIDE * STRIDE * SIZE + number % STRIDE; }

  // Transforms the points, and leaves them in the row's buffer. The last pass stores them as channels instead.
  static DEVICE void transform(float2* v, u32 number, float2* buffer, const float2* twiddles, Channels& channels) {
    const u32 digits = number / STRIDE, frequency = DONE > FIRST ? digits / SECOND + digits % SECOND * FIRST : digits;
#pragma unroll
    for (int j = 1; j < SIZE; ++j) v[j] = v[j] * twiddles[LENGTH + frequency * SIZE + j];
    dft<SIZE>(v);
    if constexpr (STRIDE == 1) {
      channels.store<SIZE>(v, frequency);
    } else {
#pragma unroll
      for (int j = 0; j < SIZE; ++j) buffer[place(number) + j * STRIDE] = v[j];
    }
  }

  // A pass after the first.
  static DEVICE void run(u32 member, float2* buffer, const float2* twiddles, Channels& channels) {
    if constexpr (SIZE > 1) {
      __syncthreads();
      for_each(member, [&](int, u32 number) {
        float2 v[SIZE];
#pragma unroll
        for (int j = 0; j < SIZE; ++j) v[j] = buffer[place(number) + j * STRIDE];
        transform(v, number, buffer, twiddles, channels);
      });
    }
  }
};
using First = Pass<1, FIRST>;
using Second = Pass<FIRST, SECOND>;
using Third = Pass<FIRST * SECOND, THIRD>;

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT) void kernel(
    const float2* __restrict__ folded, const float2* gains, const bool* valid, const u32* seeds,
    Voltage* __restrict__ out, int* clipped, const __grid_constant__ Batch batch) {
  extern __shared__ __align__(16) float2 twiddles[];
  float2* const buffers = twiddles + 2 * WIDTH;
  int* const counts = reinterpret_cast<int*>(buffers + TILE * PITCH);
  // GROUP neighbouring tiles run together, so that their stores meet in the L2 cache.
  const u32 item = blockIdx.x / BLOCKS, block = blockIdx.x % BLOCKS, thread = threadIdx.x;
  const int bin = block / GROUP % BINS, tile = block / (GROUP * BINS) * GROUP + block % GROUP;
  if (tile >= TILES) return;

  // The first pass has only as many rows across the lanes as lie side by side in memory.
  const u32 loader = thread / ABREAST % TEAM, loaded = thread / (ABREAST * TEAM) * ABREAST + thread % ABREAST;
  constexpr u32 INTERLEAVED = BY_INPUT ? 1 : INPUTS;
  const u32 source = clamped_row(i64(tile) * TILE + loaded), beside = source % INTERLEAVED;
  folded += ((batch.item(0, item) * HEIGHT + bin % HEIGHT) * ROWS + source - beside) * WIDTH + beside;
  float2 v[First::EACH][FIRST];
  First::for_each(loader, [&](int i, u32 number) {
#pragma unroll
    for (int j = 0; j < FIRST; ++j) v[i][j] = __ldg(folded + (number + i64(j) * First::STRIDE) * INTERLEAVED);
  });

  const int member = thread / TILE, lane = thread % TILE, row = clamped_row(i64(tile) * TILE + lane);
  const RowOperands operands = RowOperands{gains, valid, seeds, clipped}.of(batch, item);
  Channels channels{Row(operands, row), out + i64(item) * POINTS * ROWS + row, bin};
  First::tabulate(twiddles, bin), Second::tabulate(twiddles, bin), Third::tabulate(twiddles, bin);
  if (member == 0) counts[lane] = 0;
  __syncthreads();

  First::for_each(loader, [&](int i, u32 number) {
    if (channels.own_mirror()) {
#pragma unroll
      for (int j = 0; j < FIRST; ++j) v[i][j] = {bin ? v[i][j].y : v[i][j].x, 0};
    }
    First::transform(v[i], number, buffers + loaded * PITCH, twiddles, channels);
  });
  Second::run(member, buffers + lane * PITCH, twiddles, channels);
  Third::run(member, buffers + lane * PITCH, twiddles, channels);

  if constexpr (QUANTIZE) {
    if (channels.row.clipped) atomicAdd(counts + lane, channels.row.clipped);
    __syncthreads();
    if (member == 0) channels.row.store_count(bin, counts[lane]);
  }
}
