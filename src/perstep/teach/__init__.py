"""Stages that turn episodes and their feedback into lessons: pairs, rewrites and examples."""
