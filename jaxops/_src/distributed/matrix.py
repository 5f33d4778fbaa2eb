"""The sharded matrix."""

from collections.abc import Sequence
from typing import NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jaxops._src.collectives.plans import AxisName
from jaxops._src.distributed import input_order, shard_index
from jaxops._src.distributed.layout import Layout, deserialize_metadata, serialize_metadata
from jaxops._src.distributed.report import Report, count_transferred_rows, make_report
from jaxops._src.library.keys import DispatchKeySet, register_layout_key
from jaxops._src.library.signature import format_array_type
from jaxops._src.ops.common.compressed_index import poison_if_invalid
from jaxops._src.ops.common.dtypes import INDEX_DTYPES
from jaxops._src.ops.common.guard import CORRUPTION_MESSAGE, GUARD_LENGTH, is_guard_valid
from jaxops._src.sparse import derived, inputs
from jaxops._src.sparse.entry import is_eager
from jaxops._src.sparse.matrix import SparseMatrix

DISPATCH_KEY = register_layout_key("ShardedMatrix", above="Sharded")


class ShardedMatrix(SparseMatrix):
    """A matrix whose rows are sharded over a mesh axis. `shard` and `shard_local_rows` build one.

    Operands and results are ordinary arrays, sharded by row over the same axis. `data` is in shard
    order: grouped by device, with padding. Input order is that of the matrix that was sharded.
    `shard_data` and `unshard_data` convert between the two. Their lengths always differ, so values
    in the wrong order raise an error.

    Examples:
        >>> mesh = jax.make_mesh((2,), ("rows",))
        >>> S = jaxops.shard(jaxops.CSR.from_dense([[1.0, 2.0], [0.0, 3.0]]), mesh, "rows")
        >>> (S.T @ jnp.array([1.0, 10.0])).tolist()
        [1.0, 32.0]
    """

    __slots__ = ()
    __module__ = "jaxops"

    dispatch_keys = DispatchKeySet(DISPATCH_KEY, "Sharded")
    # The leaves of a `ShardIndex` follow these. Every leaf is sharded over `axis`.
    _leaf_names = (
        "data",
        "guard",
        # Filled with `Layout.fingerprint` of this matrix and of its transpose. They reveal leaves
        # that were restored by position into another layout.
        "fingerprint",
        "transposed_fingerprint",
        # For each slot, its index in input order, or -1 for padding.
        "input_indices",
    )

    @property
    def mesh(self) -> Mesh:
        """The mesh of devices."""
        return self._layout.mesh

    @property
    def axis(self) -> AxisName:
        """The mesh axis, or tuple of axes, that the rows are sharded over."""
        return self._layout.axis

    @property
    def strategy(self) -> str:
        """How operand rows are transferred: `"halo"`, `"ring"` or `"gather"`."""
        return self._layout.partition.strategy

    @property
    def capacity(self) -> int:
        """The number of slots on all devices, which is the length of values in shard order."""
        partition = self._layout.partition
        return partition.slot_count * partition.device_count

    @property
    def nnz(self) -> int:
        """The number of entries on all devices."""
        return sum(self._layout.partition.shard_nnz)

    @property
    def T(self) -> ShardedMatrix:
        """The transpose, without conjugation. It shares every array."""
        data, guard, fingerprint, transposed_fingerprint, *others = self._leaves
        leaves = data, guard, transposed_fingerprint, fingerprint, *others
        return self._from_leaves(self.shape[::-1], self._layout.transpose(), leaves)

    def with_data(self, values: ArrayLike) -> Self:
        """Replaces the values. Nothing is rebuilt.

        Args:
            values: One value for each slot, in shard order.

        Returns:
            A matrix with the same pattern and sharding.

        Raises:
            ValueError: If `values` is not a vector of length `capacity`, as values in input order
                never are.

        Examples:
            >>> mesh = jax.make_mesh((2,), ("rows",))
            >>> S = jaxops.shard(jaxops.CSR.from_dense([[1.0, 2.0], [0.0, 3.0]]), mesh, "rows")
            >>> (S.with_data(S.shard_data([4.0, 5.0, 6.0])) @ jnp.ones(2)).tolist()
            [9.0, 6.0]
        """
        name = self._qualify("with_data")
        return self._replace_data(inputs.to_numbers(name, self._as_shard_values(name, values)))

    def shard_data(self, values: ArrayLike) -> jax.Array:
        """Converts values from input order to shard order.

        Args:
            values: One value for each slot of the matrix that was sharded. After
                `shard_local_rows` in several processes, those of this process's rows.

        Returns:
            A sharded vector of length `capacity`, with 0 for padding.

        Raises:
            ValueError: If `values` has the wrong length, as values in shard order always do, or
                if the index leaves were changed.
            TypeError: If the input order is per process and the call is traced.

        Examples:
            >>> mesh = jax.make_mesh((2,), ("rows",))
            >>> A = jaxops.COO([1.0, 2.0, 3.0], row=[1, 0, 1], col=[0, 0, 1], shape=(2, 2))
            >>> jaxops.shard(A, mesh, "rows", strategy="gather").shard_data(A.data).tolist()
            [2.0, 0.0, 1.0, 3.0]
        """
        name, layout = self._qualify("shard_data"), self._layout
        vector = inputs.as_vector(name, "values", values, np.number)
        if vector.size != layout.input_slot_count:
            raise ValueError(
                f"{name}: expected values in input order, a vector of length "
                f"{layout.input_slot_count}, got {format_array_type(vector)}. Values in shard "
                f"order, of length {self.capacity}, go directly to with_data."
            )
        array, guard = inputs.to_numbers(name, vector), self._check_convertible(name)
        if layout.is_per_process:
            return input_order.convert_local_to_shard_order(layout, self._input_indices, array)
        return input_order.convert_to_shard_order(layout, guard, self._input_indices, array)

    def unshard_data(self, values: ArrayLike) -> jax.Array:
        """Converts values from shard order to input order.

        Args:
            values: A vector of length `capacity`, such as `data` or its gradient.

        Returns:
            One value for each slot of the matrix that was sharded, with 0 for its padding. After
            `shard_local_rows` in several processes, those of this process's rows.

        Raises:
            ValueError: If `values` has the wrong length, as values in input order always do, or
                if the index leaves were changed.
            TypeError: If the input order is per process and the call is traced.

        Examples:
            >>> mesh = jax.make_mesh((2,), ("rows",))
            >>> A = jaxops.COO([1.0, 2.0, 3.0], row=[1, 0, 1], col=[0, 0, 1], shape=(2, 2))
            >>> S = jaxops.shard(A, mesh, "rows")
            >>> S.unshard_data(10 * S.data).tolist()
            [10.0, 20.0, 30.0]
        """
        name, layout = self._qualify("unshard_data"), self._layout
        vector, guard = self._as_shard_values(name, values), self._check_convertible(name)
        if layout.is_per_process:
            return input_order.convert_to_local_input_order(layout, self._input_indices, vector)
        return input_order.convert_to_input_order(layout, guard, self._input_indices, vector)

    def report(self, width: int = 1, dtype: DTypeLike | None = None) -> Report:
        """Reports the communication, memory and load balance of each device.

        Args:
            width: The number of columns of the dense operand.
            dtype: The dtype of the dense operand. By default, that of the matrix.

        Returns:
            A named tuple of `strategy`, `bytes_received` by a device in one product,
            `bytes_stored` on each device, `imbalance` (the most entries on a device over the
            mean), `padding_ratio` (`capacity / nnz`) and `advice`, which says how to permute the
            rows if `imbalance` exceeds 1.5, and is otherwise None.

        Examples:
            >>> mesh = jax.make_mesh((2,), ("rows",))
            >>> A = jaxops.CSR.from_dense([[1.0, 2.0], [0.0, 0.0]])
            >>> report = jaxops.shard(A, mesh, "rows").report(width=16)
            >>> report.bytes_received, report.imbalance, report.padding_ratio
            (64, 2.0, 2.0)
        """
        row_bytes = width * np.dtype(self.dtype if dtype is None else dtype).itemsize
        total_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(self))
        return make_report(self._layout.partition, row_bytes, total_bytes)

    def communication_matrix(self) -> np.ndarray:
        """Counts the operand rows that each pair of devices transfers in one product.

        Returns:
            A square array whose element `[r, s]` counts the rows that rank `r` receives from `s`.

        Examples:
            >>> mesh = jax.make_mesh((2,), ("rows",))
            >>> A = jaxops.CSR.from_dense([[1.0, 2.0], [0.0, 3.0]])
            >>> jaxops.shard(A, mesh, "rows", strategy="halo").communication_matrix().tolist()
            [[0, 1], [0, 0]]
        """
        row_counts = count_transferred_rows(self._layout.partition)
        return row_counts.T if self._layout.is_transposed else row_counts

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A ShardedMatrix cannot be pickled, because it is bound to its devices. Save it with "
            "Orbax, or store S.unshard_data(S.data)."
        )

    def __repr__(self) -> str:
        return (
            f"ShardedMatrix(shape={self.shape}, dtype={getattr(self.data, 'dtype', None)}, "
            f"nnz={self.nnz}, devices={self._layout.partition.device_count}, "
            f"strategy={self.strategy!r})"
        )

    @property
    def _layout(self) -> Layout:
        return self._metadata[1]

    @property
    def _input_indices(self) -> jax.Array:
        return self._get_leaf("input_indices")

    @property
    def _shard_index_leaves(self) -> Sequence[jax.Array]:
        return self._leaves[len(self._leaf_names) :]

    def _get_leaf(self, name: str) -> jax.Array:
        return self._leaves[self._leaf_names.index(name)]

    def _get_key_names(self) -> Sequence[str]:
        # Every key has the digest, so that not even a partial restore can mix two layouts.
        layout = self._layout
        suffix = f"{layout.digest}_transposed" if layout.is_transposed else layout.digest
        names = *self._leaf_names, *shard_index.get_leaf_names(layout.partition)
        return [f"{name}_{suffix}" for name in names]

    def _get_guard(self) -> jax.Array:
        """Returns the guards of all devices, zeroed if the leaves belong to another layout."""
        dtypes = {getattr(leaf, "dtype", type(leaf).__name__) for leaf in self._leaves[1:]}
        if not dtypes <= set(INDEX_DTYPES):
            raise TypeError(
                f"ShardedMatrix: {CORRUPTION_MESSAGE}. Expected int32 or int64 index leaves, got "
                f"{sorted(map(str, dtypes))}"
            )
        guard, fingerprint = (
            self._reshard_values(self._get_leaf(name)) for name in ("guard", "fingerprint")
        )
        return guard * (fingerprint == self._layout.fingerprint).astype(guard.dtype)

    def _check_convertible(self, name: str) -> jax.Array:
        """Returns the guard, after the checks of `shard_data` and `unshard_data`."""
        self._check_unbatched(name)
        if self._layout.is_per_process and not is_eager():
            raise TypeError(
                f"{name}: each process has its own input order, so expected a call outside jit "
                "and other transformations"
            )
        guard = self._get_guard()
        if inputs.is_concrete(guard):
            shards = [np.asarray(shard.data) for shard in jnp.asarray(guard).addressable_shards]
            if not is_guard_valid(np.reshape(shards, (-1, GUARD_LENGTH))):
                raise ValueError(f"{name}: {CORRUPTION_MESSAGE}")
        return guard

    def _as_shard_values(self, name: str, values: ArrayLike) -> inputs.AnyArray:
        vector = inputs.as_vector(name, "values", values, np.number)
        if vector.size != self.capacity:
            raise ValueError(
                f"{name}: expected values in shard order, a vector of length {self.capacity}, got "
                f"{format_array_type(vector)}. Convert values in input order, of length "
                f"{self._layout.input_slot_count}, with shard_data."
            )
        return vector

    def _get_checked_data(self) -> jax.Array:
        """Returns `data`, which may have been replaced as a pytree leaf, without `with_data`."""
        self._as_shard_values(self._qualify("data"), self.data)
        return self.data

    def _get_entry_mask(self) -> jax.Array:
        return self._input_indices >= 0

    def _reshard_values(self, values: jax.Array) -> jax.Array:
        return self._layout.reshard(values, self._layout.spec)

    def _count_row_entries(self) -> jax.Array:
        ones = self._replace_data(self._get_entry_mask().astype(jnp.int32))
        return derived.sum_rows(ones, jnp.int32)

    def _propagate_poison(self, result: jax.Array) -> jax.Array:
        if jnp.issubdtype(result.dtype, jnp.inexact):
            return result

        def check_shards(guard: jax.Array) -> jax.Array:
            return jax.lax.psum(~is_guard_valid(guard), self.axis) == 0

        layout = self._layout
        is_valid = layout.map_shards(
            check_shards, (self._get_guard(), layout.spec), out_spec=PartitionSpec()
        )
        return poison_if_invalid(is_valid, result)


jax.export.register_pytree_node_serialization(
    ShardedMatrix,
    serialized_name="jaxops.ShardedMatrix",
    serialize_auxdata=serialize_metadata,
    deserialize_auxdata=deserialize_metadata,
)
