// RoPE on keys, and the rounding of keys and values into their page.
#pragma once

#include "kv_page.h"

namespace recaption {
namespace {

// Spreads one head's values over -128 to 127, or over 0 to 15.
template <int Bits>
INLINE void quantize_head(const float* x, int size, int8_t* codes, float& scale, float& centre) {
  Floats low = splat(__builtin_inff()), high = -low, poison{};
  for (int at = 0; at < size; at += kLanes) {
    const Floats v = load<Floats>(x + at);
    high = larger(high, v);
    low = smaller(low, v);
    poison += v * 0.0f;  // Carries NaN and infinity, which the comparisons may drop.
  }
  const float least = -largest_of(-low), range = largest_of(high) - least + sum_of(poison);
  constexpr float kSteps = (1 << Bits) - 1, kLowest = Bits == 8 ? -128 : 0;
  const float factor = stretch(range, kSteps);
  for (int at = 0; at < size; at += kLanes) {
    store_narrow(codes + at, round_to_ints((load<Floats>(x + at) - least) * factor + kLowest));
  }
  scale = range / kSteps;
  centre = least - kLowest * scale;
}

template <int Bits>
void write_head(const Attention& job, int64_t row, int head) {
  const int size = job.head_size, token = job.positions[row] % kPageTokens;
  HeadPage* page = head_page(job, row, job.positions[row] / kPageTokens, head);
  float x[kMaxHeadSize];
  int8_t codes[kMaxHeadSize];

  position_head(job, row, job.query_heads + head, job.layer.key_gain, x);
  if (job.layer.key_centre) {
    const float *centre = job.layer.key_centre + head * size,
                *smoothing = job.layer.key_smoothing + head * size;
    for (int at = 0; at < size; at += kLanes) {
      store(x + at, (load<Floats>(x + at) - load<Floats>(centre + at)) / load<Floats>(smoothing + at));
    }
  }
  if (Bits == 4) rotate_head(x, size, x);
  quantize_head<Bits>(x, size, codes, page->key_scale[token], page->key_centre[token]);
  int8_t* keys = key_codes(page) + token * kPairBytes<Bits>;
  for (int at = 0; at < size; at += 2, keys += kPageTokens * kPairBytes<Bits>) {
    if (Bits == 8) store(keys, load<int16_t>(codes + at));
    if (Bits == 4) *keys = (codes[at] & 15) | (codes[at + 1] & 15) << 4;
  }

  const float* value = head_input(job, row, job.query_heads + job.kv_heads + head);
  if (Bits == 4) rotate_head(value, size, x);
  quantize_head<Bits>(Bits == 4 ? x : value, size, codes, page->value_scale[token],
                      page->value_centre[token]);
  int8_t* values = value_codes<Bits>(page, size) + token / 2 * size * kPairBytes<Bits>;
  using Pair = std::conditional_t<Bits == 8, uint16_t, uint8_t>;
  const Pair mine = ((1 << Bits) - 1) << token % 2 * Bits;
  for (int at = 0; at < size; at++, values += sizeof(Pair)) {
    const Pair both = (codes[at] & ((1 << Bits) - 1)) * ((1 << Bits) + 1);
    store<Pair>(values, (load<Pair>(values) & ~mine) | (both & mine));
  }
}

void write_kv(ThreadPool& pool, const Attention& job) {
  const auto write = job.bits == 8 ? write_head<8> : write_head<4>;
  parallel_for(pool, job.run_count * job.kv_heads, 0, [&](int64_t task, uint8_t*) {
    const RowRun run = job.runs[task % job.run_count];
    for (int row = run.first; row < run.first + run.count; row++) write(job, row, task / job.run_count);
  });
}

}  // namespace
}  // namespace recaption
