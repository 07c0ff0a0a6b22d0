#include "explain/remedies.h"

#include <algorithm>
#include <cstdint>

#include "explain/text.h"

namespace mirgemm::explain {
namespace {

using Remedies = std::vector<Remedy>;

// The side of the blocks that checkpoints use, and that every kernel suits.
constexpr int32_t kUsualBlock = 128;

int64_t padded_cols(const Matrix& matrix) {
  return round_up(matrix.cols, kVectorBytes / bytes_of(matrix.dtype));
}

void align_rows(Matrix& matrix) {
  matrix.data = stand_in_address(0);
  matrix.row_stride = padded_cols(matrix);
  matrix.col_stride = 1;
}

std::string how_to_align(const char* name, const Matrix& matrix, const std::string& effect) {
  const int64_t padded_bytes = padded_cols(matrix) * bytes_of(matrix.dtype);
  const std::string pad = words("pad its rows to ", padded_bytes, " bytes");
  const std::string copy = padded_cols(matrix) == matrix.cols
                               ? words("pass a contiguous copy of ", name)
                               : words("copy it, and ", pad);
  const auto sentence = [&](const std::string& fault, const std::string& cure) {
    return words(fault, ", so ", effect, "; ", cure, '.');
  };
  if (matrix.col_stride != 1) {
    return sentence(words(name, " has a stride of ", matrix.col_stride, " along K"), copy);
  }
  if (matrix.row_stride < matrix.cols) {
    return sentence(words("The rows of ", name, " overlap, at a stride of ", matrix.row_stride),
                    copy);
  }
  if (matrix.pitch_bytes() % kVectorBytes == 0) {
    const uintptr_t excess = reinterpret_cast<uintptr_t>(matrix.data) % kVectorBytes;
    return sentence(words(name, " starts at byte ", excess, " of a 16-byte line"), copy);
  }
  if (matrix.row_stride == matrix.cols) {
    const int multiple = kVectorBytes / bytes_of(matrix.dtype);
    return sentence(words("K = ", matrix.cols, " is not a multiple of ", multiple), pad);
  }
  return sentence(words("The rows of ", name, " are ", matrix.pitch_bytes(),
                        " bytes apart, which is not a multiple of 16"),
                  pad);
}

void add_w_layout(const Problem& problem, const DeviceInfo& device, Remedies& list) {
  const Operand& w = problem.w;
  if (w.has_aligned_rows()) return;
  const char* reader = w.has_aligned_cols() ? "the fastest kernels" : "TMA";
  const std::string effect = words(device.runs_sm90 ? reader : "vector loads", " cannot read w");
  list.push_back({w.values.has_aligned_rows()
                      ? words("The experts of w are ", w.batch_bytes(),
                              " bytes apart, which is not a multiple of 16, so ", effect,
                              "; copy it, and start each expert on such a multiple.")
                      : how_to_align("w", w.values, effect),
                  [](Problem& changed) {
                    align_rows(changed.w.values);
                    if (changed.w.batch_stride != 0)
                      changed.w.batch_stride = changed.n() * changed.w.values.row_stride;
                  }});
}

// No kernel quantizes routed rows, however they lie.
void add_x_layout(const Problem& problem, Remedies& list) {
  if (problem.x_source.mode == ActQuant::none || problem.routing.exists()) return;
  const std::string effect = "the product's kernel cannot quantize x";
  if (problem.k() % kVectorBytes != 0) {
    const int64_t k = round_up(problem.k(), kVectorBytes);
    list.push_back({words("K = ", problem.k(), " is not a multiple of 16, so ", effect,
                          "; extend x and w with zeros to K = ", k, '.'),
                    [k](Problem& changed) {
                      changed.x.values.cols = changed.w.values.cols = k;
                      changed.x_source.values.cols = k;
                      align_rows(changed.x_source.values);
                    }});
  } else if (!problem.x_source.values.has_aligned_rows()) {
    list.push_back({how_to_align("x", problem.x_source.values, effect),
                    [](Problem& changed) { align_rows(changed.x_source.values); }});
  }
}

void add_accum(const Problem& problem, Remedies& list) {
  if (problem.accum != Accum::invariant) return;
  list.push_back({words(R"(accum="invariant" allows only kernels that sum alike at every M, and )",
                        "not the best for M = ", problem.m(),
                        R"(; use accum="precise" if a row's bits may depend on its batch.)"),
                  [](Problem& changed) { changed.accum = Accum::precise; }});
}

void add_block_sizes(const Problem& problem, Remedies& list) {
  const auto add_width = [&](const char* name, Operand Problem::* operand) {
    const ScaleGrid& scale = (problem.*operand).scale;
    if (!scale.varies_along_k() || scale.block_cols == kUsualBlock) return;
    list.push_back(
        {words("The scale of ", name, " changes every ", scale.block_cols,
               " of K, and the fastest kernels step by 128; make ", name, "_block 128 wide."),
         [operand](Problem& changed) { (changed.*operand).scale.block_cols = kUsualBlock; }});
  };
  add_width("x", &Problem::x);
  add_width("w", &Problem::w);

  const ScaleGrid& scale = problem.w.scale;
  if (!scale.varies_along_k() || scale.block_rows % kUsualBlock == 0) return;
  list.push_back({words("The blocks of w have a height of ", scale.block_rows,
                        ", so its scale changes among rows that the fastest kernels scale "
                        "together; make w_block 128 high."),
                  [](Problem& changed) { changed.w.scale.block_rows = kUsualBlock; }});
}

void add_types(const Problem& problem, const DeviceInfo& device, Remedies& list) {
  const DType x = problem.x.values.dtype;
  if (x == DType::f32) {
    list.push_back({"x is float32, which the fastest kernels do not take; cast it to bfloat16.",
                    [](Problem& changed) { changed.x.values.dtype = DType::bf16; }});
  }
  const bool may_round_w = problem.w.scale.varies_along_k() || !device.runs_sm90;
  if (is_float(x) && problem.y.dtype != DType::bf16 && may_round_w) {
    list.push_back(
        {words("y is ", problem.y.dtype == DType::f32 ? "float32" : "float16",
               ", too precise for a kernel that rounds the scaled w to bfloat16; use "
               "bfloat16 for x and out_dtype."),
         [](Problem& changed) { changed.x.values.dtype = changed.y.dtype = DType::bf16; }});
  }
  const auto add_format = [&](const char* name, Operand Problem::* operand) {
    if ((problem.*operand).values.dtype != DType::e5m2) return;
    list.push_back(
        {words(name, " is e5m2, for which few tiles are compiled; quantize it to e4m3."),
         [operand](Problem& changed) { (changed.*operand).values.dtype = DType::e4m3; }});
  };
  add_format("x", &Problem::x);
  add_format("w", &Problem::w);
}

void add_row_scales(const Problem& problem, Remedies& list) {
  if (!problem.scales_vary_along_k()) return;
  const int32_t width = std::min(problem.x.scale.block_cols, problem.w.scale.block_cols);
  list.push_back({words("Scales that change every ", width,
                        " of K cannot wait until the sums are complete; use one for each row, if "
                        "that is accurate enough."),
                  [](Problem& changed) {
                    changed.x.scale = changed.w.scale = {.block_rows = 1};
                    ActQuant& mode = changed.x_source.mode;
                    if (mode == ActQuant::group) mode = ActQuant::token;
                  }});
}

void add_precision(const Problem& problem, Remedies& list) {
  if (problem.w.values.dtype != DType::f32 || problem.precision == Precision::tf32) return;
  list.push_back({R"(True float32 takes more work than TF32; pass precision="tf32" if 11 )"
                  "significant bits of a and b are enough.",
                  [](Problem& changed) { changed.precision = Precision::tf32; }});
}

}  // namespace

std::vector<Remedy> remedies(const Problem& problem, const DeviceInfo& device) {
  Remedies list;
  if (problem.k() == 0) return list;
  // tiled_mm copies any operand whose layout is in the way.
  if (!problem.has_fp8_weights()) {
    add_precision(problem, list);
    return list;
  }
  add_w_layout(problem, device, list);
  add_x_layout(problem, list);
  add_accum(problem, list);
  add_block_sizes(problem, list);
  add_types(problem, device, list);
  add_row_scales(problem, list);
  return list;
}

}  // namespace mirgemm::explain
