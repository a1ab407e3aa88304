// Visibilities on Hopper's wgmma, in tiles of up to 128 x 128. Layouts and the complex product: correlate.cuh.
//
// Two warp groups copy and transpose panels. Two more multiply, 64 rows each. Their rows pass through registers, where
// rotating them is cheap. On the diagonal, the square below it mirrors the one above: one group computes its real part
// and the other its imaginary part, which saves a quarter of the work. Shared memory's bandwidth is the limit.
#include "correlate_panel.cuh"
#include "hopper.cuh"

constexpr int PANEL_BYTES = 128 * 128, MULTIPLIERS = 256, LOADERS = 8, THREADS = MULTIPLIERS + 32 * LOADERS;
enum { ALL_MULTIPLIED = 1, TILE_COMPLETE };

// Shared memory holds 14 panels. Columns have a ring of RAW copies and one of READY transposed panels. On the diagonal
// they are the rows too. Elsewhere rows have the same rings or, if aligned, stay where they were copied: the
// multipliers then transpose them as they load them.
template <bool DIAGONAL>
struct Rings {
  static constexpr int RAW = DIAGONAL ? 8 : 4, READY = DIAGONAL ? 6 : 3, BOTH = RAW + READY;
  static constexpr bool ROWS_STAY = !DIAGONAL && INPUTS % 8 == 0;
  u32 start;

  DEVICE u32 ready_columns(u32 panel) const { return start + panel % READY * PANEL_BYTES; }
  DEVICE u32 raw_columns(u32 panel) const { return start + (READY + panel % RAW) * PANEL_BYTES; }
  DEVICE u32 ready_rows(u32 panel) const { return ROWS_STAY ? raw_rows(panel) : ready_columns(panel) + !DIAGONAL * BOTH * PANEL_BYTES; }
  DEVICE u32 raw_rows(u32 panel) const { return start + (BOTH + (ROWS_STAY ? panel % BOTH : READY + panel % RAW)) * PANEL_BYTES; }
};

struct Shared {
  u64 full[Rings<true>::READY], empty[Rings<true>::READY];
  int column_sums[WIDTH];
};

template <bool DIAGONAL>
DEVICE void prepare(const char* voltages, const Work& work, Rings<DIAGONAL> rings, Shared& shared) {
  PanelLoader<LOADERS, false> rows(voltages, work, work.first_row, warp_index() % LOADERS);
  PanelLoader<LOADERS, !DIAGONAL> columns(voltages, work, work.first_column, warp_index() % LOADERS);
  const int panels = count_panels(work);
#pragma unroll 1
  for (int panel = -rings.RAW; panel < panels; ++panel) {
    if (panel >= 0) {
      const u32 slot = u32(panel) % rings.READY;
      copy_wait<rings.RAW - 1>();
      barrier_wait(shared.empty + slot, (u32(panel) / rings.READY & 1) ^ 1);
      __syncwarp();
      columns.transpose(rings.raw_columns(panel), rings.ready_columns(panel));
      if (!DIAGONAL && !rings.ROWS_STAY) rows.transpose(rings.raw_rows(panel), rings.ready_rows(panel));
      fence_async_proxy();
      __syncwarp();
      if (threadIdx.x % 32 == 0) barrier_arrive(shared.full + slot);
    }
    if (const int later = panel + rings.RAW; later < panels) {
      columns.fetch(later, rings.raw_columns(later));
      if (!DIAGONAL) rows.fetch(later, rings.raw_rows(later));
    }
    copy_commit();
  }
  if (!DIAGONAL) columns.add_sums(shared.column_sums);
}

