"""Inspects compiled programs, and runs Python in another process."""

import os
import re
import subprocess
import sys

import jax


def get_compiled_text(function, *args, **options):
    return jax.jit(function, **options).lower(*args).compile().as_text()


def find_handler_calls(function, *args):
    """The names of the jaxops handlers in the compiled function, without CUDA's schedules."""
    pattern = r'custom_call_target="jaxops\.(?!schedule)(\w+)"'
    return re.findall(pattern, get_compiled_text(function, *args))


def run_python(*args, cwd=None, **environment):
    return subprocess.run(
        [sys.executable, *map(str, args)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=os.environ | environment,
        timeout=900,
    )
