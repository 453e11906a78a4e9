"""Files between the study's machine and a node: runs come back, and the user's modules go out."""

import site
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from ddqn.errors import UserError
from ddqn.files import write_whole
from ddqn.launch.node import Stamp, files_in
from ddqn.storage.checkpoint import STATE

MOST_MODULE_BYTES = 100 * 10**6
# Whenever the copying is cut short, the folder can be resumed, and is finished only if whole.
_LANDING_ORDER = {STATE.as_posix(): 1, "result.json": 2}


def bring_back(
    folder: Path,
    there: Mapping[str, Stamp],
    here: Mapping[str, Stamp],
    fetch: Callable[[str], bytes],
) -> None:
    """Make `folder`, which holds the files `here`, equal to the node's, by fetching what is new."""
    for name in sorted(there, key=lambda name: _LANDING_ORDER.get(name, 0)):
        if not (folder / name).resolve().is_relative_to(folder.resolve()):
            raise UserError(f"The cluster sent a file from outside its run's folder: {name}")
        if there[name] != here.get(name):
            write_whole(folder / name, fetch(name))
    for name in here.keys() - there.keys():
        (folder / name).unlink(missing_ok=True)


def own_modules(named: Iterable[str]) -> dict[str, bytes]:
    """The files of imported modules that lie beside the user's work, or beside one in `named`."""
    installed = [sys.prefix, sys.base_prefix, site.getusersitepackages()]
    places = {}
    for name, module in list(sys.modules.items()):
        if "." in name or name in ("__main__", "__mp_main__", "ddqn"):
            continue
        attributes = getattr(module, "__dict__", {})
        place = next(iter(attributes.get("__path__") or []), None) or attributes.get("__file__")
        if place and not any(map(Path(place).is_relative_to, installed)):
            places[name] = Path(place).absolute()
    tops = {name.partition(".")[0] for name in named}
    homes = {Path.cwd(), Path(sys.path[0]), *(places[top].parent for top in tops & places.keys())}
    files: dict[str, Path] = {}
    for place in (place for place in places.values() if place.parent in homes):
        if place.is_dir():
            files |= {f"{place.name}/{name}": path for name, path in files_in(place).items()}
        elif place.is_file():
            files[place.name] = place
    sizes = {name: path.stat().st_size for name, path in files.items()}
    if sum(sizes.values()) > MOST_MODULE_BYTES:
        raise UserError(
            f"Your modules hold over {MOST_MODULE_BYTES // 10**6} MB, too much to send to each "
            f"worker; the largest file is {max(sizes, key=sizes.__getitem__)}. Install them as a "
            "package, here and on the nodes."
        )
    return {name: path.read_bytes() for name, path in files.items()}
