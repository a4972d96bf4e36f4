// Reads a sequence's pages from memory while attention works on those that are already in cache.
#pragma once

#include "kv_page.h"

namespace recaption {
namespace {

// Goes through the keys of the cold pages and then through their values, which is the order of their use.
// Pages that the run before shares, a common prefix or the same prompt's, are taken to be warm.
class PageFetcher {
 public:
  PageFetcher() = default;

  PageFetcher(const Attention& job, int64_t run_index, HeadPage* const* pages) : pages_(pages) {
    const RowRun run = job.runs[run_index];
    first_ = larger(0, job.positions[run.first] + 1 - job.layer.window) / kPageTokens;
    end_ = job.positions[run.first + run.count - 1] / kPageTokens + 1;
    if (run_index > 0) {
      const int32_t* own = job.page_table + job.sequences[run.first] * job.table_width;
      const int32_t* before = job.page_table + job.sequences[run.first - 1] * job.table_width;
      const int seen = smaller(end_, job.positions[run.first - 1] / kPageTokens + 1);
      while (first_ < seen && own[first_] == before[first_]) first_++;
    }
    next_ = first_;
    values_offset_ = sizeof(HeadPage) + kPageTokens * job.head_size * job.bits / 8;
    to_ = values_offset_;
  }

  // A half is one page's header and keys, or its values.
  INLINE void fetch(int halves) {
    for (; halves > 0 && next_ < end_; halves--) {
      const char* page = reinterpret_cast<const char*>(pages_[next_]);
      for (int at = from_; at < to_; at += kCacheLine) __builtin_prefetch(page + at, 0, 2);
      if (++next_ == end_ && from_ == 0) {
        next_ = first_;
        from_ = values_offset_;
        to_ = 2 * values_offset_ - sizeof(HeadPage);
      }
    }
  }

 private:
  HeadPage* const* pages_;
  int first_, end_, next_;
  int values_offset_, from_ = 0, to_;
};

}  // namespace
}  // namespace recaption
