// Addressing of KV pages, and the rotary embedding that keys and queries share.
#pragma once

namespace recaption {
namespace {

INLINE HeadPage* head_page(const Attention& job, int64_t row, int64_t page, int head) {
  const int64_t number = job.page_table[job.sequences[row] * job.table_width + page];
  return reinterpret_cast<HeadPage*>(job.pages + number * job.page_stride + head * job.head_stride);
}

INLINE int8_t* key_codes(HeadPage* page) { return reinterpret_cast<int8_t*>(page + 1); }
INLINE int8_t* value_codes(HeadPage* page, int head_size) { return key_codes(page) + kPageTokens * head_size; }

// Heads are numbered through the queries, then the keys, then the values.
INLINE const float* head_input(const Attention& job, int64_t row, int head) {
  return job.qkv + (row * (job.query_heads + 2 * job.kv_heads) + head) * job.head_size;
}

INLINE void apply_rotary(const Attention& job, int64_t row, int head, float* rotated) {
  const int half = job.head_size / 2;
  const float* x = head_input(job, row, head);
  const float* angles = job.rotary + int64_t{job.positions[row]} * job.head_size;
  for (int at = 0; at < half; at += kLanes) {
    const Floats a = load<Floats>(x + at), b = load<Floats>(x + half + at);
    const Floats cosine = load<Floats>(angles + at), sine = load<Floats>(angles + half + at);
    store(rotated + at, a * cosine - b * sine);
    store(rotated + half + at, b * cosine + a * sine);
  }
}

}  // namespace
}  // namespace recaption
