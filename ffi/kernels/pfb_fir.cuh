// The filter bank's FIR: y[s, input, n] = sum_i taps[i, n] x[(s + i) FRAME + n + offset[input], input].
//
// x is TAIL samples followed by `samples`. `head` holds the first ones and enough of the others for any load that
// starts among them, so the two are never joined in full. Both hold INPUTS streams of `Sample`, with strides given as
// constants. The offsets are zero unless BY_INPUT. A point is one complex sample or, if REAL, two real ones that are
// APART samples apart.
//
// A thread owns one point of one input for RUN spectra. Its weights and a sliding window stay in registers, so each
// sample is loaded and converted once, and the next STEP frames are in flight while it sums.
#pragma once

constexpr int FRAME = REAL ? 2 * POINTS : POINTS;
constexpr i64 PART_STRIDE = REAL ? i64(APART) * TIME_STRIDE : 1;  // From the first number of a point to the second.
constexpr i64 FRAME_STRIDE = i64(FRAME) * TIME_STRIDE;
constexpr int RUNS = ceil_div(SPECTRA, RUN);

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

  // Frames past the end are left as they are. They reach only spectra that do not count.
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
      if (PART_STRIDE > 1) prefetch_to_l2(first + i * FRAME_STRIDE + PART_STRIDE);
    }
  }
};

// Where a run starts. Those past the last one are empty.
DEVICE int first_spectrum(i64 run) { return min(run * RUN, i64(SPECTRA)); }

// The samples that one point of STEP spectra draws on.
struct Window {
  Cursor cursor;
  float2 points[TAPS - 1 + STEP];
  Point fresh[STEP] = {};

  // From the kernel's first three operands, for the point that starts at sample `phase` of each frame.
  DEVICE Window(const Sample* head, const Sample* samples, const int* offsets, const Batch& batch, int item, i64 input,
                int phase, int spectrum) {
    constexpr i64 NUMBERS = (REAL ? 1 : 2) * INPUTS;
    const i64 time = i64(spectrum) * FRAME + phase + (BY_INPUT ? offsets[batch.item(2, item) * INPUTS + input] : 0);
    head += batch.item(0, item) * NUMBERS * HEAD + input * HEAD_INPUT_STRIDE + time * TIME_STRIDE;
    samples += batch.item(1, item) * NUMBERS * LENGTH + input * INPUT_STRIDE + (time - TAIL) * TIME_STRIDE;
    const int head_frames = TAIL ? ceil_div(max(TAIL - time, i64(0)), FRAME) : 0;
    cursor = {head_frames ? head : samples, samples - head, head_frames, min(RUN, SPECTRA - spectrum) + TAPS - 1};

    Point oldest[TAPS] = {};
    cursor.next<TAPS - 1>(oldest);
    cursor.next<STEP>(fresh);
#pragma unroll
    for (int i = 0; i < TAPS; ++i) points[i] = oldest[i].widened();
  }

  // Moves on by STEP spectra, and calls visit(spectrum, tap, point) for each point that a tap weighs.
  template <typename Visit>
  DEVICE void step(Visit visit) {
#pragma unroll
    for (int s = 0; s < STEP; ++s) points[TAPS - 1 + s] = fresh[s].widened();
    cursor.next<STEP>(fresh);
    cursor.prefetch();
#pragma unroll
    for (int i = 0; i < TAPS; ++i) {
#pragma unroll
      for (int s = 0; s < STEP; ++s) visit(s, i, points[s + i]);
    }
#pragma unroll
    for (int i = 0; i < TAPS - 1; ++i) points[i] = points[i + STEP];
  }
};

// Part by part.
DEVICE void add_product(float2& sum, float2 a, float2 b) { sum.x += a.x * b.x, sum.y += a.y * b.y; }

struct Fir {
  Window window;
  float2 weights[TAPS];

  // The taps are the kernel's fourth operand.
  DEVICE Fir(const Sample* head, const Sample* samples, const int* offsets, const float* taps, const Batch& batch,
             int item, i64 input, int phase, int spectrum)
      : window(head, samples, offsets, batch, item, input, phase, spectrum) {
    taps += batch.item(3, item) * i64(TAPS) * FRAME + phase;
#pragma unroll
    for (int i = 0; i < TAPS; ++i) weights[i] = {__ldg(taps + i * FRAME), __ldg(taps + i * FRAME + REAL * APART)};
  }

  // Adds the point in the next STEP spectra to `sums`.
  DEVICE void step(float2 (&sums)[STEP]) {
    window.step([&](int s, int i, float2 point) { add_product(sums[s], weights[i], point); });
  }
};
