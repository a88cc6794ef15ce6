"""Make the old import lines work in every process of this Python environment, or undo that."""

import argparse
import site
import sys
import sysconfig
from pathlib import Path

from torch_pointattn.compat import _aliases

_FILE = "torch_pointattn_compat.pth"

# Python runs such a line as it starts. It does nothing once the package has been removed.
_LINE = (
    "import os, importlib.util as u; p = {path!a}; "
    "s = os.path.exists(p) and u.spec_from_file_location('_torch_pointattn_aliases', p); "
    "m = s and u.module_from_spec(s); s and (s.loader.exec_module(m), m.install())\n"
)


def _places() -> list[Path]:
    """Return the environment's file, and then the user's if Python reads that folder."""
    own = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    return [Path(folder, _FILE) for folder in (sysconfig.get_path("purelib"), *own)]


def _enable(for_user: bool) -> None:
    if for_user and not site.ENABLE_USER_SITE:
        raise SystemExit("torch_pointattn: this environment ignores the user's folder; drop --user")
    place = _places()[for_user]
    place.parent.mkdir(parents=True, exist_ok=True)
    place.write_text(_LINE.format(path=str(Path(_aliases.__file__).resolve())))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m torch_pointattn.compat", description=__doc__)
    parser.add_argument("action", choices=["enable", "disable", "status"])
    parser.add_argument("--user", action="store_true", help="enable in the user's site-packages")
    options = parser.parse_args()
    try:
        if options.action == "enable":
            _enable(options.user)
        for place in _places():
            if options.action == "disable" and place.exists():
                place.unlink()
    except OSError as error:
        remedy = "; try --user" if options.action == "enable" and not options.user else ""
        sys.exit(f"torch_pointattn: cannot change {error.filename}: {error.strerror}{remedy}")
    found = [str(place) for place in _places() if place.exists()]
    print(f"enabled by {' and '.join(found)}" if found else "disabled")


if __name__ == "__main__":
    main()
