"""The trainer, its objectives, and the folder that a run keeps."""
