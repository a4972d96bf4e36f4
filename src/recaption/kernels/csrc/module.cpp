// The Python face of the kernels. It checks every shape and index, so that no argument can make a kernel
// leave its arrays, and releases the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <stdexcept>

#include "kernels.h"
#include "thread_pool.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace recaption {
namespace {

template <class T, int Dimensions>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using Indices = Array<const int32_t, 1>;
using LayerPages = nb::ndarray<uint8_t, nb::ndim<3>, nb::device::cpu>;  // [page, KV head, byte]

constexpr int kMaxRunRows = 24;
constexpr int64_t kMaxDepth = 1 << 17;  // Deeper sums could overflow int32.

void require(bool holds, const char* problem) {
  if (!holds) throw std::invalid_argument(problem);
}

const KernelSet& find_kernel_set(const std::string& name) {
  for (auto set = supported_kernel_sets(); *set; set++) {
    if (name == (*set)->name) return **set;
  }
  throw std::invalid_argument("this CPU cannot run the " + name + " kernels");
}

// A batch's rows and page table, checked once for all layers.
struct Batch {
  Batch(Indices row_positions, Indices row_sequences, Array<const int32_t, 2> table)
      : positions(row_positions.data(), row_positions.data() + row_positions.size()),
        sequences(row_sequences.data(), row_sequences.data() + row_sequences.size()),
        page_table(table.data(), table.data() + table.size()),
        table_width(table.shape(1)) {
    require(sequences.size() == positions.size(), "positions and sequences differ in length");
    for (int32_t page : page_table) {
      require(page >= 0, "a page number is negative");
      pages_needed = std::max(pages_needed, int64_t{page} + 1);
    }
    for (int32_t row = 0; row < int64_t(positions.size()); row++) {
      require(size_t(sequences[row]) < table.shape(0), "a row's sequence is outside the page table");
      require(size_t(positions[row]) < table.shape(1) * kPageTokens, "a position is outside the page table");
      longest = std::max(longest, int64_t{positions[row]} + 1);
      const bool continues = row > 0 && sequences[row] == sequences[row - 1] &&
                             positions[row] > positions[row - 1] && runs.back().count < kMaxRunRows;
      if (!continues) runs.push_back({row, 0});
      runs.back().count++;
    }
  }

  std::vector<int32_t> positions, sequences, page_table;
  std::vector<RowRun> runs;
  int64_t table_width, longest = 0, pages_needed = 0;
};

Attention describe_attention(Array<const float, 2> qkv, const Batch& batch, Array<const float, 2> rotary,
                             LayerPages pages) {
  Attention job{};
  job.head_size = rotary.shape(1);
  job.kv_heads = pages.shape(1);
  require(job.head_size > 0 && job.head_size % 32 == 0 && job.head_size <= kMaxHeadSize,
          "the head size must be a multiple of 32, up to 256");
  job.query_heads = qkv.shape(1) / job.head_size - 2 * job.kv_heads;
  require(qkv.shape(1) % job.head_size == 0 && job.kv_heads > 0 && job.query_heads > 0 &&
              job.query_heads % job.kv_heads == 0,
          "qkv does not divide into heads");
  require(qkv.shape(0) == batch.positions.size(), "qkv and the batch differ in rows");
  require(batch.longest <= int64_t(rotary.shape(0)), "a position is outside the rotary table");
  require(batch.pages_needed <= int64_t(pages.shape(0)), "a page number is outside the cache");
  require(pages.shape(2) == sizeof(HeadPage) + 2 * kPageTokens * job.head_size && pages.stride(2) == 1,
          "the pages do not match the head size");
  job.qkv = qkv.data();
  job.positions = batch.positions.data();
  job.sequences = batch.sequences.data();
  job.page_table = batch.page_table.data();
  job.table_width = batch.table_width;
  job.runs = batch.runs.data();
  job.run_count = batch.runs.size();
  job.longest = batch.longest;
  job.rotary = rotary.data();
  job.pages = pages.data();
  job.page_stride = pages.stride(0);
  job.head_stride = pages.stride(1);
  return job;
}

class Kernels {
 public:
  Kernels(const std::string& name, int threads) : set(find_kernel_set(name)), pool_(std::max(threads, 1)) {}

  void quantize(Array<const float, 2> input, std::optional<Array<const float, 1>> gain, float epsilon,
                Array<int8_t, 2> codes, Array<float, 1> scales, Array<int32_t, 1> sums) {
    const size_t rows = input.shape(0), width = input.shape(1);
    const size_t depth = (width + kRotation - 1) / kRotation * kRotation;
    require(!gain || gain->size() == width, "the gain and the input differ in width");
    require(codes.shape(0) == rows && codes.shape(1) == depth && scales.size() == rows && sums.size() == rows,
            "the outputs do not match the input");
    run(set.quantize, {input.data(), gain ? gain->data() : nullptr, epsilon, int64_t(rows), int64_t(width),
                       int64_t(depth), codes.data(), scales.data(), sums.data()});
  }

