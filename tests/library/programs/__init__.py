"""Programs that tests run in a new process, to control its imports, backends or exit."""

from pathlib import Path

DIRECTORY = Path(__file__).parent
