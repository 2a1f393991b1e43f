"""Applies the series to a base, and exports a base's commits as the series."""

import tempfile
from pathlib import Path

from tools.commands import ToolError, git
from tools.patch_series import base, diffs

FOLDER = Path(__file__).resolve().parents[2] / "patches"


def patches(folder: Path = FOLDER) -> list[Path]:
    return sorted(folder.absolute().glob("[0-9][0-9][0-9][0-9]-*.patch"))


def file_diffs(folder: Path = FOLDER) -> list[diffs.FileDiff]:
    return [diff for patch in patches(folder) for diff in diffs.parse(patch.read_text("utf-8"))[1]]


def changed_files(folder: Path = FOLDER) -> set[str]:
    """The files that must exist before the series is applied."""
    if not patches(folder):
        raise ToolError(f"{folder} holds no patches")
    changes = file_diffs(folder)
    return {diff.path for diff in changes} - {diff.path for diff in changes if diff.is_new}


def added_lines(path: str) -> list[str]:
    """What the series adds to one file, a string for each hunk."""
    hunks = [hunk for diff in file_diffs() if diff.path == path for hunk in diff.hunks]
    return ["\n".join([*hunk.side("+"), ""]) for hunk in hunks]


def apply(tree: Path, folder: Path = FOLDER) -> None:
    git(tree, "am", *patches(folder))


def export(tree: Path, folder: Path = FOLDER) -> list[Path]:
    """Replace the patches in `folder`, unless one of the new ones is unfit."""
    if not (tree / ".git").exists() or not git(tree, "tag", "--list", base.TAG):
        raise ToolError(f"{tree} is not a tree that the import command made")
    if any((tree / ".git").glob("rebase-*")):
        raise ToolError(f"{tree} is in the middle of a rebase or of git am")
    if status := git(tree, "status", "--short"):
        raise ToolError(f"{tree} has changes that are not committed:\n{status}")
    commits = git(tree, "rev-list", "--reverse", f"{base.TAG}..").split()
    if not commits:
        raise ToolError(f"{tree} has no commits after its tag {base.TAG!r}")
    with tempfile.TemporaryDirectory() as scratch:
        # These keep commit ids, totals and git's version out of the files.
        options = ["--zero-commit", "--no-numbered", "--no-signature", "--abbrev=12"]
        git(tree, "format-patch", *options, "-o", scratch, base.TAG)
        texts = {
            patch.name: _with_safe_context(patch, tree, commit)
            for patch, commit in zip(patches(Path(scratch)), commits, strict=True)
        }
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        (folder / name).write_text(text, "utf-8")
    for patch in patches(folder):
        if patch.name not in texts:
            patch.unlink()
    return patches(folder)


def _with_safe_context(patch: Path, tree: Path, commit: str) -> str:
    message, changes = diffs.parse(patch.read_text("utf-8"))
    for diff in changes:
        if diff.is_new:
            continue
        before = git(tree, "show", f"{commit}~:{diff.path}")
        allowed = base.APPROXIMATE.get(diff.path)
        for number, hunk in enumerate(diff.hunks):
            where = f"{patch.name}: the hunk at {diff.path}:{hunk.new_start}"
            if allowed is not None:
                hunk = diff.hunks[number] = hunk.trimmed(allowed)
                # To git, a hunk with no trailing context belongs at the end of the file.
                if hunk.lines[-1][0] != " " or not allowed.issuperset(hunk.side(" ")):
                    raise ToolError(
                        f"{where} must come right before a line that APPROXIMATE in "
                        "tools/patch_series/base.py lists, and may span no other"
                    )
            if (places := hunk.places(before)) != 1:
                raise ToolError(f"{where} fits in {places} places, so git could misplace it")
    return message + "".join(map(str, changes))
