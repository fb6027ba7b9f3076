"""What a path or URL names, and what lies under it."""

import contextlib
import os
import urllib.parse
from collections.abc import Iterator

import tensorflow as tf

from ..base.errors import Error, first_line
from . import io_extra

gfile = tf.io.gfile
SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")


def is_url(path: str) -> bool:
    return "://" in path


def plain(path: str) -> str:
    """A spelling that TensorFlow and the operating system take for the same file."""
    if path.startswith("file://"):
        path = urllib.parse.unquote("/" + path.removeprefix("file://").partition("/")[2])
    if is_url(path):
        return path.rstrip("/")
    # TensorFlow drops "link/.." as text, where the system goes to the parent of the link's target.
    parts = path.split("/")
    if ".." in parts:
        after = len(parts) - parts[::-1].index("..")
        parts[:after] = [os.path.realpath("/".join(parts[:after]))]
    return os.path.normpath("/".join(parts)) if path else path


@contextlib.contextmanager
def file_errors(action: str, path: str) -> Iterator[None]:
    io_extra.require_file_system(path)
    try:
        yield
    except (OSError, tf.errors.OpError) as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        raise Error(f"cannot {action} {path}: {reason}") from None


def children(folder: str) -> list[str]:
    """ram:// takes any start of a name for a folder, and lists the name's end as its child."""
    names = sorted({name.rstrip("/") for name in gfile.listdir(folder)})
    return [n for n in names if not is_url(folder) or gfile.exists(gfile.join(folder, n))]


def is_folder(path: str) -> bool:
    """Whether the path is a folder. Under a URL, a folder exists only while it holds something."""
    return gfile.isdir(path) and (not is_url(path) or bool(children(path)))


def exists(path: str) -> bool:
    """A link that leads nowhere exists too."""
    if not is_url(path):
        return os.path.lexists(path)
    return is_folder(path) or (gfile.exists(path) and not gfile.isdir(path))


def tree(folder: str, above: tuple[str, ...] = ()) -> Iterator[tuple[str, bool]]:
    """The relative path of all that a folder holds, through links, and whether it is a folder."""
    real = folder if is_url(folder) else os.path.realpath(folder)
    if real in above:
        raise Error(f"{folder} is a link to a folder that holds it")
    for name in children(folder):
        holds_more = gfile.isdir(path := gfile.join(folder, name))
        yield name, holds_more
        if holds_more:
            yield from ((f"{name}/{inner}", kind) for inner, kind in tree(path, (*above, real)))