  void matmul(Array<const int8_t, 2> codes, Array<const float, 1> scales, Indices sums,
              Array<const int8_t, 2> weights, Array<const float, 1> weight_scales,
              std::optional<Array<const float, 1>> bias, Epilogue epilogue, Array<float, 2> output) {
    const size_t rows = codes.shape(0), depth = codes.shape(1), panels = weights.shape(0);
    const size_t channels = panels * set.panel_width, columns = output.shape(1);
    const size_t panel_columns = epilogue == Epilogue::kGate ? set.panel_width / 2 : set.panel_width;
    require(depth > 0 && depth % kRotation == 0 && depth < kMaxDepth, "the depth is not supported");
    require(weights.shape(1) == depth * set.panel_width, "the rows and the weights differ in depth");
    require(scales.size() == rows && sums.size() == rows && output.shape(0) == rows, "row counts differ");
    require(weight_scales.size() == channels && (!bias || bias->size() == channels) &&
                (columns + panel_columns - 1) / panel_columns == panels,
            "channel counts differ");
    run(set.matmul, {codes.data(), scales.data(), sums.data(), weights.data(), weight_scales.data(),
                     bias ? bias->data() : nullptr, int64_t(rows), int64_t(depth), int64_t(panels),
                     int64_t(columns), epilogue, output.data()});
  }

  void write_kv(Array<const float, 2> qkv, const Batch& batch, Array<const float, 2> rotary, LayerPages pages) {
    run(set.write_kv, describe_attention(qkv, batch, rotary, pages));
  }

  void attend(Array<const float, 2> qkv, const Batch& batch, Array<const float, 2> rotary, LayerPages pages,
              Array<float, 2> output) {
    Attention job = describe_attention(qkv, batch, rotary, pages);
    require(output.shape(0) == qkv.shape(0) && output.shape(1) == size_t(job.query_heads * job.head_size),
            "the output does not match the queries");
    job.output = output.data();
    run(set.attend, job);
  }

  const KernelSet& set;

 private:
  template <class Job>
  void run(void (*kernel)(ThreadPool&, const Job&), const Job& job) {
    nb::gil_scoped_release released;
    std::lock_guard lock(one_caller_);
    kernel(pool_, job);
  }

  ThreadPool pool_;
  std::mutex one_caller_;
};

std::vector<std::string> supported() {
  std::vector<std::string> names;
  for (auto set = supported_kernel_sets(); *set; set++) names.push_back((*set)->name);
  return names;
}

}  // namespace
}  // namespace recaption

NB_MODULE(_native, module) {
  using namespace recaption;
  nb::set_leak_warnings(false);  // An engine may well be alive when its program ends.
  module.def("supported", supported);
  nb::enum_<Epilogue>(module, "Epilogue")
      .value("STORE", Epilogue::kStore)
      .value("ADD", Epilogue::kAdd)
      .value("GATE", Epilogue::kGate);
  nb::class_<Batch>(module, "Batch").def(nb::init<Indices, Indices, Array<const int32_t, 2>>());
  // Outputs are noconvert: a converted copy would take the results and be thrown away.
  nb::class_<Kernels>(module, "Kernels")
      .def(nb::init<const std::string&, int>())
      .def_prop_ro("panel_width", [](const Kernels& self) { return self.set.panel_width; })
      .def_prop_ro("dot_depth", [](const Kernels& self) { return self.set.dot_depth; })
      .def_prop_ro("weight_offset", [](const Kernels& self) { return self.set.weight_offset; })
      .def("quantize", &Kernels::quantize, "input"_a, "gain"_a.none(), "epsilon"_a, "codes"_a.noconvert(),
           "scales"_a.noconvert(), "sums"_a.noconvert())
      .def("matmul", &Kernels::matmul, "codes"_a, "scales"_a, "sums"_a, "weights"_a, "weight_scales"_a,
           "bias"_a.none(), "epilogue"_a, "output"_a.noconvert())
      .def("write_kv", &Kernels::write_kv, "qkv"_a, "batch"_a, "rotary"_a, "pages"_a.noconvert())
      .def("attend", &Kernels::attend, "qkv"_a, "batch"_a, "rotary"_a, "pages"_a.noconvert(),
           "output"_a.noconvert());
}
