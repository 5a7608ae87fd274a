"""Field maps, which read a layout that has no reader."""
