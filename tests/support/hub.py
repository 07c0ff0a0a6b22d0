"""A stand-in for the Hugging Face hub."""

import huggingface_hub
from huggingface_hub.errors import RemoteEntryNotFoundError


class _NoSuchFileError(RemoteEntryNotFoundError):
    __init__ = OSError.__init__  # the hub's own needs an HTTP response


def serve(monkeypatch, source, snapshot, *, repository=None, branch=None):
    """Serves `source` as `repository`, or under any name. `snapshot` gets what is fetched."""

    def list_files(name, *, revision, token=None):
        if repository not in (None, name) or revision not in (branch, snapshot.name):
            raise OSError("404 Client Error.\nRepository Not Found")
        return [path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()]

    def download(name, file, *, revision, **_):
        if file not in list_files(name, revision=revision):
            raise _NoSuchFileError(f"404 Client Error.\nEntry Not Found: {file}")
        if not (link := snapshot / file).exists():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(source / file)
        return str(link)

    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_files)
    monkeypatch.setattr(huggingface_hub, "file_exists", lambda *_, **__: True)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: None)
