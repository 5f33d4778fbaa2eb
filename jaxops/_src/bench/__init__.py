"""The matrices, implementations and timing behind the `jaxops bench` command."""
