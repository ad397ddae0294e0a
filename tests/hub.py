"""Real models from the Hub, as folders that an engine can load with no network."""

from logitsurgery.surgery.checkpoint.folder import open_checkpoint


def downloaded(name):
    return str(open_checkpoint(name).with_weights().folder)
