"""An S3 server for the lab: conda-forge's SeaweedFS, on loopback and with static keys."""

import json
import os
import re
import shutil
import subprocess

from .checks import expect, until
from .lab import Lab

ENDPOINT = "http://127.0.0.1:8333"
TLS_ENDPOINT = "https://127.0.0.1:8443"
KEYS = {"AWS_ACCESS_KEY_ID": "lab", "AWS_SECRET_ACCESS_KEY": "lab-secret", "AWS_REGION": "us-east-1"}


class S3:
    """An S3 server with one bucket. Make it before the servers, which inherit its keys and its endpoint as variables."""

    def __init__(self, lab: Lab, bucket: str = "cold") -> None:
        weed = shutil.which(os.environ.get("WEED", "weed"))
        assert weed, "SeaweedFS is missing; scripts/test installs it"
        self.bucket = bucket
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(KEYS, AWS_ENDPOINT_URL=ENDPOINT, NO_PROXY="*")
        directory = lab.home / "s3"
        directory.mkdir()
        credentials = [{"accessKey": KEYS["AWS_ACCESS_KEY_ID"], "secretKey": KEYS["AWS_SECRET_ACCESS_KEY"]}]
        identity = {"name": "lab", "actions": ["Admin", "Read", "Write", "List"], "credentials": credentials}
        (directory / "keys").write_text(json.dumps({"identities": [identity]}))
        lab.shell(
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout s3/key -out s3/certificate"
            " -subj /CN=lab -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
        )
        os.environ["SSL_CERT_FILE"] = str(directory / "certificate")
        # Its parts talk through sockets in /tmp that are named after their ports, so each lab needs its own.
        command = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs /tmp && exec "$@"', "sh", weed]
        command += ["-logtostderr", "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
        command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=256", "-volume.max=32"]
        command += ["-volume.minFreeSpace=0", "-s3", "-s3.port.iceberg=0", "-s3.config=keys"]
        command += ["-s3.port.https=8443", "-s3.key.file=key", "-s3.cert.file=certificate"]
        with (lab.home / "s3.log").open("w") as log:
            self.process = subprocess.Popen(command, cwd=directory, stdout=log, stderr=log)

        def has_bucket() -> bool:
            expect(self.process.poll(), None, "exit status of SeaweedFS")
            return self.attempt("PUT", "").returncode == 0

        until(has_bucket, "SeaweedFS has made the bucket")

    def attempt(self, method: str, path: str, body: bytes | None = None) -> "subprocess.CompletedProcess[bytes]":
        command = ["curl", "-fsS", "-m", "60", "-X", method, "--aws-sigv4", "aws:amz:us-east-1:s3"]
        command += ["-u", "{AWS_ACCESS_KEY_ID}:{AWS_SECRET_ACCESS_KEY}".format(**KEYS)]
        command += ["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]
        if body is not None:
            command += ["-H", "Content-Type: application/octet-stream", "--data-binary", "@-"]
        return subprocess.run([*command, f"{ENDPOINT}/{self.bucket}{path}"], input=body, capture_output=True)

    def request(self, method: str, path: str, body: bytes | None = None) -> bytes:
        answer = self.attempt(method, path, body)
        assert answer.returncode == 0, f"{method} {path}: {answer.stderr.decode()}"
        return answer.stdout

    def get(self, key: str) -> bytes:
        return self.request("GET", f"/{key}")

    def put(self, key: str, body: bytes) -> None:
        self.request("PUT", f"/{key}", body)

    def keys(self) -> set[str]:
        """The bucket's first thousand keys, but for those that stand for directories."""
        return set(re.findall(r"<Key>([^<]*[^/<])</Key>", self.request("GET", "?list-type=2").decode()))
