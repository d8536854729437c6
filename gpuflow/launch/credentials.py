"""A cluster's TLS key, and the token of its pages. Whoever has the key is a member, and nobody else is."""

import hmac
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

import dask.config
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID
from distributed import Security

from gpuflow.cluster.compat.client import security_of_cluster_at
from gpuflow.errors import ClusterError, GpuflowWarning

_ROLES = ("scheduler", "worker", "client")
_LOADER = "distributed.client.security-loader"


@contextmanager
def job_credentials(parent: Path, job_id: str) -> Iterator[dict[str, str | bool]]:
    """Make a key in a private folder under `parent`, for as long as the block lasts. Yields Dask's config for it."""
    try:
        folder = Path(tempfile.mkdtemp(prefix=f".gpuflow-tls-{job_id}-", dir=parent.absolute()))
    except OSError as error:
        raise ClusterError(f"cannot keep the job's TLS key in {parent}: {error.strerror}") from None
    try:
        key, certificate = folder / "key.pem", folder / "certificate.pem"
        for path, contents in zip((key, certificate), _self_signed(f"gpuflow job {job_id}"[:64]), strict=True):
            _write_private(path, contents)
        config: dict[str, str | bool] = {
            "distributed.comm.require-encryption": True,
            "distributed.comm.tls.ca-file": str(certificate),
        }
        for role in _ROLES:
            config[f"distributed.comm.tls.{role}.key"] = str(key)
            config[f"distributed.comm.tls.{role}.cert"] = str(certificate)
        yield config
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def security_in_memory() -> Security:
    """A new key, for a cluster whose processes all descend from this one. They get it through their pipes."""
    key, certificate = (pem.decode() for pem in _self_signed("gpuflow"))
    contents = {f"tls_{role}_{part}": pem for role in _ROLES for part, pem in (("key", key), ("cert", certificate))}
    return Security(require_encryption=True, tls_ca_file=certificate, **contents)


def token_of(security: Security, role: str) -> str | None:
    """It follows from the key, so it need not travel, and it tells nothing of the key. None without a key."""
    tls = security.get_tls_config_for_role(role)
    if not (security.require_encryption and (key := tls["key"] or tls["cert"])):  # one file may hold both
        return None
    pem = key.encode() if "\n" in key else Path(key).read_bytes()
    return hmac.new(pem, b"gpuflow pages", "sha256").hexdigest()[:32]


def lend_key_to_clients() -> None:
    """`Client(address)` then finds the key in the process that started the cluster, and in its workers."""
    if not dask.config.get(_LOADER, None):
        dask.config.set({_LOADER: f"{__name__}.{key_at_hand.__name__}"})


def key_at_hand(connection: Mapping[str, str]) -> Security | None:
    """Dask's `security-loader`."""
    return security_of_cluster_at(connection["address"])


def warn_of_no_key(option: str) -> None:
    message = f"{option} has no authentication or encryption: whoever can reach this cluster can run code as you"
    warnings.warn(message, GpuflowWarning, stacklevel=3)


def _write_private(path: Path, contents: bytes) -> None:
    try:
        path.touch(mode=0o600, exist_ok=False)
        if any(os.stat(place).st_mode & 0o077 for place in (path, path.parent)):
            raise ClusterError(f"the file system of {path.parent.parent} cannot keep the job's TLS key private")
        path.write_bytes(contents)
    except OSError as error:
        raise ClusterError(f"cannot write {path}: {error.strerror}") from None


def _self_signed(subject: str) -> tuple[bytes, bytes]:
    """Dask's own `security=True` makes a slower RSA key."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, subject)])
    now = datetime.now(UTC)
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        # Dask's `Security.temporary` is valid from this second, which a node with a slow clock refuses.
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=365))
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    return (
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
        certificate.public_bytes(pem),
    )
