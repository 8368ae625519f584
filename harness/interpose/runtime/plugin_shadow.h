// Serves a ShadowRequest for the launches of one call of a plugin.
#pragma once

#include <memory>
#include <span>

#include "harness/worker/shadow_protocol.h"
#include "reference/emulator/engine/shadow/shadow.h"

namespace lanecheck::interpose {

std::unique_ptr<emulator::engine::Shadow> create_shadow(const ShadowRequest& request);

// `shadow` is from create_shadow(request).
ShadowReply read_shadow(emulator::engine::Shadow& shadow, const ShadowRequest& request,
                        std::span<const std::span<std::byte>> buffers);

}  // namespace lanecheck::interpose
