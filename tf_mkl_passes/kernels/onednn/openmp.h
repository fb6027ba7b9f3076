// The OpenMP entry points that oneDNN calls, on the shared team.
#pragma once

#include <string_view>

namespace mkl::onednn {

// Returns our replacement for libgomp's function of this name, or null.
void* OpenMpFunction(std::string_view name);

}  // namespace mkl::onednn
