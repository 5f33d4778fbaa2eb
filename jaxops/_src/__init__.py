"""The implementation. Only the names that the public modules export are stable."""
