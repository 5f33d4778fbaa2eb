"""The plan of each case on stub processors."""

import ctypes

import numpy as np
import pytest

# row_count, column_count and nnz, and the flags that format_plan in plans.cc accepts.
MATRICES = {
    "citations": (2_700, 2_700, 10_500, ""),
    "social": (38_000, 38_000, 580_000, ""),
    "dense_graph": (10_000, 10_000, 670_000, ""),
    "power_law": (250_000, 250_000, 5_000_000, ""),
    "large_graph": (3_000_000, 3_000_000, 60_000_000, ""),
    "tall": (1_000_000, 2_000, 50_000_000, ""),
    "wide": (1_000, 4_000_000, 4_000_000, ""),
    "pruned": (3_072, 768, 236_000, ""),
    "roads": (115_000, 115_000, 240_000, "banded"),
    "stencil": (176_000, 176_000, 4_600_000, "banded"),
    "elements": (9_000, 9_000, 600_000, "banded inodes"),
}

# Processor, operation, matrix with further flags, and width. A scatter's matrix is by column.
# "none" means that the planner rejects the scatter or the fusion.
EXPECTED_PLANS = {
    # Unpacked operands, and their prefetching.
    "skylake spmm citations 64": "strip_width=64 chunks=8",
    "skylake spmm social 16": "strip_width=16 chunks=16",
    "skylake spmm social 64": "strip_width=64 chunks=64 prefetch=all_lines:12",
    "skylake spmm power_law 1": "strip_width=16 chunks=64 streamed",
    "sapphire_rapids spmm social 1": "strip_width=16 chunks=16 fast_gathers",
    "skylake spmm power_law 16": "strip_width=16 chunks=64 prefetch=all_lines:48 streamed",
    "skylake spmm social max 128": "strip_width=64 chunks=64 prefetch=all_lines:12",
    "skylake spmm stencil 256": "strip_width=256 chunks=512 streamed",
    "skylake spmm roads 128": "strip_width=128 chunks=64 prefetch=all_lines:8",
    "zen3 spmm power_law 32": "strip_width=32 chunks=256 prefetch=all_lines:48 streamed",
    "zen3 spmm stencil 256": "strip_width=96 chunks=512 prefetch=all_lines:52 streamed",
    "zen3 spmm social 16": "strip_width=16 chunks=32 prefetch=alternate_lines:32",
    "zen3 spmm social 32": "strip_width=32 chunks=64 prefetch=alternate_lines:16",
    "zen3 spmm citations 64": "strip_width=64 chunks=8 prefetch=alternate_lines:16",
    "zen3 spmm dense_graph 16": "strip_width=16 chunks=32",
    # Packing.
    "skylake spmm social 512": "strip_width=32 chunks=32 packing=concurrent prefetch=all_lines:24",
    "skylake spmm dense_graph 512": "strip_width=32 chunks=32 packing=concurrent",
    "skylake spmm dense_graph value_indices 512": (
        "strip_width=32 chunks=32 packing=concurrent values=pregathered"
    ),
    "skylake spmm pruned 96": "strip_width=96 chunks=32",
    "skylake spmm pruned 100": "strip_width=112 chunks=32 packing=concurrent",
    "skylake spmm citations column_major 64": "strip_width=64 chunks=8 packing=concurrent",
    "zen3 spmm pruned 256": "strip_width=32 chunks=16 packing=concurrent",
    "zen3 spmm pruned 30": "strip_width=32 chunks=16 packing=concurrent",
    # I-nodes.
    "skylake spmm elements 512": "strip_width=128 chunks=256 inodes",
    "zen3 spmm elements 128": "strip_width=32 chunks=128 inodes",
    "zen3 spmm elements 512": "strip_width=32 chunks=32 packing=concurrent inodes",
    # SDDMM, alone and fused.
    "skylake sddmm pruned 256": "strip_width=256 chunks=64",
    "skylake sddmm pruned 512": "strip_width=128 chunks=32 packing=serial",
    "skylake sddmm social 512": "strip_width=128 chunks=64 packing=serial prefetch=all_lines:8",
    "skylake fused citations value_indices 64": "strip_width=64 chunks=8 values=in_kernel",
    "skylake fused social value_indices 64": (
        "strip_width=64 chunks=64 prefetch=all_lines:12 values=in_kernel_aliased"
    ),
    "skylake fused pruned value_indices 512": (
        "strip_width=128 chunks=64 packing=serial values=pregathered"
    ),
    "skylake fused citations value_indices 8": "strip_width=16 chunks=4 values=in_kernel",
    "skylake fused power_law value_indices 8": "none",
    "zen3 fused social value_indices 16": (
        "strip_width=16 chunks=32 prefetch=alternate_lines:16 values=in_kernel_aliased"
    ),
    "zen3 fused citations value_indices 32": (
        "strip_width=32 chunks=8 prefetch=all_lines:16 values=in_kernel"
    ),
    # Scattering. The number of partial results grows with the entries for each output row.
    "skylake scatter citations 1": "none",
    "skylake scatter social 8": "strip_width=16 chunks=2",
    "skylake scatter power_law 4": "strip_width=16 chunks=2 prefetch=all_lines:48",
    "skylake scatter dense_graph 1": "strip_width=16 chunks=8",
    "skylake scatter tall 4": "strip_width=16 chunks=64",
    "skylake scatter wide 4": "none",
    "skylake scatter large_graph 1": "strip_width=16 chunks=16",
    "skylake scatter large_graph 4": "none",
    "skylake scatter stencil 2": "strip_width=16 chunks=4",
    "skylake scatter stencil 4": "none",
    "skylake fused_scatter social 4": "strip_width=16 chunks=2",
    "skylake fused_scatter social 16": "none",
}


@pytest.mark.parametrize(("case", "expected"), EXPECTED_PLANS.items(), ids=list(EXPECTED_PLANS))
def test_plan(planner_library, case, expected):
    assert format_plan(planner_library, case) == expected


def format_plan(library, case):
    processor, operation, matrix, *extra_flags, width = case.split()
    *sizes, flags = MATRICES[matrix]
    library.format_plan.restype = ctypes.c_char_p
    return library.format_plan(
        processor.encode(),
        operation.encode(),
        np.array([*sizes, int(width)], np.int64).ctypes,
        " ".join([flags, *extra_flags]).encode(),
    ).decode()
