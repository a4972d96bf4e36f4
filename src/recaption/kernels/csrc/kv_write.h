// RoPE on keys, and the int8 rounding of keys and values into their page.
#pragma once

#include "kv_page.h"

namespace recaption {
namespace {

// Spreads one head's values over -128 to 127.
INLINE void quantize_head(const float* x, int size, int8_t* codes, float& scale, float& centre) {
  Floats low = splat(__builtin_inff()), high = -low, poison{};
  for (int at = 0; at < size; at += kLanes) {
    const Floats v = load<Floats>(x + at);
    high = larger(high, v);
    low = smaller(low, v);
    poison += v * 0.0f;  // Carries NaN and infinity, which the comparisons may drop.
  }
  const float least = -largest_of(-low), range = largest_of(high) - least + sum_of(poison);
  const float factor = stretch(range, 255.0f);
  for (int at = 0; at < size; at += kLanes) {
    store_narrow(codes + at, round_to_ints((load<Floats>(x + at) - least) * factor - 128.0f));
  }
  scale = range / 255.0f;
  centre = least + 128.0f * scale;
}

void write_head(const Attention& job, int64_t row, int head) {
  const int size = job.head_size, token = job.positions[row] % kPageTokens;
  HeadPage* page = head_page(job, row, job.positions[row] / kPageTokens, head);
  float key[kMaxHeadSize];
  int8_t codes[kMaxHeadSize];

  apply_rotary(job, row, job.query_heads + head, key);
  quantize_head(key, size, codes, page->key_scale[token], page->key_centre[token]);
  int8_t* keys = key_codes(page) + 2 * token;
  for (int at = 0; at < size; at += 2) store(keys + at * kPageTokens, load<int16_t>(codes + at));

  const float* value = head_input(job, row, job.query_heads + job.kv_heads + head);
  quantize_head(value, size, codes, page->value_scale[token], page->value_centre[token]);
  int8_t* values = value_codes(page, size) + token / 2 * 2 * size + token % 2;
  for (int at = 0; at < size; at++) values[2 * at] = codes[at];
}

void write_kv(ThreadPool& pool, const Attention& job) {
  parallel_for(pool, job.run_count * job.kv_heads, 0, [&](int64_t task, uint8_t*) {
    const RowRun run = job.runs[task % job.run_count];
    for (int row = run.first; row < run.first + run.count; row++) write_head(job, row, task / job.run_count);
  });
}

}  // namespace
}  // namespace recaption
