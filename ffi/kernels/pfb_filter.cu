// The filter bank's FIR: out[s, input, n] = sum_i taps[i, n] x[(s + i) FRAME + n + offset[input], input].
//
// x is TAIL samples followed by `samples`. `head` holds the first ones and enough of the others for any load that
// starts among them, so the two are never joined in full. Both hold INPUTS streams of `Sample`, with strides given as
// constants. out is (SPECTRA, INPUTS, POINTS) of float2. A point is one complex sample or, if REAL, two consecutive
// real ones, which makes the FFT that follows half as long.
//
// A thread owns one point of one input for RUN spectra. Its weights and a sliding window stay in registers, so each
// sample is loaded and converted once, and the next STEP frames are in flight while it sums. A block is LANES inputs
// by COLUMNS points: it loads with inputs across the lanes and, after a turn in shared memory, stores with points
// across them.

constexpr int FRAME = REAL ? 2 * POINTS : POINTS;
constexpr int PART_STRIDE = REAL ? TIME_STRIDE : 1;  // From the first number of a point to the second.
constexpr i64 FRAME_STRIDE = i64(FRAME) * TIME_STRIDE;
constexpr int INPUT_TILES = ceil_div(INPUTS, LANES);
constexpr int RUNS = ceil_div(SPECTRA, RUN);
constexpr int BLOCKS = INPUT_TILES * ceil_div(i64(RUNS) * POINTS, COLUMNS);

// The compiler would widen a narrow value right after its load, and so wait for it. These loads widen it themselves.
DEVICE int load_widened(const i8* from) {
  int value;
  asm volatile("ld.global.nc.s8 %0, [%1];" : "=r"(value) : "l"(from));
  return value;
}
DEVICE int load_widened(const i16* from) {
  int value;
  asm volatile("ld.global.nc.s16 %0, [%1];" : "=r"(value) : "l"(from));
  return value;
}
DEVICE float load_widened(const float* from) { return __ldg(from); }

DEVICE void prefetch_to_l2(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

struct Point {
  decltype(+Sample()) first, second;
  DEVICE float2 widened() const { return {float(first), float(second)}; }
};

// One point of one input, frame after frame.
struct Cursor {
  const Sample* first;
  i64 jump;         // From an address in the head to the same sample's in the others.
  int head_frames;  // How many of the frames to come have this point in the tail.
  int frames;       // How many there are.

  // Frames past the end are left as they are. They reach only spectra that are not stored.
  template <int COUNT, int SIZE>
  DEVICE void next(Point (&points)[SIZE]) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const Sample* point = first + i * FRAME_STRIDE;
      if (i < frames) points[i] = {load_widened(point), load_widened(point + PART_STRIDE)};
    }
    first += COUNT * FRAME_STRIDE + (0 < head_frames && head_frames <= COUNT ? jump : 0);
    head_frames -= COUNT, frames -= COUNT;
  }

  // Asks for the next step to be in L2. Threads that share a sector each take one of its frames.
  DEVICE void prefetch() const {
    const int i = threadIdx.x % STEP;
    if (head_frames <= 0 && i < frames) {
      prefetch_to_l2(first + i * FRAME_STRIDE);
      if (REAL && LANES > 1) prefetch_to_l2(first + i * FRAME_STRIDE + PART_STRIDE);
    }
  }
};

struct Place {
  int input, point, spectrum;  // The first spectrum of the run.

  DEVICE Place(int block, int lane, int column) {
    const i64 index = i64(block / INPUT_TILES) * COLUMNS + column;
    input = block % INPUT_TILES * LANES + lane, point = index % POINTS;
    spectrum = min(index / POINTS * RUN, i64(SPECTRA));
  }
};

extern "C" __global__ __launch_bounds__(LANES * COLUMNS, RESIDENT) void kernel(
    const Sample* __restrict__ head, const Sample* __restrict__ samples, const float* __restrict__ taps,
    const int* __restrict__ offsets, float2* __restrict__ out, const __grid_constant__ Batch batch) {
  __shared__ float2 turn[2][STEP][LANES][COLUMNS + 1];
  const int item = blockIdx.x / BLOCKS, block = blockIdx.x % BLOCKS;
  const int lane = threadIdx.x % LANES, column = threadIdx.x / LANES;
  const int stored_lane = threadIdx.x / COLUMNS, stored_column = threadIdx.x % COLUMNS;
  const Place own(block, lane, column), stored(block, stored_lane, stored_column);

  constexpr i64 NUMBERS = (REAL ? 1 : 2) * INPUTS;
  const i64 input = min(own.input, INPUTS - 1);
  const int phase = REAL ? 2 * own.point : own.point;
  const i64 time = i64(own.spectrum) * FRAME + phase + offsets[batch.item(3, item) * i64(INPUTS) + input];
  head += batch.item(0, item) * NUMBERS * HEAD + input * HEAD_INPUT_STRIDE + time * TIME_STRIDE;
  samples += batch.item(1, item) * NUMBERS * LENGTH + input * INPUT_STRIDE + (time - TAIL) * TIME_STRIDE;
  const int head_frames = TAIL ? ceil_div(max(TAIL - time, i64(0)), FRAME) : 0;
  Cursor cursor{head_frames ? head : samples, samples - head, head_frames, min(RUN, SPECTRA - own.spectrum) + TAPS - 1};
  taps += batch.item(2, item) * i64(TAPS) * FRAME + phase;
  out += ((i64(item) * SPECTRA + stored.spectrum) * INPUTS + stored.input) * POINTS + stored.point;
  int unstored = stored.input < INPUTS ? min(RUN, SPECTRA - stored.spectrum) : 0;

  float2 weights[TAPS], window[TAPS - 1 + STEP];
  Point oldest[TAPS] = {}, fresh[STEP] = {};
  cursor.next<TAPS - 1>(oldest);
  cursor.next<STEP>(fresh);
#pragma unroll
  for (int i = 0; i < TAPS; ++i) {
    weights[i] = {taps[i * FRAME], taps[i * FRAME + REAL]};
    window[i] = oldest[i].widened();
  }

#pragma unroll 1
  for (int step = 0; step < RUN / STEP; ++step, unstored -= STEP, out += i64(STEP) * INPUTS * POINTS) {
#pragma unroll
    for (int s = 0; s < STEP; ++s) window[TAPS - 1 + s] = fresh[s].widened();
    cursor.next<STEP>(fresh);
    cursor.prefetch();

    float2 sums[STEP] = {};
#pragma unroll
    for (int i = 0; i < TAPS; ++i) {
#pragma unroll
      for (int s = 0; s < STEP; ++s) {
        sums[s].x += weights[i].x * window[s + i].x;
        sums[s].y += weights[i].y * window[s + i].y;
      }
    }
#pragma unroll
    for (int i = 0; i < TAPS - 1; ++i) window[i] = window[i + STEP];

    if constexpr (LANES > 1) {
#pragma unroll
      for (int s = 0; s < STEP; ++s) turn[step % 2][s][lane][column] = sums[s];
      __syncthreads();
#pragma unroll
      for (int s = 0; s < STEP; ++s) sums[s] = turn[step % 2][s][stored_lane][stored_column];
    }
#pragma unroll
    for (int s = 0; s < STEP; ++s) {
      if (s < unstored) out[i64(s) * INPUTS * POINTS] = sums[s];
    }
  }
}
