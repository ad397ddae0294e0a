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
    """The head that a model gets. With neither `stored` nor `rescue`, the model is left alone."""

    files: ModelFiles
    stored: Marker | None = None  # Set if the checkpoint holds K rows in place of the source's head.
    rescue: RescueSettings | None = None
    declined: str | None = None  # Why `rescue` is None, though a marker or a setting asked for it.

    @property
    def name(self) -> str:
        return self.files.model

    @property
    def pruned(self) -> Marker | None:
        """The marker, if the loaded head has K rows. A rescued checkpoint of format 1 gets all V back as it loads."""
        return self.stored if self.stored and not self.stored.rescue else None

    def as_loaded(self, stored: Tensor) -> Tensor:
        """A stored tensor of the head, as the model is to hold it. A rescued head of format 1 is widened to V rows."""
        return original_tensor(self.stored, self.files, stored) if self.stored and self.stored.rescue else stored

    def can_reload(self, marker: Marker | None, path: str) -> bool:
        """Whether the checkpoint at `path`, with this marker, stores the same K rows as the loaded checkpoint."""
        if marker is None or self.stored is None or not marker.replaces_head:
            return False
        same_rows = (marker.kind, marker.keep_ids) == (self.stored.kind, self.stored.keep_ids)
        return same_rows and (self.pruned is not None or path == self.name)  # `as_loaded` reads the first files.

    def explain(self) -> None:
        """Log why rescue was declined, if it was. Call it once for each model that is loaded."""
        if self.declined:
            decline(self.name, self.declined)


def choose_head(config: Any, files: ModelFiles, rescue: bool | None = None) -> HeadChoice:
    """Pick the head from the config, the marker and the environment. Only LOGITSURGERY_RESCUE=0 overrides `rescue`."""
    marker = find_marker(config, files)
    settings = find_settings(config if rescue is None else {OVERRIDE: rescue}, marker)
    is_pruned = marker is not None and not marker.rescue
    stored = marker if marker and (is_pruned or marker.replaces_head) else None
    obstacle = "its head is already pruned or quantized" if is_pruned else switched_off()
    return (
        HeadChoice(files, stored, declined=obstacle) if settings and obstacle else HeadChoice(files, stored, settings)
    )


def decline(name: str, cause: object) -> str:
    """Log why a model is not rescued, and return the reason. `cause` is a text, a NoGain or any other error."""
    reason = describe_cause(cause)
    LOG.warning("logitsurgery: %s is not rescued, and serves on its own head, because %s.", name, reason)
    return reason
