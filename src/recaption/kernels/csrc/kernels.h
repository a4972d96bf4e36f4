// What every instruction set's kernels take. Plain data only: this header is compiled with several
// sets of flags, and an inline function here could reach a CPU that cannot run it.
#pragma once

#include <cstdint>

namespace recaption {

class ThreadPool;

constexpr int kRotation = 64;    // Width of a Hadamard block; quantized rows are padded to a multiple.
constexpr int kPageTokens = 16;  // Tokens in a KV page.
constexpr int kMaxHeadSize = 256;

// Optional RMSNorm, Hadamard rotation, and symmetric int8 with one scale a row.
struct Quantize {
  const float* input;  // [rows, width]
  const float* gain;   // [width], or null for no norm
  float epsilon;
  int64_t rows, width, depth;
  int8_t* codes;  // [rows, depth]
  float* scales;
  int32_t* sums;  // of each row's codes
};

enum class Epilogue { kStore, kAdd, kGate };

// output = rows x weights^T. Weights come in panels of `panel_width` output channels, each laid out as
// [depth / dot_depth][panel_width][dot_depth], so that a vector lane is a channel. Under kGate, a panel's
// first half is gate channels and its second half the matching up channels.
struct Matmul {
  const int8_t* codes;  // [rows, depth]
  const float* scales;
  const int32_t* sums;
  const int8_t* weights;
  const float* weight_scales;  // [panels, panel_width]
  const float* bias;           // the same shape, or null
  int64_t rows, depth, panels, columns;
  Epilogue epilogue;
  float* output;  // [rows, columns]
};

// One KV head's share of a page: this header, then the key codes as [head_size / 2][token][2], then
// the value codes as [token / 2][head_size][2]. An entry is code * scale + centre.
struct HeadPage {
  float key_scale[kPageTokens], key_centre[kPageTokens];
  float value_scale[kPageTokens], value_centre[kPageTokens];
};

// Consecutive rows of a batch that belong to one sequence.
struct RowRun {
  int32_t first, count;
};

// One layer's cache, and the rows that write to it or query it.
struct Attention {
  const float* qkv;          // [rows, (query_heads + 2 * kv_heads) * head_size]
  const int32_t* positions;  // [rows]
  const int32_t* sequences;  // [rows]: a row of page_table
  const int32_t* page_table;
  int64_t table_width;
  const RowRun* runs;
  int64_t run_count, longest;
  const float* rotary;  // [position, head_size]: cosines, then sines
  uint8_t* pages;       // the first KV head of page 0
  int64_t page_stride, head_stride;
  int query_heads, kv_heads, head_size;
  float* output;  // [rows, query_heads * head_size]
};

struct KernelSet {
  const char* name;
  int panel_width, dot_depth;
  int weight_offset;  // Added to each weight, modulo 256, when packing.
  void (*quantize)(ThreadPool&, const Quantize&);
  void (*matmul)(ThreadPool&, const Matmul&);
  void (*write_kv)(ThreadPool&, const Attention&);
  void (*attend)(ThreadPool&, const Attention&);
};

extern const KernelSet kAvx512Vnni, kAvx2, kPortable;

// The kernel sets that this CPU can run, fastest first, ended by null.
const KernelSet* const* supported_kernel_sets();

// Calls task(context, i, scratch) for each i below count; `scratch` is the calling thread's own memory.
using Task = void (*)(const void* context, int64_t index, uint8_t* scratch);
void run_tasks(ThreadPool&, int64_t count, int64_t scratch_bytes, Task, const void* context);

// Memory that all tasks may share, valid until the next call.
uint8_t* shared_scratch(ThreadPool&, int64_t bytes);

}  // namespace recaption
