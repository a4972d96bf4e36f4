"""Making WebDataset tars, and reading them with the library itself."""

import io
import tarfile


def make_tar(path, members, mode="w", tar_format=tarfile.PAX_FORMAT):
    """`members` holds (name, bytes or text) pairs. None makes a folder."""
    with tarfile.open(path, mode, format=tar_format) as archive:
        for name, content in members:
            header = tarfile.TarInfo(name)
            data = content.encode() if isinstance(content, str) else content or b""
            header.size, header.mtime = len(data), 1_700_000_000
            if content is None:
                header.type = tarfile.DIRTYPE
            archive.addfile(header, io.BytesIO(data))
    return path


def library_samples(path):
    """(key, {ending: bytes}) for each sample, as training would see it."""
    import webdataset

    return [
        (sample["__key__"], {ending: data for ending, data in sample.items() if not ending.startswith("__")})
        for sample in webdataset.WebDataset([str(path)], shardshuffle=False, empty_check=False)
    ]
