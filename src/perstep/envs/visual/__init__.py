"""Environments that are seen: drawings, pages, pictures and simulated worlds."""
