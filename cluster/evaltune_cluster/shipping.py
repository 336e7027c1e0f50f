"""Carry folders to workers that share no disk with the driver.

Ray's own `working_dir` will not do: it leaves out git-ignored files and takes `.env` along.
"""

import io
import tarfile
from collections.abc import Mapping
from pathlib import Path

from evaltune_cluster.errors import ClusterError
from evaltune_cluster.pool import Folder

MAX_BYTES = 512 * 2**20


def pack(folders: Mapping[str, Folder]) -> dict[str, bytes]:
    """An archive of each folder, with exactly the files that it lists."""
    try:
        listed = {
            name: sorted({folder.root.absolute() / file for file in folder.files()}) for name, folder in folders.items()
        }
        sizes = {file: file.stat().st_size for files in listed.values() for file in files}
        if (total := sum(sizes.values())) > MAX_BYTES:
            raise ClusterError(
                f"The files to send to the workers come to {total >> 20} MiB, and the limit is "
                f"{MAX_BYTES >> 20} MiB. The largest is {max(sizes, key=sizes.__getitem__)}. "
                "Move large files out of the folder, and put those that workers need on their machines."
            )
        return {name: _archive(folders[name].root.absolute(), files) for name, files in listed.items()}
    except OSError as error:
        raise ClusterError(f"Cannot read {error.filename} to send it to the workers: {error.strerror}.") from None


def unpack(archives: Mapping[str, bytes], into: Path) -> dict[str, Path]:
    folders = {name: into / str(number) for number, name in enumerate(archives)}
    for name, folder in folders.items():
        folder.mkdir()
        with tarfile.open(fileobj=io.BytesIO(archives[name])) as archive:
            archive.extractall(folder, filter="data")
    return folders


def _archive(root: Path, files: list[Path]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", dereference=True) as archive:
        for file in files:
            if not file.is_relative_to(root) or ".." in file.relative_to(root).parts:
                raise ClusterError(f"Cannot send {file} to the workers: it lies outside {root}.")
            archive.add(file, str(file.relative_to(root)), recursive=False)
    return buffer.getvalue()
