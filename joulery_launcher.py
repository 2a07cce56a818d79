"""Starts the `joulery` command, and detects a user's module that shadows one of Joulery's top-level packages.

This module is outside those packages, so that it can still be imported when one of them is shadowed.
"""

import sys
from importlib.util import find_spec
from pathlib import Path

PACKAGE_NAMES = ("flows", "forecast", "optim", "simcore")


def check_package_names() -> None:
    """Raise `ImportError` if one of `PACKAGE_NAMES` resolves to a module that is not Joulery's."""
    for name in PACKAGE_NAMES:
        expected_path = Path(__file__).resolve().with_name(name) / "__init__.py"
        spec = find_spec(name)
        if spec is None:
            continue
        path = spec.origin or next(iter(spec.submodule_search_locations or ()), name)
        if Path(path).resolve() != expected_path:
            raise ImportError(
                f"{path} shadows Joulery's package '{name}'. Rename it, or remove its directory from the import path.",
                name=name,
                path=path,
            )


def main() -> None:
    """Run the command line. A shadowed package ends it with a message and exit status 2."""
    try:
        check_package_names()
    except ImportError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    from flows.cli import main as run_command

    run_command()
