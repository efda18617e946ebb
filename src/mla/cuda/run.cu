// Chooses the kernel.
#include "core/cuda/launch.cuh"
#include "core/gpu.h"
#include "mla/backends.h"
#include "mla/cuda/portable.h"
#include "mla/schedule.h"
#include "mla/sm90/few.h"
#include "mla/sm90/mla.h"

namespace octavo::mla::cuda {

size_t scratch_bytes(int device) {
  static_assert(sm90::kTileRows >= portable::kTileRows);
  return mla::scratch_bytes(gpu::facts(device).num_sms, sm90::kTileRows);
}

void run(RunParams& p, const Room& room, Stream stream) {
  const int device = gpu::current_device();
  const auto form = [&](int tile_rows) {
    p.workers = form_teams(gpu::facts(device).num_sms, tile_rows, p.num_heads.value(),
                           room.typical_rows, room.scratch, room.bytes);
  };
  // A tensor map cannot describe an empty tensor.
  if (gpu::is_hopper(device) && p.num_rows > 0 && p.cache.num_pages > 0 && sm90::takes(p)) {
    if (const int tile_rows = few::tile_rows_for(p, room.typical_rows); tile_rows != 0) {
      form(tile_rows);
      return few::run(p, room.num_requests, stream);
    }
    form(sm90::kTileRows);
    return sm90::run(p, stream);
  }
  form(portable::kTileRows);
  portable::run(p, stream);
}

}  // namespace octavo::mla::cuda
