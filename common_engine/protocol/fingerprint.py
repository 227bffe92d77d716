"""Says whether two nodes compute the same KV. It depends on files' content, never on their paths."""

from collections.abc import Mapping

from common_engine.support.digests import digest_of

# A fingerprint has named parts, such as weights and dtype, so that a mismatch can be explained.
Fingerprint = Mapping[str, str]


def differences(ours: Fingerprint, theirs: Fingerprint) -> str:
    """Describes the parts in which two fingerprints differ. It returns "" if they are equal."""
    parts = sorted(part for part in {*ours, *theirs} if ours.get(part) != theirs.get(part))
    return ", ".join(f"{part} ({ours.get(part, '')[:24]} against {theirs.get(part, '')[:24]})" for part in parts)


def weights_digest(file_digests: list[str]) -> str:
    """The fingerprint's `weights`, from the SHA-256 of each weights file in the order of their names."""
    return digest_of(file_digests)


def random_weights_digest(device: str) -> str:
    """The fingerprint's `weights` under --load-format dummy. Each kind of device has its own random numbers."""
    return digest_of(f"random on {device}")
