"""The option `--set KEY=VALUE`."""

from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from python_ops import arguments


def parse_settings(settings: list[str] | None) -> dict[str, Any]:
    for setting in settings or []:
        if "=" not in setting[1:]:
            arguments.refuse("--set", setting, "KEY=VALUE")
    try:
        parsed: Any = OmegaConf.to_container(OmegaConf.from_dotlist(settings or []))
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise ValueError(f"--set has a value that is not YAML: {error}") from None
    return parsed
