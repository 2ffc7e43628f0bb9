#pragma once

#include <functional>
#include <memory>

#include "backend/backend.hpp"

namespace symmem::detail {

extern const BackendEntry kCudaBackend;

/// Maps that rank's segment, or throws.
using SegmentImporter = std::function<std::shared_ptr<Segment>(int peer)>;
/// Collective. What the backend's Mapper does, one peer at a time. Both need the GPU's context.
SegmentImporter offer_segment(Step& step, const MapperContext& context,
                              const std::shared_ptr<Segment>& segment);

/// Completes the report on a GPU backend's own library: it also needs a GPU, and our kernels.
BackendInfo require_gpu(BackendInfo info);

}  // namespace symmem::detail
