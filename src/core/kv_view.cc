#include "core/kv_view.h"

#include <algorithm>

namespace octavo {
namespace {

// The axes of the keys or the values that hold pages, tokens and heads; -1 for one left out.
struct Axes {
  int page;
  int token;
  int head;
};

Axes axes_of(const Tensor& side, KvLayout layout, bool paged, bool joint) {
  const int page = paged ? 0 : -1;
  const int last = side.rank - 1;
  if (paged && side.rank == (joint ? 4 : 3)) return {page, -1, last - 1};
  return layout == KvLayout::kHND ? Axes{page, last - 1, last - 2} : Axes{page, last - 2, last - 1};
}

KvPlane plane_of(const Tensor& side, Axes axes) {
  const int bytes = element_bytes(side.dtype);
  // As byte_stride.
  const auto stride = [&](int axis) {
    return axis >= 0 && side.shape[axis] > 1 ? side.strides[axis] * bytes : 0;
  };
  return {static_cast<char*>(side.data), stride(axes.page), stride(axes.token), stride(axes.head)};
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
  const Tensor& k = cache.k;
  const Tensor& v = joint ? k : cache.v;
  const Axes axes = axes_of(k, cache.layout, paged, joint);
  const auto length = [&](int axis) { return axis >= 0 ? k.shape[axis] : 1; };
  KvView view{
      plane_of(k, axes), plane_of(v, axes),
      length(axes.page), length(axes.token),
      length(axes.head), k.shape[k.rank - 1],
      k.dtype,           static_cast<int>(std::min<int64_t>(v.shape[v.rank - 1], INT32_MAX))};
  if (joint && v.data != nullptr) view.v.data += byte_stride(v, 1);
  return view;
}

}  // namespace octavo
