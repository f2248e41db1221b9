// The element types that kernels take.
#pragma once

namespace trainops {

enum class Dtype { kHalf, kBFloat16, kFloat, kDouble };

}  // namespace trainops
