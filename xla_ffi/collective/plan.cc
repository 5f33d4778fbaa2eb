#include "xla_ffi/collective/plan.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <stdexcept>
#include <string>

namespace jaxops::collective {
namespace {

void Require(bool condition, const char* expectation, int64_t actual) {
  if (!condition) throw std::invalid_argument(expectation + (", got " + std::to_string(actual)));
}

int64_t CountDevices(const IntVector& devices_per_task) {
  Require(!devices_per_task.empty(), "expected len(devices_per_task) >= 1", 0);
  int64_t total = 0;
  for (const int64_t count : devices_per_task) {
    Require(count > 0, "each task must have a device: expected positive devices_per_task", count);
    Require(count <= kMaxDevices - total, "sum(devices_per_task) is limited to 65,536",
            count > kMaxDevices ? count : total + count);
    total += count;
  }
  return total;
}

}  // namespace

IntVector ComputeSubdivOffsets(const IntVector& devices_per_task, int64_t bytes,
                               int64_t max_subdivs_per_device) {
  constexpr int64_t kMaxChunkBytes = 4 << 20;
  const int64_t device_count = CountDevices(devices_per_task);
  Require(max_subdivs_per_device >= -1, "expected max_subdivs_per_device to be at least -1",
          max_subdivs_per_device);
  if (max_subdivs_per_device == -1) return {0};
  Require(bytes > 0, "expected a positive nbytes for automatic offsets", bytes);

  const int64_t per_task = device_count / std::ssize(devices_per_task);
  const int64_t per_device = max_subdivs_per_device > 0 ? max_subdivs_per_device : 2;
  const int64_t max_count =
      std::min(std::min(per_device, kMaxSubdivisions) * per_task, kMaxSubdivisions);
  int64_t count = 1;
  while (count < max_count && bytes / (device_count * count) > kMaxChunkBytes) ++count;

  const int64_t stride = std::max<int64_t>(per_task / count, 1);
  IntVector offsets(count);
  for (int64_t s = 0; s < count; ++s) offsets[s] = (s % 2 ? -s : s) * stride;
  return offsets;
}

std::vector<IntVector> BuildRings(const IntVector& devices_per_task, const IntVector& offsets) {
  CountDevices(devices_per_task);
  Require(std::ssize(offsets) <= kMaxSubdivisions, "len(subdiv_offsets) is limited to 256 rings",
          std::ssize(offsets));
  std::vector<IntVector> rings;
  for (const int64_t offset : offsets) {
    IntVector& ring = rings.emplace_back();
    for (const int64_t size : devices_per_task) {
      const int64_t base = std::ssize(ring);
      for (int64_t i = 0; i < size; ++i) {
        const int64_t rotated = (i + std::abs(offset % size)) % size;
        ring.push_back(base + (offset < 0 ? size - 1 - rotated : rotated));
      }
    }
  }
  return rings;
}

Trees BuildHierarchicalTrees(const IntVector& devices_per_task, int64_t source) {
  const int64_t device_count = CountDevices(devices_per_task);
  Require(0 <= source && source < device_count,
          "expected source_rank to be the rank of a device, below sum(devices_per_task)", source);
  Trees trees{{{}}, {0}};
  int64_t base = 0;
  for (const int64_t size : devices_per_task) {
    const bool has_source = base <= source && source < base + size;
    if (has_source) trees.roots[0] = std::ssize(trees.members[0]);
    trees.members[0].push_back(has_source ? source : base);
    trees.roots.push_back(has_source ? source - base : 0);
    IntVector& task = trees.members.emplace_back(size);
    std::iota(task.begin(), task.end(), base);
    base += size;
  }
  if (devices_per_task.size() == 1) return {{trees.members[1]}, {trees.roots[1]}};
  return trees;
}

Peers GetPeers(std::span<const int64_t> members, int64_t root, int64_t rank) {
  const int64_t size = std::ssize(members);
  const int64_t position = std::ranges::find(members, rank) - members.begin();
  Require(root < size, "expected each root to be below the size of its tree", root);
  Peers peers;
  if (position == size) return peers;
  peers.position = position;
  if (root < 0) {
    peers.receive_from = members[(position + size - 1) % size];
    peers.send_to[0] = members[(position + 1) % size];
    return peers;
  }

  // If the root is not at position 0, its children include the binary trees at positions 0 and 1.
  const int64_t shift = root == 0 ? 1 : 2;
  if (position != root) {
    peers.receive_from = members[position < shift ? root : (position - shift) / 2];
  }
  int count = 0;
  const auto add_child = [&](int64_t child) {
    if (child < size && child != root) peers.send_to[count++] = members[child];
  };
  if (position == root && root != 0) add_child(0), add_child(1);
  add_child(2 * position + shift), add_child(2 * position + shift + 1);
  return peers;
}

}  // namespace jaxops::collective
