"""cluster.yaml, against Ray's own schema and with no cloud."""

import ray
from ray.autoscaler._private.util import prepare_config, validate_config
from ruamel.yaml import YAML

from tests.helpers import ROOT


def test_the_cluster_is_valid_pinned_and_closed():
    config = prepare_config(YAML(typ="safe").load(ROOT / "cluster.yaml"))
    validate_config(config)
    types = config["available_node_types"]
    assert not any(types.pop(config["head_node_type"])["resources"].values())
    assert {(kind["min_workers"], kind["max_workers"] > 0) for kind in types.values()} == {
        (0, True)
    }
    assert config["auth_mode"] == "token"
    commands = " ".join(str(value) for key, value in config.items() if key.endswith("_commands"))
    assert f"ray[default]=={ray.__version__}" in commands
    assert "--dashboard-host=127.0.0.1" in commands
    assert "0.0.0.0" not in commands
    assert "latest" not in commands
