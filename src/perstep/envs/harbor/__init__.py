"""Harbor's task folders, played in the sandbox without their images."""
