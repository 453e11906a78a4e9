"""Files between the study's machine and a node: runs come back, and the user's modules go out."""

import site
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path

from ddqn.errors import UserError
from ddqn.files import append, remove, replacing
from ddqn.launch.node import Stamp, files_in
from ddqn.storage import layout

MOST_MODULE_BYTES = 100 * 10**6


def bring_back(
    folder: Path,
    there: Mapping[str, Stamp],
    here: Mapping[str, Stamp],
    fetch: Callable[[str], bytes],
) -> None:
    """Bring the run in `folder`, of which the node was given `here`, up to the node's state.

    No file is replaced until all have arrived. Then the order keeps the folder fit to resume, and
    shows it as finished only once it is whole.
    """
    if strange := [name for name in there if not layout.is_of_a_run(name) or ".." in name]:
        raise UserError(f"The cluster sent a file from outside its run: {strange[0]}")
    is_first = layout.STATE not in here
    order = {layout.STATE: 1 if is_first else 3, layout.RESULT: 4}
    new = [name for name in there if there[name] != here.get(name)]
    new.sort(key=lambda name: order.get(name, 0 if name.startswith(layout.CHECKPOINT) else 2))
    outdated = here.keys() - there.keys() if layout.STATE in there else set()
    with ExitStack() as landing:
        for name in reversed(new):  # the stack unwinds from its end
            path, content = folder / name, fetch(name)
            if name in layout.LOGS:
                if _is_locked(path):
                    path = folder / layout.pending(name)
                elif layout.pending(name) not in there:
                    outdated.add(layout.pending(name))
            if name == layout.events(0) and path.exists():
                known = path.read_bytes()
                if content.startswith(known):  # an open TensorBoard would not see a new file
                    append(path, b"", content[len(known) :])
                    continue
            landing.enter_context(replacing(path)).write_bytes(content)
    for name in filter(layout.is_of_a_run, outdated):
        remove(folder / name)


def _is_locked(path: Path) -> bool:
    try:
        if path.exists():
            append(path, b"", b"")
    except PermissionError:  # on Windows, by a spreadsheet that shows it
        return True
    return False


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
