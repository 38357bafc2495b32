"""The vendored Vega bundle, against Altair and against its licence notices."""

import re

import altair as alt

from tests.helpers import ROOT

BUNDLE = (ROOT / "farm/report/page/vega.js").read_text(encoding="utf-8")
NOTICES = (ROOT / "LICENSE-THIRD-PARTY").read_text(encoding="utf-8")
VERSIONS = dict(re.findall(r"^(\S+) (\S+) \(.+\)\n=+$", NOTICES, re.MULTILINE))


def test_the_notices_are_of_the_bundled_versions():
    for name in ("vega", "vega-lite", "vega-themes"):
        assert f'="{VERSIONS[name]}"' in BUNDLE


def test_altair_writes_no_newer_vega_lite_than_the_bundle_reads():
    written, read = (
        [int(part) for part in version.split(".")[:2]]
        for version in (alt.SCHEMA_VERSION.removeprefix("v"), VERSIONS["vega-lite"])
    )
    assert written[0] == read[0]
    assert written <= read
