"""Programs that tests run in a process of their own, to control the size of XLA's thread pool."""

from pathlib import Path

DIRECTORY = Path(__file__).parent
