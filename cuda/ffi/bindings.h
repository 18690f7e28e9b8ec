// A binding gives an op's FFI target name, and maps the arguments of a custom call to its struct.
#pragma once

#include "ffi/bindings/attention.h"
#include "ffi/bindings/cached_attention.h"
#include "ffi/bindings/distances.h"
#include "ffi/bindings/hdbscan.h"
#include "ffi/bindings/kmeans.h"
#include "ffi/bindings/knn.h"
#include "ffi/bindings/leiden.h"
#include "ffi/bindings/masks.h"
#include "ffi/bindings/slices.h"
#include "ffi/bindings/sparse.h"
#include "ffi/bindings/top_k.h"
#include "ffi/bindings/transformer.h"
#include "ffi/bindings/umap.h"
#include "ffi/bindings/upload.h"

namespace jaxops {

using Bindings = decltype(std::tuple_cat(
    attention::Bindings{}, attention::CacheBindings{}, distances::Bindings{}, hdbscan::Bindings{},
    kmeans::Bindings{}, knn::Bindings{}, leiden::Bindings{}, masks::Bindings{}, slices::Bindings{},
    sparse::Bindings{}, top_k::Bindings{}, transformer::Bindings{}, umap::Bindings{},
    upload::Bindings{}));

}  // namespace jaxops
