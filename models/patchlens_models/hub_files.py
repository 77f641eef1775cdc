"""Which files a model's name stands for, and what to do if they cannot be had."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

from patchlens import PatchlensError, digest_files


def revision_of(name: str, revision: str | None = None) -> str:
    """The commit of a model on the Hub, or the digest of a folder's files."""
    if os.path.isdir(name):
        kinds = (".json", ".safetensors", ".bin", ".model", ".txt", ".jinja", ".py")
        return digest_files(path for path in Path(name).iterdir() if path.suffix in kinds)
    return commit_of(name, revision)


@lru_cache(maxsize=64)
def commit_of(name: str, revision: str | None) -> str:
    from huggingface_hub import hf_hub_download

    with explained(name):
        return Path(hf_hub_download(name, "config.json", revision=revision)).parent.name


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Turn a failure to fetch or read a model into what the user can do about it."""
    from huggingface_hub import errors

    try:
        yield
    except (
        errors.HfHubHTTPError,
        errors.HFValidationError,
        errors.EntryNotFoundError,
        errors.OfflineModeIsEnabled,
    ) as error:
        cause = "it is gated" if isinstance(error, errors.GatedRepoError) else str(error).strip().splitlines()[0]
        raise PatchlensError(
            f"There is no folder {name!r}, and the Hub did not give that model: {cause}\n"
            f"Check the name, the revision and the network. If the model is gated or private, ask for access at "
            f"https://huggingface.co/{name} and run `hf auth login`."
        ) from error
    except PatchlensError:
        raise
    except Exception as error:
        hint = " If you trust its code, add -M trust_remote_code=true." if "trust_remote_code" in str(error) else ""
        raise PatchlensError(
            f"Could not load the model {name!r}: {str(error).strip().splitlines()[0]}{hint}"
        ) from error
