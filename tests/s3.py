"""A real S3 server on loopback: SeaweedFS, which `make test` installs."""

import json
import shutil
import subprocess
import time
from contextlib import contextmanager, suppress
from functools import cache

import pytest
from pyarrow import fs

from tests.helpers import ROOT, free_port

KEY = "dummy-key-for-tests"


@cache
def environment():
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}",
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": KEY,
        "AWS_EC2_METADATA_DISABLED": "true",
    }


@contextmanager
def server(folder):
    if not (weed := shutil.which("weed", path=ROOT / ".venv-s3/bin") or shutil.which("weed")):
        pytest.skip("SeaweedFS is not installed; `make test` does that with micromamba")
    endpoint = environment()["AWS_ENDPOINT_URL"]
    user = {
        "name": "t",
        "credentials": [{"accessKey": KEY, "secretKey": KEY}],
        "actions": ["Admin"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    options = {
        f"{service}.port{kind}": free_port()
        for service in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    } | {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 256,
        "volume.max": 32,
        "s3.port": endpoint.rpartition(":")[2],
        "s3.port.iceberg": 0,
        "s3.config": folder / "s3.json",
    }
    arguments = [weed, "server", "-s3", *(f"-{key}={value}" for key, value in options.items())]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(arguments, stdout=log, stderr=log, cwd=folder)
    try:
        files = fs.S3FileSystem(
            endpoint_override=endpoint, region="us-east-1", allow_bucket_creation=True
        )
        for _ in range(120):
            with suppress(OSError):
                files.create_dir("lab")
                break
            assert process.poll() is None, (folder / "log").read_text()
            time.sleep(0.5)
        yield "s3://lab"
    finally:
        process.kill()
        process.wait()
