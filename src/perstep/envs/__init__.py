"""The environments that come with perstep."""
