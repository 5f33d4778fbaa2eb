// Rings and trees over devices that are ranked task by task, where a task is a process. A
// subdivision is one ring or tree, given as the rank at each position. Invalid arguments throw
// std::invalid_argument.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

namespace jaxops::collective {

using IntVector = std::vector<int64_t>;

inline constexpr int64_t kMaxDevices = 1 << 16;
inline constexpr int64_t kMaxSubdivisions = 256;

// Returns the offsets of enough rings that no chunk exceeds 4 MiB, up to `max_subdivs_per_device`
// for each device of a task. The rings alternate in direction, to use each link both ways.
IntVector ComputeSubdivOffsets(const IntVector& devices_per_task, int64_t bytes,
                               int64_t max_subdivs_per_device);

// Each offset rotates the devices within each task, after reversing them if it is negative.
std::vector<IntVector> BuildRings(const IntVector& devices_per_task, const IntVector& offsets);

struct Trees {
  std::vector<IntVector> members;
  IntVector roots;  // Positions.
};

// With several tasks, one tree over a leader from each, and then one within each.
Trees BuildHierarchicalTrees(const IntVector& devices_per_task, int64_t source);

// One device's role in one subdivision. Peers are ranks, and -1 means none.
struct Peers {
  int32_t position = -1;
  int32_t receive_from = -1;
  std::array<int32_t, 4> send_to = {-1, -1, -1, -1};
};

// `root` is a position for a tree, and -1 for a ring.
Peers GetPeers(std::span<const int64_t> members, int64_t root, int64_t rank);

}  // namespace jaxops::collective
