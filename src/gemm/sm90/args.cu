#include "core/cuda/driver.cuh"
#include "core/cuda/tensor_map.cuh"
#include "gemm/sm90/pipeline.cuh"

namespace octavo::gemm::sm90 {
namespace {

// FP8 moves in pairs, as 16-bit elements.
CUtensorMap map_of(const Matrices& m, int batches, int rows, int k_bytes, int box_rows) {
  return gpu::make_tensor_map(m.data, {{k_bytes / 2, 0, kStepBytes / 2},
                                       {rows, rows > 1 ? m.row_stride : 0, box_rows},
                                       {batches, batches > 1 ? m.batch_stride : 0, 1},
                                       {1, 0, 1}});
}

CUtensorMap promoted(const Matrices& m, int batches, int rows, int k_bytes, int box_rows,
                     int promotion) {
  static const auto kEncode = OCTAVO_DRIVER_FUNCTION(cuTensorMapEncodeTiled);
  cuuint64_t sizes[4] = {cuuint64_t(k_bytes / 2), cuuint64_t(rows), cuuint64_t(batches), 1};
  cuuint64_t strides[3] = {cuuint64_t(m.row_stride), cuuint64_t(m.batch_stride), 0};
  cuuint32_t box[4] = {64, cuuint32_t(box_rows), 1, 1}, steps[4] = {1, 1, 1, 1};
  CUtensorMap map;
  gpu::call_driver("making a tensor map", [&] {
    return kEncode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, m.data, sizes, strides, box, steps,
                   CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                   CUtensorMapL2promotion(promotion), CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  });
  return map;
}

}  // namespace

Args make_args(const Params& p, const Plan& plan) {
  Args args{};
  args.p = p;
  args.plan = plan;
  args.k_bytes = p.k * element_bytes(p.a.dtype);
  args.steps = num_steps(p);
  args.tile_columns = tile_columns(p, plan);
  args.column_tiles = ceil_div(p.n, args.tile_columns);
  args.half_start[0] = p.gated() ? p.gate_row() : 0;
  args.half_start[1] = p.gated() ? p.up_row() : plan.half_rows;
  args.b_map = map_of(p.b, p.num_weights, p.b_rows(), args.k_bytes, plan.half_rows);
  if (plan.promotion != 2)
    args.b_map =
        promoted(p.b, p.num_weights, p.b_rows(), args.k_bytes, plan.half_rows, plan.promotion);
  if (p.source_rows == nullptr) {
    const int batches = p.offsets.present ? 1 : ceil_div(p.num_groups, p.groups_per_a);
    args.a_map = map_of(p.a, batches, p.rows, args.k_bytes, plan.box_rows);
  }
  return args;
}

}  // namespace octavo::gemm::sm90
