"""Writes the report's Vega bundle and the licences of what is in it. Run it with `make vega`."""

import json
import re
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import vl_convert

BUNDLE = Path("farm/report/page/vega.js")
NOTICES = Path("LICENSE-THIRD-PARTY")
# vega-embed's own build has these inside it, so vl-convert does not name them.
INLINED = {"fast-json-patch": "3.1.1", "semver": "7.7.1"}
# npm did not offer the version that is bundled, so the licence is that of the next.
NEAREST = {"robust-predicates": "3.0.1"}


def packages() -> dict[str, str]:
    """The newest version of each npm package that vl-convert's binary holds."""
    (binary,) = Path(vl_convert.__file__).parent.glob("*.so")
    found = re.findall(rb"/npm/([a-z0-9.-]+)@(\d+\.\d+\.\d+)", binary.read_bytes())
    found.sort(key=lambda package: [int(part) for part in package[1].split(b".")])
    return {name.decode(): version.decode() for name, version in found} | INLINED | NEAREST


def notice(folder: Path) -> str:
    about = json.loads((folder / "package.json").read_text())
    (licence,) = folder.glob("[Ll][Ii][Cc][Ee][Nn]*")
    title = f"{about['name']} {about['version']} ({about['license']})"
    return f"{title}\n{'=' * len(title)}\n\n{licence.read_text().strip()}\n"


def notices() -> str:
    versions = packages()
    with TemporaryDirectory() as folder:
        install = ["npm", "install", "--prefix", folder, "--ignore-scripts", "--no-audit"]
        pinned = [f"{name}@{version}" for name, version in versions.items()]
        subprocess.run([*install, "--legacy-peer-deps", *pinned], check=True)
        texts = [notice(Path(folder, "node_modules", name)) for name in sorted(versions)]
    opening = f"{BUNDLE}, which every report includes, is bundled from among these packages.\n"
    return "\n\n".join([opening, *texts])


if __name__ == "__main__":
    BUNDLE.write_bytes(vl_convert.javascript_bundle("window.vegaEmbed = vegaEmbed;").encode())
    NOTICES.write_text(notices())
