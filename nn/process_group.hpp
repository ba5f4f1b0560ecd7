#pragma once

#include <cstdint>
#include <retape/core/collectives.hpp>

namespace retape::detail {

/// Null without a launcher.
ProcessGroup* process_group();
/// A rank's seed is rank 0's XOR this, which keeps dropout apart and a checkpoint the same for any number of ranks.
/// It is 0 until the thread builds a DataParallel.
std::uint64_t& seed_mask();

}  // namespace retape::detail
