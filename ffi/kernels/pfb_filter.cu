// The filter bank's FIR: out[s, input, n] = sum_i taps[i, n] x[(s + i) FRAME + n + offset[input], input].
//
// x is `tail`, less a spare last sample, followed by `samples`; they are never joined in memory. Both hold INPUTS
// streams of `Sample`, with the strides given as constants. out is (SPECTRA, INPUTS, POINTS) of float2. A point is one
// complex sample or, if REAL, two consecutive real ones, which makes the FFT that follows half as long.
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

struct Point {
  decltype(+Sample()) first, second;  // As wide as a register.
  DEVICE float2 widened() const { return {float(first), float(second)}; }
};

// One input's samples.
struct Stream {
  const Sample *tail, *samples;

  // Past the end this repeats the last sample, which reaches only spectra that are not stored.
  DEVICE const Sample* at(i64 time) const {
    time = min(time, i64(TAIL) + LENGTH - 1);
    return time < TAIL ? tail + time * TIME_STRIDE : samples + (time - TAIL) * TIME_STRIDE;
  }

  // The points at `time` and at the same place in the following frames.
  template <int COUNT>
  DEVICE void load(Point (&points)[COUNT], i64 time) const {
    const i64 last = time + i64(COUNT - 1) * FRAME + REAL;
    if (last < TAIL || (time >= TAIL && last < i64(TAIL) + LENGTH)) {
      const Sample* first = at(time);
#pragma unroll
      for (int i = 0; i < COUNT; ++i) points[i] = {first[i * FRAME_STRIDE], first[i * FRAME_STRIDE + PART_STRIDE]};
    } else {
#pragma unroll
      for (int i = 0; i < COUNT; ++i, time += FRAME) points[i] = {*at(time), REAL ? *at(time + 1) : at(time)[1]};
    }
  }
};

struct Place {
  int input, point;
  i64 spectrum;  // The first of the run.

  DEVICE Place(int block, int lane, int column) {
    const i64 index = i64(block / INPUT_TILES) * COLUMNS + column;
    input = block % INPUT_TILES * LANES + lane, point = index % POINTS, spectrum = index / POINTS * RUN;
  }
};

extern "C" __global__ __launch_bounds__(LANES * COLUMNS, RESIDENT) void kernel(
    const Sample* __restrict__ tail, const Sample* __restrict__ samples, const float* __restrict__ taps,
    const int* __restrict__ offsets, float2* __restrict__ out, const __grid_constant__ Batch batch) {
  __shared__ float2 turn[2][STEP][LANES][COLUMNS + 1];
  const int item = blockIdx.x / BLOCKS, block = blockIdx.x % BLOCKS;
  const int lane = threadIdx.x % LANES, column = threadIdx.x / LANES;
  const int stored_lane = threadIdx.x / COLUMNS, stored_column = threadIdx.x % COLUMNS;
  const Place own(block, lane, column), stored(block, stored_lane, stored_column);

  constexpr i64 NUMBERS = (REAL ? 1 : 2) * INPUTS;
  const i64 input = min(own.input, INPUTS - 1);
  const Stream stream{tail + batch.item(0, item) * NUMBERS * (TAIL + 1) + input * TAIL_INPUT_STRIDE,
                      samples + batch.item(1, item) * NUMBERS * LENGTH + input * INPUT_STRIDE};
  const int phase = REAL ? 2 * own.point : own.point;
  i64 time = own.spectrum * FRAME + phase + offsets[batch.item(3, item) * i64(INPUTS) + input];
  taps += batch.item(2, item) * i64(TAPS) * FRAME + phase;
  out += ((i64(item) * SPECTRA + stored.spectrum) * INPUTS + stored.input) * POINTS + stored.point;
  int unstored = stored.input < INPUTS ? min(i64(RUN), SPECTRA - stored.spectrum) : 0;

  float2 weights[TAPS], window[TAPS - 1 + STEP];
  Point oldest[TAPS], fresh[STEP];
  stream.load(oldest, time);
  stream.load(fresh, time += i64(TAPS - 1) * FRAME);
#pragma unroll
  for (int i = 0; i < TAPS; ++i) {
    weights[i] = {taps[i * FRAME], taps[i * FRAME + REAL]};
    window[i] = oldest[i].widened();
  }

#pragma unroll 1
  for (int step = 0; step < RUN / STEP; ++step, unstored -= STEP, out += i64(STEP) * INPUTS * POINTS) {
#pragma unroll
    for (int s = 0; s < STEP; ++s) window[TAPS - 1 + s] = fresh[s].widened();
    if (step + 1 < RUN / STEP) stream.load(fresh, time += i64(STEP) * FRAME);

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
