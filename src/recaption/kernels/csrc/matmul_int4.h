// The W4A8 GEMMs. Nibbles are the unsigned side of a byte dot product; a group's zero point is repaid from
// the sum of its activations.
#pragma once

#include "matmul_int8.h"

namespace recaption {
namespace {

constexpr int kNibbleDepth = 8;  // Columns in a lane's four bytes.
constexpr int kNibbleRoundBytes = kPanelWidth * 4;
// With VNNI, masking nibbles out for every tile costs more than widening a panel once for this many rows.
constexpr int64_t kRowsWorthWidening = kDotDepth == 4 ? 3 * kTileRows : INT64_MAX;

INLINE Ints nibbles_of(const int8_t* bytes, int half) {
  return (Ints)(load<Unsigned>(bytes) >> 4 * half) & 0x0f0f0f0f;
}

INLINE const int8_t* panel_nibbles(const Matmul& job, int64_t panel) {
  return panel_start(job, panel + 1) - job.depth / 2 * kPanelWidth;
}

// The products of `count` columns, from `start`, of some rows and of a panel's bare codes.
template <int Rows>
__attribute__((noinline)) void multiply_nibbles(const int8_t* rows, int64_t depth, const int8_t* nibbles,
                                                int64_t start, int64_t count, Lookahead ahead,
                                                Ints (&result)[Rows][kTileVectors]) {
  rows += start;
  nibbles += start / 2 * kPanelWidth;
  ahead.next += start / kNibbleDepth * ahead.stride;
  for (int64_t done = 0; done < count; done += kPartialDepth) {
    Ints partial[Rows][kTileVectors] = {};
    const int8_t* end = rows + smaller<int64_t>(kPartialDepth, count - done);
    ROLLED do {
      ahead.advance<Rows, kNibbleRoundBytes>();
      UNROLL for (int half = 0; half < 2; half++, rows += 4) {
        asm("" : "+r"(nibbles));  // Loading the bytes again is cheaper than a register to keep them in.
        Ints w[kTileVectors];
        UNROLL for (int v = 0; v < kTileVectors; v++)
          w[v] = nibbles_of(nibbles + v * 4 * kLanes, half);
        UNROLL for (int r = 0; r < Rows; r++) {
          const Ints a = splat(load<int32_t>(rows + r * depth));
          UNROLL for (int v = 0; v < kTileVectors; v++)
            partial[r][v] = dot_nibbles(partial[r][v], w[v], a);
        }
      }
      nibbles += kNibbleRoundBytes;
    } while (rows < end);
    UNROLL for (int r = 0; r < Rows; r++) {
      UNROLL for (int v = 0; v < kTileVectors; v++) {
        const Ints sum = finish_partial(partial[r][v]);
        store(&result[r][v], done ? sum + load<Ints>(&result[r][v]) : sum);
      }
    }
  }
}

// [rows, weight groups]: the sums of each row's codes.
const int32_t* sum_groups(ThreadPool& pool, const Matmul& job) {
  const int64_t size = job.weights.group_size, groups = divide_up(job.depth, size);
  if (groups == 1) return job.sums;
  auto* sums = reinterpret_cast<int32_t*>(shared_scratch(pool, job.rows * groups * sizeof(int32_t)));
  parallel_for(pool, job.rows, 0, [&](int64_t row, uint8_t*) {
    for (int64_t group = 0; group < groups; group++) {
      Ints sum{};
      for (int64_t at = group * size; at < smaller((group + 1) * size, job.depth); at += 2 * kLanes) {
        sum = dot_pairs(sum, load_pairs(job.codes + row * job.depth + at), splat(0x00010001));
      }
      sums[row * groups + group] = sum_of(sum);
    }
  });
  return sums;
}

template <int Rows>
INLINE void multiply_two_levels(const Matmul& job, const int32_t* group_sums, int64_t row, int64_t panel,
                                Lookahead ahead, Ints (&sums)[Rows][kTileVectors]) {
  const int64_t depth = job.depth, size = job.weights.group_size, groups = divide_up(depth, size);
  const int8_t* levels = panel_start(job, panel);
  __builtin_memset(sums, 0, sizeof sums);
  for (int64_t group = 0; group < groups; group++, levels += 4 * kPanelWidth) {
    Ints products[Rows][kTileVectors];
    multiply_nibbles(job.codes + row * depth, depth, panel_nibbles(job, panel), group * size,
                     smaller(size, depth - group * size), ahead, products);
    UNROLL for (int v = 0; v < kTileVectors; v++) {
      const Ints pairs = load<Ints>(levels + v * 4 * kLanes);
      const Unsigned step = (Unsigned)first_of_pairs(pairs), base = (Unsigned)second_of_pairs(pairs);
      UNROLL for (int r = 0; r < Rows; r++) {
        const uint32_t code_sum = group_sums[(row + r) * groups + group];
        const Unsigned sum = (Unsigned)products[r][v] * step + base * code_sum;
        sums[r][v] = (Ints)(sum + (Unsigned)sums[r][v]);
      }
    }
  }
}

// Writes a panel as the W8A8 GEMM reads it. Every byte's result fits a byte, so four are made at a time.
void widen_panel(const Matmul& job, int64_t panel, int8_t* wide) {
  const int8_t *levels = panel_start(job, panel), *nibbles = panel_nibbles(job, panel);
  for (int64_t start = 0; start < job.depth; start += job.weights.group_size, levels += 4 * kPanelWidth) {
    Unsigned steps[kTileVectors], bases[kTileVectors];
    UNROLL for (int v = 0; v < kTileVectors; v++) {
      const Ints pairs = load<Ints>(levels + v * 4 * kLanes);
      steps[v] = (Unsigned)first_of_pairs(pairs);
      bases[v] = (Unsigned)(second_of_pairs(pairs) + kWeightOffset) * 0x01010101u;
    }
    const int64_t end = smaller(start + job.weights.group_size, job.depth);
    for (int64_t at = start; at < end; at += kNibbleDepth, nibbles += kNibbleRoundBytes) {
      UNROLL for (int half = 0; half < 2; half++) {
        UNROLL for (int v = 0; v < kTileVectors; v++, wide += 4 * kLanes) {
          store(wide, (Unsigned)nibbles_of(nibbles + v * 4 * kLanes, half) * steps[v] + bases[v]);
        }
      }
    }
  }
}

// Both ways give the same integers, so the choice between them cannot change a result.
void matmul_int4(ThreadPool& pool, const Matmul& job) {
  if (job.rows >= kRowsWorthWidening) {
    const Activation* rows = prepare_rows(pool, job);
    return for_each_block(pool, job, job.depth * kPanelWidth, [&](Block block, uint8_t* scratch) {
      widen_panel(job, block.panel, reinterpret_cast<int8_t*>(scratch));
      multiply_block(job, rows, reinterpret_cast<int8_t*>(scratch), block);
    });
  }
  const int32_t* group_sums = sum_groups(pool, job);
  for_each_block(pool, job, 0, [&](Block block, uint8_t*) {
    for_each_tile<Ints>(job, block, job.depth / kNibbleDepth, [&](int64_t row, Lookahead ahead, auto& sums) {
      multiply_two_levels(job, group_sums, row, block.panel, ahead, sums);
    });
  });
}

// Each group of activations lies within one group of weights. Their float sum is taken in order.
template <int Rows>
INLINE void multiply_float_groups(const Matmul& job, int64_t row, int64_t panel, Lookahead ahead,
                                  Floats (&sums)[Rows][kTileVectors]) {
  const int64_t depth = job.depth, size = depth / job.groups;
  __builtin_memset(sums, 0, sizeof sums);
  for (int64_t group = 0; group < job.groups; group++) {
    Ints products[Rows][kTileVectors];
    multiply_nibbles(job.codes + row * depth, depth, panel_nibbles(job, panel), group * size, size, ahead,
                     products);
    const int8_t* levels = panel_start(job, panel) + group * size / job.weights.group_size * 8 * kPanelWidth;
    UNROLL for (int v = 0; v < kTileVectors; v++) {
      const Floats scale = load<Floats>(levels + v * 4 * kLanes);
      const Floats zero = load<Floats>(levels + 4 * kPanelWidth + v * 4 * kLanes);
      UNROLL for (int r = 0; r < Rows; r++) {
        const int64_t at = (row + r) * job.groups + group;
        const Floats dot = multiply_add(zero, splat(-float(job.sums[at])), to_floats(products[r][v]));
        sums[r][v] = multiply_add(dot, scale * job.scales[at], sums[r][v]);
      }
    }
  }
}

void matmul_float_groups(ThreadPool& pool, const Matmul& job) {
  for_each_block(pool, job, 0, [&](Block block, uint8_t*) {
    for_each_tile<Floats>(job, block, job.depth / kNibbleDepth,
                          [&](int64_t row, Lookahead ahead, auto& sums) {
                            multiply_float_groups(job, row, block.panel, ahead, sums);
                          });
  });
}

}  // namespace
}  // namespace recaption
