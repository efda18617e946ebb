#include "core/kv_view.h"

#include <algorithm>
#include <utility>

namespace octavo {
namespace {

// Returns [pages, tokens, heads, dim].
Tensor canonical(Tensor side, KvLayout layout, bool paged) {
  if (paged && side.rank == 3) return side.unsqueeze(1);
  if (!paged) side = side.unsqueeze(0);
  if (layout == KvLayout::kHND) {
    std::swap(side.shape[1], side.shape[2]);
    std::swap(side.strides[1], side.strides[2]);
  }
  return side;
}

KvPlane plane_of(const Tensor& side) {
  return {static_cast<char*>(side.data), byte_stride(side, 0), byte_stride(side, 1),
          byte_stride(side, 2)};
}

void check_pair(const Checker& check, const Tensor& k, const Tensor& v, bool paged,
                bool widths_may_differ) {
  check.on_device("v", v);
  check.dtype("v", v, {k.dtype});
  if (k.rank != 3 && !(paged && k.rank == 4)) {
    check.fail("k", paged ? "have 4 axes, or 3 for pages of 1" : "have 3 axes",
               "shape " + shape_text(k));
  }
  const int alike = widths_may_differ ? k.rank - 1 : k.rank;
  if (v.rank != k.rank || !std::equal(k.shape.begin(), k.shape.begin() + alike, v.shape.begin())) {
    check.fail("v", "have the shape of k, " + shape_text(k), shape_text(v));
  }
  check.dense_last_axis("v", v);
}

}  // namespace

KvView view_kv(const Checker& check, const KvCache& cache, bool paged, bool widths_may_differ) {
  check.on_device("k", cache.k);
  check.dense_last_axis("k", cache.k);
  const bool joint = paged && !cache.v.present();
  if (!joint) {
    check_pair(check, cache.k, cache.v, paged, widths_may_differ);
  } else if ((cache.k.rank != 4 && cache.k.rank != 5) || cache.k.shape[1] != 2) {
    check.fail("a cache that holds both k and v", "have shape [pages, 2, ...] with 4 or 5 axes",
               shape_text(cache.k));
  }
  const Tensor k = canonical(joint ? cache.k.select(1, 0) : cache.k, cache.layout, paged);
  const Tensor v = canonical(joint ? cache.k.select(1, 1) : cache.v, cache.layout, paged);
  return {plane_of(k), plane_of(v),
          k.shape[0],  k.shape[1],
          k.shape[2],  k.shape[3],
          k.dtype,     static_cast<int>(std::min<int64_t>(v.shape[3], INT32_MAX))};
}

}  // namespace octavo
