#pragma once

#include <tuple>

namespace jaxops::leiden {

using Bindings = std::tuple<>;

}  // namespace jaxops::leiden
