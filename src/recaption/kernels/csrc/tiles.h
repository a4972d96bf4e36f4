// What the GEMMs share: how rows and panels are divided into tiles, and how a tile is written out.
#pragma once

namespace recaption {
namespace {

constexpr int kPanelWidth = kTileVectors * kLanes;
constexpr int kCacheLine = 64;
constexpr int64_t kMaxBlockTiles = 32;

// A task: one weight panel against one block of rows.
struct Block {
  int64_t panel, first, end;
};

// Walks through the weights that are needed next, so that memory is read while the arithmetic runs.
struct Lookahead {
  const int8_t* next;
  int64_t stride;

  // Called once for each round of `Bytes` that a tile multiplies. A short tile may have no others to
  // share the fetching with, so it fetches as much as it uses.
  template <int Rows, int Bytes>
  INLINE void advance() {
    constexpr int kFetched = Rows < kTileRows || Bytes < 2 * kCacheLine ? Bytes : 2 * kCacheLine;
    for (int line = 0; line < kFetched; line += kCacheLine) __builtin_prefetch(next + line, 0, 2);
    next += stride;
  }
};

INLINE const int8_t* panel_start(const Matmul& job, int64_t panel) {
  return job.weights.panels + panel * job.weights.panel_bytes;
}

INLINE int64_t panel_columns(const Matmul& job) {
  return job.epilogue == Epilogue::kGate ? kPanelWidth / 2 : kPanelWidth;
}

INLINE void finish_row(const Matmul& job, int64_t row, int64_t panel, Floats (&y)[kTileVectors]) {
  const int64_t column = panel * panel_columns(job), room = job.columns - column;
  float* output = job.output + row * job.columns + column;
  if (const float* bias = job.weights.bias) {
    UNROLL for (int v = 0; v < kTileVectors; v++)
      y[v] += load<Floats>(bias + panel * kPanelWidth + v * kLanes);
  }
  if (job.epilogue == Epilogue::kGate) {
    UNROLL for (int v = 0; v < kTileVectors / 2; v++) {
      store_some(output + v * kLanes, silu(y[v]) * y[v + kTileVectors / 2], room - v * kLanes);
    }
    return;
  }
  const bool added = job.epilogue == Epilogue::kAdd;
  UNROLL for (int v = 0; v < kTileVectors; v++) {
    if (added) y[v] += load_some(output + v * kLanes, room - v * kLanes);
    store_some(output + v * kLanes, y[v], room - v * kLanes);
  }
}

INLINE void finish_row(const Matmul& job, int64_t row, int64_t panel, const Ints (&sums)[kTileVectors]) {
  const float scale = job.scales[row];
  Floats y[kTileVectors];
  UNROLL for (int v = 0; v < kTileVectors; v++) {
    const int64_t channel = panel * kPanelWidth + v * kLanes;
    y[v] = to_floats(sums[v]) * (load<Floats>(job.weights.scales + channel) * scale);
    if (job.weights.offsets) y[v] += load<Floats>(job.weights.offsets + channel) * (job.sums[row] * scale);
  }
  finish_row(job, row, panel, y);
}

// Calls multiply(row, ahead, sums) for each tile of the block, which takes `rounds` rounds, and writes it
// out.
template <class Sum, class Multiply>
INLINE void for_each_tile(const Matmul& job, Block block, int64_t rounds, const Multiply& multiply) {
  const int64_t bytes = job.weights.panel_bytes, tiles = divide_up(block.end - block.first, kTileRows);
  // Several tiles share the fetching of the next panel. A lone tile fetches a little ahead of itself.
  Lookahead ahead{panel_start(job, block.panel) + (tiles > 1 ? bytes : 2048),
                  divide_up(bytes, tiles * rounds)};
  const int64_t columns = panel_columns(job);
  for (int64_t row = block.first; row < block.end; row += kTileRows, ahead.next += rounds * ahead.stride) {
    with_tile_rows(block.end - row, [&](auto count) {
      constexpr int kRows = decltype(count)::value;
      for (int r = 0; r < kRows; r++) {
        const float* output = job.output + (row + r) * job.columns + block.panel * columns;
        for (int at = 0; at < columns; at += kCacheLine / sizeof(float)) __builtin_prefetch(output + at, 1);
      }
      Sum sums[kRows][kTileVectors];
      multiply(row, ahead, sums);
      for (int r = 0; r < kRows; r++) finish_row(job, row + r, block.panel, sums[r]);
    });
  }
}

template <class Body>
void for_each_block(ThreadPool& pool, const Matmul& job, int64_t scratch_bytes, const Body& body) {
  const int64_t tiles = divide_up(job.rows, kTileRows), blocks = divide_up(tiles, kMaxBlockTiles);
  const int64_t panels = job.weights.panel_count;
  parallel_for(pool, blocks * panels, scratch_bytes, [&](int64_t task, uint8_t* scratch) {
    const int64_t block = task / panels;
    const int64_t first = tiles * block / blocks * kTileRows, end = tiles * (block + 1) / blocks * kTileRows;
    body(Block{task % panels, first, smaller(end, job.rows)}, scratch);
  });
}

}  // namespace
}  // namespace recaption
