"""Steering a frozen model: propose, score, select and revise, under one budget."""
