#pragma once

#include <tuple>

namespace jaxops::kmeans {

using Bindings = std::tuple<>;

}  // namespace jaxops::kmeans