// `wide` spans all columns. On the diagonal `other` spans the group's own 64, and the lower group swaps their roles.
template <bool DIAGONAL, bool SWAPPED>
DEVICE void multiply(const Work& work, Rings<DIAGONAL> rings, Shared& shared) {
  constexpr int GROUP = DIAGONAL ? 2 : 1;  // Steps of 16 samples that start together. Registers allow no more.
  const int warp = warp_index(), lane = threadIdx.x % 32;
  int wide[COLUMNS / 2] = {}, other[DIAGONAL ? 32 : COLUMNS / 2] = {};
  pin(wide), pin(other);
#pragma unroll 1
  for (u32 panel = 0, panels = count_panels(work); panel < panels; ++panel) {
    const u32 rows = rings.ready_rows(panel);
    const u64 columns = descriptor(rings.ready_columns(panel));
    barrier_wait(shared.full + panel % rings.READY, panel / rings.READY & 1);
#pragma unroll
    for (int first = 0; first < 4; first += GROUP) {  // One group of products runs while the next one's rows load.
      u32 plain[GROUP][4], turned[GROUP][4];
#pragma unroll
      for (int i = 0; i < GROUP; ++i) (rings.ROWS_STAY ? load_raw_rows : load_rows)(plain[i], rows, 16 * warp, first + i);
#pragma unroll
      for (int e = 0; e < 4 * GROUP; ++e) turned[e / 4][e % 4] = rotated(plain[e / 4][e % 4]);
      pin(turned);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < GROUP; ++i) multiply_wide(wide, SWAPPED ? turned[i] : plain[i], columns + 2 * (first + i));
#pragma unroll
      for (int i = 0; i < GROUP; ++i)
        if constexpr (!DIAGONAL) multiply_wide(other, turned[i], columns + 2 * (first + i));
        else multiply_narrow(other, SWAPPED ? plain[i] : turned[i], columns + SWAPPED * (64 * 128 / 16) + 2 * (first + i));
      wgmma_commit();
      wgmma_wait<1>();
      if (first == 0 && panel > 0 && lane == 0) barrier_arrive(shared.empty + (panel - 1) % rings.READY);
    }
  }
  wgmma_wait<0>();
  pin(wide), pin(other);

  sync_threads<MULTIPLIERS>(ALL_MULTIPLIED);
  Visibilities& tile = *shared_pointer<Visibilities>(rings.start);
  auto keep = [&]<int COUNT>(const int(&sums)[COUNT], bool imaginary, int first_column) {
#pragma unroll
    for (int e = 0; e < COUNT; ++e) {
      const int row = 16 * warp + e / 2 % 2 * 8 + lane / 4, column = first_column + e / 4 * 8 + lane % 4 * 2 + e % 2;
      // The upper group's real parts belong below the diagonal, and real parts are symmetric.
      const int i = DIAGONAL && !imaginary ? column : row, j = DIAGONAL && !imaginary ? row : column;
      if (tile.holds(i, j)) tile.at(imaginary, i, j) = sums[e];
    }
  };
  keep(wide, SWAPPED, 0);
  keep(other, !SWAPPED, SWAPPED ? 64 : 0);
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void kernel(
    const char* __restrict__ voltages, int2* __restrict__ result, const __grid_constant__ Batch) {
  extern __shared__ char memory[];
  __shared__ Shared shared;
  const u32 start = (shared_address(memory) + 1023) & ~1023;
  const Work work;
  if (threadIdx.x < Rings<true>::READY)
    barrier_init(shared.full + threadIdx.x, LOADERS), barrier_init(shared.empty + threadIdx.x, MULTIPLIERS / 32);
  if (threadIdx.x < WIDTH) shared.column_sums[threadIdx.x] = 0;
  __syncthreads();

  if (warp_index() >= MULTIPLIERS / 32) {
    release_registers<SIDE == 1 ? 96 : 80>();
    if (work.diagonal()) prepare<true>(voltages, work, {start}, shared);
    else prepare<false>(voltages, work, {start}, shared);
    arrive_threads<THREADS>(TILE_COMPLETE);
  } else {
    claim_registers<SIDE == 1 ? 160 : 176>();
    if (!work.diagonal()) multiply<false, false>(work, {start}, shared);
    else if (warp_index() < 4) multiply<true, false>(work, {start}, shared);
    else multiply<true, true>(work, {start}, shared);
    sync_threads<THREADS>(TILE_COMPLETE);
    shared_pointer<Visibilities>(start)->store<MULTIPLIERS>(work, shared.column_sums, result);
  }
}
