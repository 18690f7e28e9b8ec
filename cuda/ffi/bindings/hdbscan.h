#pragma once

#include <tuple>

namespace jaxops::hdbscan {

using Bindings = std::tuple<>;

}  // namespace jaxops::hdbscan
