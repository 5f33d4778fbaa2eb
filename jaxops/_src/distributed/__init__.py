"""Matrices whose rows are sharded over a mesh axis."""

import jaxops._src.distributed.kernels
import jaxops._src.distributed.message_kernels  # noqa: F401 (both register kernels)
from jaxops._src.distributed.building import shard, shard_local_rows
from jaxops._src.distributed.matrix import ShardedMatrix

__all__ = ["ShardedMatrix", "shard", "shard_local_rows"]
