"""The one function that picks a model's kind of head. Engines ask it, and don't read the marker themselves."""

import logging
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from logitsurgery.runtime_patch.format.files import ModelFiles
from logitsurgery.runtime_patch.format.marker import Marker
from logitsurgery.runtime_patch.format.pck04 import find_marker
from logitsurgery.runtime_patch.format.rescued_v1 import original_tensor
from logitsurgery.runtime_patch.heads.dense import describe_cause
from logitsurgery.runtime_patch.heads.settings import OVERRIDE, RescueSettings, find_settings
from logitsurgery.runtime_patch.heads.switch import switched_off

LOG = logging.getLogger("logitsurgery")


@dataclass(frozen=True)
class HeadChoice:
    """With no `stored` and no `rescue`, the model is left alone."""

    files: ModelFiles
    stored: Marker | None = None  # Set if the checkpoint holds K rows in place of the source's head.
    rescue: RescueSettings | None = None
    declined: str | None = None  # Why there is no `rescue`, though something asked for it.

    @property
    def name(self) -> str:
        return self.files.model

    @property
    def pruned(self) -> Marker | None:
        """Set if the loaded head has K rows too. A rescued checkpoint of format 1 gets all V back as it loads."""
        return self.stored if self.stored and not self.stored.rescue else None

    def as_loaded(self, stored: Tensor) -> Tensor:
        """A stored tensor of the head, as the model is to hold it. This is where format 1 is converted."""
        return original_tensor(self.stored, self.files, stored) if self.stored and self.stored.rescue else stored

    def can_reload(self, marker: Marker | None, path: str) -> bool:
        """Whether the checkpoint at `path`, which has this marker, stores the same K rows as the loaded one."""
        if marker is None or self.stored is None or not marker.replaces_head:
            return False
        same_rows = (marker.kind, marker.keep_ids) == (self.stored.kind, self.stored.keep_ids)
        return same_rows and (self.pruned is not None or path == self.name)  # `as_loaded` reads the first files.

    def explain(self) -> None:
        """Call this once for each model that is loaded."""
        if self.declined:
            decline(self.name, self.declined)


def choose_head(config: Any, files: ModelFiles, rescue: bool | None = None) -> HeadChoice:
    """From a model's config, its marker and the environment. Only a switch that is off wins over `rescue`."""
    marker = find_marker(config, files)
    settings = find_settings(config if rescue is None else {OVERRIDE: rescue}, marker)
    is_pruned = marker is not None and not marker.rescue
    stored = marker if marker and (is_pruned or marker.replaces_head) else None
    obstacle = "its head is already pruned or quantized" if is_pruned else switched_off()
    return (
        HeadChoice(files, stored, declined=obstacle) if settings and obstacle else HeadChoice(files, stored, settings)
    )


def decline(name: str, cause: object) -> str:
    """Log why a model is not rescued, and return that. `cause` is a text, a NoGain or any other error."""
    reason = describe_cause(cause)
    LOG.warning("logitsurgery: %s is not rescued, and serves on its own head, because %s.", name, reason)
    return reason
