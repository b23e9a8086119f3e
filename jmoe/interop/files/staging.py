"""Puts new files in a folder all at once, and leaves the folder's other files alone.

The files are written to `new/` in a hidden work folder. If the destination does not exist, one
rename makes `new/` that folder. Otherwise no rename can replace several files, so links do:

1. Each old file gets a second name in `old/`, and the link `current` points to `old/`.
2. Each name in the destination becomes a link through `current`. A reader sees no change.
3. One rename points `current` to `new/`. A reader now sees only new files.
4. Each link is replaced by the file that it points to.

Step 4 also rolls back an error before step 3, and tidies up after a writer that was killed. On a
file system without links, the files are moved one by one, and the folder lacks config.json until
all are in place. So no reader takes a mixture for a checkpoint, and a rerun finishes the move.
"""

import contextlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from jmoe.interop.files.locations import CONFIG

_LOCK, _JOURNAL = "lock", "journal.json"


def work_folders(out: Path) -> tuple[Path, Path]:
    """Returns the two places for the work folder of `out`: beside it, and inside it."""
    return out.parent / f".{out.name}.partial", out / ".jmoe.partial"


def tidy(out: Path) -> None:
    """Finishes or undoes what a killed writer of `out` began, and removes what it left."""
    for work in work_folders(out):
        if work.exists():
            with _locked(work, out):
                pass


@contextlib.contextmanager
def staged(out: Path, replaces: Callable[[list[str]], set[str]]) -> Iterator[Path]:
    """Yields an empty folder, whose files appear in `out` all at once unless there is an error.

    Args:
      out: The destination, as a path without links.
      replaces: Given the new files, it lists the files of an existing `out` that must go. It may
        raise to refuse `out`.
    """
    beside, inside = work_folders(out)
    can_rename_into = not os.path.ismount(out) and os.access(out.parent, os.W_OK)
    work = inside if out.exists() and not can_rename_into else beside
    with _locked(work, out):
        if out.exists():  # The copy is as private as the folder that it is for.
            with contextlib.suppress(PermissionError):
                work.chmod(out.stat().st_mode | 0o700)
        new = work / "new"
        new.mkdir()
        yield new
        files = [path.relative_to(new).as_posix() for path in new.rglob("*") if path.is_file()]
        # Flush first, or a power cut could leave truncated files under the final names.
        for file in files:
            with (new / file).open("r+b") as opened:
                os.fsync(opened.fileno())
        if out.exists():
            _switch(work, out, files, replaces(files))
        else:
            new.rename(out)


@contextlib.contextmanager
def _locked(work: Path, out: Path) -> Iterator[None]:
    """Keeps other writers out of an empty `work`, and removes it afterwards."""
    import filelock  # Slow to import.

    work.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(work / _LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise FileExistsError(
            f"another process is writing {out}; wait for it, and write from one process only"
        ) from None
    try:
        with lock:
            _settle(work, out)
            try:
                yield
            finally:
                _settle(work, out)
    finally:
        if not (work / _JOURNAL).exists():
            with contextlib.suppress(OSError):  # The next writer may have moved in.
                (work / _LOCK).unlink(missing_ok=True)
                work.rmdir()


def _switch(work: Path, out: Path, files: list[str], stale: set[str]) -> None:
    """Takes steps 1 to 3, for the new `files` and the `stale` ones that must go."""
    for file in files:
        _check_place(out, file)
        if (out / file).is_file():
            with contextlib.suppress(PermissionError):  # Some file systems have no modes.
                shutil.copymode(out / file, work / "new" / file)
    # A file behind a link to another folder is not the destination's to remove.
    stale = {file for file in stale - set(files) if _is_direct(out, file)}
    names = sorted({*files, *stale})
    try:
        (work / "current").symlink_to("old")
    except OSError:
        _write_journal(work, names, stale)
        return
    for name in names:
        _keep(out / name, work / "old" / name)
    _write_journal(work, names, stale)
    for name in names:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        _point(work, out / name, _link_target(work, out, name))
    _point(work, work / "current", "new")


def _settle(work: Path, out: Path) -> None:
    """Takes step 4 if the journal calls for it, and then empties `work`."""
    if (work / _JOURNAL).exists():
        journal = json.loads((work / _JOURNAL).read_text())
        if (work / "current").is_symlink():
            _replace_links(work, out, journal["names"])
        else:
            _move_one_by_one(work, out, journal["names"], journal["stale"])
        (work / _JOURNAL).unlink()
    for path in work.iterdir():
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        elif path.name != _LOCK:
            path.unlink()


def _replace_links(work: Path, out: Path, names: list[str]) -> None:
    for name in names:
        link, file = out / name, work / "current" / name
        if link.is_symlink() and os.readlink(link) == _link_target(work, out, name):
            if os.path.lexists(file):
                file.replace(link)
            else:
                link.unlink()


def _move_one_by_one(work: Path, out: Path, names: list[str], stale: list[str]) -> None:
    if (work / "new" / CONFIG).exists():
        (out / CONFIG).unlink(missing_ok=True)
    for name in sorted(names, key=lambda name: name == CONFIG):
        if name in stale:
            (out / name).unlink(missing_ok=True)
        elif (work / "new" / name).exists():
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            (work / "new" / name).replace(out / name)


def _check_place(out: Path, file: str) -> None:
    """Requires that writing `file` harms no folder, and stays within `out`."""
    path = out / file
    is_blocked = any(os.path.lexists(p) and not p.is_dir() for p in path.parents)
    if path.is_dir() or is_blocked or not _is_direct(out, file):
        raise FileExistsError(
            f"the new checkpoint has the file {file}, and {out} has a folder, a file or a link in "
            "its way; move that aside, or choose a new folder"
        )


def _is_direct(out: Path, file: str) -> bool:
    """Returns whether no folder between `out` and `file` is a link."""
    return Path(os.path.realpath((out / file).parent)) == (out / file).parent


def _keep(path: Path, kept: Path) -> None:
    """Gives the file or link at `path`, if there is one, the second name `kept`."""
    kept.parent.mkdir(parents=True, exist_ok=True)
    if path.is_symlink():
        kept.symlink_to(os.path.realpath(path))
    elif path.exists():
        try:
            kept.hardlink_to(path)
        except OSError:  # Some file systems have no hard links, or none to another user's file.
            shutil.copy2(path, kept)


def _link_target(work: Path, out: Path, name: str) -> str:
    return os.path.relpath(work / "current" / name, (out / name).parent)


def _point(work: Path, link: Path, target: str) -> None:
    """Replaces whatever is at `link` by a link to `target`, in one rename."""
    (work / "draft").symlink_to(target)
    (work / "draft").replace(link)


def _write_journal(work: Path, names: list[str], stale: set[str]) -> None:
    with (work / "draft").open("w") as file:
        json.dump({"names": names, "stale": sorted(stale)}, file)
        file.flush()
        os.fsync(file.fileno())
    (work / "draft").replace(work / _JOURNAL)
